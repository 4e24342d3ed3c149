"""The continuous decoder's keys and values: of shared prefixes, of the rest of each prompt, and of answers."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from preftune.core.tensors import on_device
from preftune.models.device import available_memory
from preftune.sampling.decoding import GPU_CACHE_SHARE
from preftune.scoring.engine import Engine
from preftune.scoring.packing import CPU_CACHE_BYTES


class Store:
    """One layer's keys and values, each as [slots, heads, tokens, width]."""

    def __init__(self, key: Tensor, value: Tensor) -> None:
        self.parts = [x.new_zeros((0, x.shape[1], 0, x.shape[3])) for x in (key, value)]

    @property
    def shape(self) -> tuple[int, int]:
        """Return the number of slots, and the tokens in each."""
        return self.parts[0].shape[0], self.parts[0].shape[2]

    def resize(self, slots: int, tokens: int) -> None:
        """Grow or shrink the cache to this shape, and keep the entries that still fit."""
        if (slots, tokens) != self.shape:
            for index, part in enumerate(self.parts):  # one at a time, so that only one is ever held twice
                kept = part[:slots, :, :tokens]
                self.parts[index] = F.pad(kept, (0, 0, 0, tokens - kept.shape[2], 0, 0, 0, slots - len(kept)))

    def move(self, sources: Tensor | int, targets: Tensor | int) -> None:
        """Copy some slots over others."""
        for part in self.parts:
            part[targets] = part[sources]


class Layer(NamedTuple):
    """One attention layer's cache."""

    prefixes: Store  # a slot for each prefix that several prompts share
    prompts: Store  # a slot for each prompt, without its prefix
    answers: Store  # a slot for each block


class Blocks:
    """Which blocks of the answers' cache each row has. An answer gains one whenever it has filled its last.

    The blocks in use are the first `count`, so a step reads none that is idle. Block 0 belongs to no row: it pads
    short rows' tables, and takes what the idle rows of a CUDA graph write.
    """

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens  # in a block
        self._of_row: dict[Hashable, list[int]] = {}
        self._owners: list[tuple[Hashable, int]] = [(None, 0)]  # each block's row, and its index in that row

    @property
    def count(self) -> int:
        """Return the number of blocks in use, with block 0."""
        return len(self._owners)

    def needed(self, length: int) -> int:
        """Return the number of blocks that hold `length` tokens."""
        return -(-length // self.tokens)

    def take(self, row: Hashable, length: int) -> list[int]:
        """Return the blocks for a row's first `length` tokens, after giving it any that it lacks."""
        own, needed = self._of_row.setdefault(row, []), self.needed(length)
        while len(own) < needed:
            self._owners.append((row, len(own)))
            own.append(self.count - 1)
        return own[:needed]

    def release(self, rows: Iterable[Hashable], stores: Iterable[Store]) -> None:
        """Free these rows' blocks, and move the last blocks of `stores` into the gaps."""
        freed = {block for row in rows for block in self._of_row.pop(row, ())}
        count = self.count - len(freed)
        sources = [block for block in range(count, self.count) if block not in freed]
        targets = sorted(block for block in freed if block < count)
        for source, target in zip(sources, targets, strict=True):
            row, index = self._owners[target] = self._owners[source]
            self._of_row[row][index] = target
        del self._owners[count:]
        moves = None
        for store in stores if sources else ():
            moves = on_device(np.array([sources, targets]), store.parts[0].device) if moves is None else moves
            store.move(*moves)


def cache_budget(engine: Engine) -> int:
    """Return the bytes that a decoder's cache may take. The rest is for a pass's activations and logits."""
    device, dtype = engine.device, engine.scorer.dtype
    if device.type != "cuda":
        return CPU_CACHE_BYTES
    # Autocast keeps a 16-bit copy of each trained weight while it samples, and experts are cast once too.
    casts = sum(
        x.numel() for x in engine.scorer.model.parameters() if x.requires_grad and x.dtype.itemsize > dtype.itemsize
    )
    free = available_memory(device) - torch.cuda.memory_allocated(device) - casts * dtype.itemsize
    return max(int(GPU_CACHE_SHARE * free), 0)

"""One step of the continuous decoder: its layout, which the host makes, and its attention over the cache."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from preftune.core.types import Example
from preftune.sampling.decoding import Row
from preftune.scoring.kernels.attention.options import Window

_MOST_QUERIES = 256  # of one row, in one product


class Store:
    """One layer's keys and values, each as [slots, heads, tokens, width]."""

    def __init__(self, key: Tensor, value: Tensor) -> None:
        self.parts = [x.new_zeros((0, x.shape[1], 0, x.shape[3])) for x in (key, value)]

    def reserve(self, slots: int, tokens: int) -> None:
        held, _, length, _ = self.parts[0].shape
        if slots > held or tokens > length:
            more = 0, 0, 0, max(tokens - length, 0), 0, 0, 0, max(slots - held, 0)
            self.parts = [F.pad(part, more) for part in self.parts]

    def move(self, source: int, target: int, tokens: int) -> None:
        for part in self.parts:
            part[target, :, :tokens] = part[source, :, :tokens]


class Run(NamedTuple):
    """Tokens of one row that go in together."""

    row: int
    slot: int  # of its prompt
    shared: int
    own: slice  # among the row's tokens
    among: slice  # the step's


class Sizes(NamedTuple):
    rows: int
    prompts: int
    seats: int  # rows of one prompt
    longest_prompt: int
    longest_answer: int


class Layout:
    """Each row's last token, and then any others that the cache lacks, such as a tool's result.

    The last tokens of a prompt's rows sit side by side, and read its keys in one product.
    """

    def __init__(self, rows: Sequence[Row], prompts: Sequence[Example], offsets: Mapping[Example, int]) -> None:
        slot_of, seats_taken = {example: slot for slot, example in enumerate(prompts)}, [0] * len(prompts)
        entries = []
        for row in rows:
            slot, offset = slot_of[row.prompt], offsets.get(row.prompt, 0)
            entries.append((row.tokens[-1], offset, row.shared, len(row.tokens) - 1, slot, seats_taken[slot]))
            seats_taken[slot] += 1
        longest = max(row.shared for row in rows), max(len(row.tokens) for row in rows)
        self.sizes = Sizes(len(rows), len(prompts), max(seats_taken), *longest)
        self.runs: list[Run] = []
        for number, row in enumerate(rows):
            for start in range(row.fed, len(row.tokens) - 1, _MOST_QUERIES):
                stop = min(start + _MOST_QUERIES, len(row.tokens) - 1)
                among = slice(len(entries), len(entries) + stop - start)
                self.runs.append(Run(number, slot_of[row.prompt], row.shared, slice(start, stop), among))
                entries += [(row.tokens[at], entries[number][1], row.shared, at, 0, 0) for at in range(start, stop)]
        # For each token: its id, its position less its depth, its prompt's length, its place after that, slot and seat.
        self.table = np.array(entries, np.int64).T

    def pad_to(self, sizes: Sizes) -> None:
        """Idle rows take one more seat, and write to slots of the cache that no row has."""
        idle = np.zeros((len(self.table), sizes.rows - self.sizes.rows), np.int64)
        idle[-1] = sizes.seats
        self.table, self.sizes = np.hstack([self.table, idle]), sizes._replace(seats=sizes.seats + 1)


class Step:
    """A layout on the device. It reads no value back, so that a CUDA graph can replay it on another table."""

    def __init__(self, table: Tensor, sizes: Sizes, runs: Sequence[Run]) -> None:
        self.tokens, self.all_depths = table[0], table[2] + table[3]
        self.positions, self.depths = self.all_depths + table[1], self.all_depths[: sizes.rows]
        self._prompt_lengths, self._places, self._slots, self._seats = table[2:, : sizes.rows]
        self._rows, self._runs = torch.arange(sizes.rows, device=table.device), runs
        self._grid = sizes.prompts, sizes.seats
        self._longest_prompt, self._longest_answer = sizes.longest_prompt, sizes.longest_answer
        self._hidden = cache(self._mask)

    def _mask(self, window: Window | None) -> Tensor:
        """[rows, 1, 1, the longest prompt and then the longest answer]: the keys that a row does not see."""
        lengths, depths = self._prompt_lengths[:, None], self.depths[:, None]
        in_prompt, in_answer = (
            torch.arange(n, device=depths.device) for n in (self._longest_prompt, self._longest_answer)
        )
        keys = torch.cat([in_prompt.where(in_prompt < lengths, depths + 1), lengths + in_answer], 1)
        return ((keys > depths) | (keys < (0 if window is None else window.first_seen(depths))))[:, None, None]

    def attend(
        self,
        layers: Iterator[tuple[Store, Store]],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        _: object,
        *,
        scale: float | None,
        window: Window | None,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """As `TreeAttention`."""
        (prompts, answers), count = next(layers), len(self._rows)
        for part, given in zip(answers.parts, (key, value), strict=True):
            part[self._rows, :, self._places] = given[0, :, :count].transpose(0, 1).to(part.dtype)
            for run in self._runs:
                part[run.row, :, run.own] = given[0, :, run.among]
        shared = [part[: self._grid[0], :, : self._longest_prompt] for part in prompts.parts]
        own = [part[:count, :, : self._longest_answer] for part in answers.parts]
        queries = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1)).to(own[0].dtype)

        def weights_of(scores: Tensor, hidden: Tensor) -> Tensor:
            """Both as [queries, key heads, queries a key head, keys]."""
            scores = scores * (queries.shape[-1] ** -0.5 if scale is None else scale)
            if softcap is not None:
                scores = softcap * torch.tanh(scores / softcap)
            weights = scores.masked_fill_(hidden, -torch.inf).softmax(-1)
            if sinks is not None:
                weights *= torch.sigmoid(scores.logsumexp(-1) - sinks.float().view(scores.shape[1:3]))[..., None]
            return weights.to(queries.dtype)

        last = queries[:count]
        scores = self._by_prompt(last, shared[0].mT, matmul_in_fp32), matmul_in_fp32(last, own[0].mT)
        weights = weights_of(torch.cat(scores, -1), self._hidden(window))
        on_prompt, on_answer = weights.split([self._longest_prompt, self._longest_answer], -1)
        outputs = [self._by_prompt(on_prompt, shared[1], torch.matmul) + on_answer @ own[1]]
        for run in self._runs:
            keys, values = (
                torch.cat([first[run.slot, :, : run.shared], second[run.row, :, : run.own.stop]], 1)
                for first, second in zip(shared, own, strict=True)
            )
            depths, seen = self.all_depths[run.among, None], torch.arange(keys.shape[1], device=keys.device)
            hidden = (seen > depths) | (seen < (0 if window is None else window.first_seen(depths)))
            by_head = queries[run.among].transpose(0, 1)
            run_scores = matmul_in_fp32(by_head.flatten(1, 2), keys.mT).unflatten(1, by_head.shape[1:3])
            weights = weights_of(run_scores.transpose(0, 1), hidden[:, None, None])
            outputs.append(torch.einsum("qhgk,hkw->qhgw", weights, values))
        return torch.cat(outputs).flatten(1, 2)[None]

    def _by_prompt(self, rows: Tensor, matrices: Tensor, matmul: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """[rows, key heads, queries a key head, n], each times its prompt's [key heads, n, m]."""
        (prompts, seats), (_, heads, group, width) = self._grid, rows.shape
        grid = rows.new_zeros((prompts, heads, seats, group, width))
        grid[self._slots, :, self._seats] = rows
        return matmul(grid.flatten(2, 3), matrices).unflatten(2, (seats, group))[self._slots, :, self._seats]


def matmul_in_fp32(left: Tensor, right: Tensor) -> Tensor:
    """Multiply batches of matrices, and return the result in fp32 without rounding it to the inputs' dtype.

    Attention scores need this. In some models they reach thousands, where bf16's numbers lie 16 or more apart.
    """
    with torch.autocast(left.device.type, enabled=False):
        if left.is_cuda and left.dtype != torch.float32:  # this way, the cache is not copied to fp32 at every step
            product = torch.bmm(left.flatten(0, -3), right.flatten(0, -3), out_dtype=torch.float32)
            return product.unflatten(0, left.shape[:-2])
        return left.float() @ right.float()

"""Continuous batching for a model that shares prefixes and mixes tokens by attention alone.

The scorer already hands every attention call to a function of ours. Here that function keeps the keys and values:
a prompt's once for all its answers, and each answer's own. Rows join and leave at any step, with no padding
outside attention.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from preftune.core.tensors import on_device
from preftune.core.types import Answer, Example
from preftune.models.precision import compute_dtype
from preftune.sampling.decoding import Decoder, Row
from preftune.scoring.engine import Engine
from preftune.scoring.kernels.attention.options import Window
from preftune.scoring.pack import Pack
from preftune.scoring.packing import CPU_CACHE_BYTES, group_into_packs
from preftune.scoring.tree import Tree

_MOST_ROWS = {"cuda": 256, "cpu": 128}
_MOST_QUERIES = 256  # of one row, in one product
_GROWTH = 32  # tokens by which the answers' cache is lengthened


class _Store:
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


class ContinuousDecoder(Decoder):
    extends = True

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self._engine, self._scorer, self._device = engine, engine.scorer, engine.device
        self._most_rows = _MOST_ROWS.get(self._device.type, 32)
        self._bytes = CPU_CACHE_BYTES
        if self._device.type == "cuda":  # torch's cached blocks are free to us, and the driver counts them as used
            cached = torch.cuda.memory_reserved(self._device) - torch.cuda.memory_allocated(self._device)
            self._bytes = (torch.cuda.mem_get_info(self._device)[0] + cached) // 2
        self._layers: list[tuple[_Store, _Store]] = []  # of prompts, and of answers
        self._prompts: list[Example] = []  # by slot
        self._offsets: dict[Example, int] = {}  # of an answer's positions from its depths, after pictures

    def has_room(self, groups: Sequence[Sequence[Row]], most_tokens: int) -> bool:
        if not self._layers:  # the first prompt shows what a token costs
            return False
        rows, prompts = len(self.rows) + sum(map(len, groups)), [*self._prompts, *(group[0].prompt for group in groups)]
        longest = max(self._layers[0][0].parts[0].shape[2], *(len(example.prompt) for example in prompts))
        for_a_token = sum(x.shape[1] * x.shape[3] * x.element_size() for own, _ in self._layers for x in own.parts)
        return rows <= self._most_rows and (len(prompts) * longest + rows * most_tokens) * for_a_token <= self._bytes

    def admit(self, groups: Sequence[Sequence[Row]]) -> Tensor:
        first = len(self._prompts)
        self._prompts += [group[0].prompt for group in groups]
        self.rows += [row for group in groups for row in group]
        # A pack feeds all of an answer but its last token, so this one feeds the prompts alone.
        batch = [replace(example, answers=(Answer(np.zeros(1, np.int32)),)) for example in self._prompts[first:]]
        logits: dict[int, Tensor] = {}
        for group in group_into_packs(batch, self._engine.budget, share=True):
            pack = Pack(batch, group.positions, share=True, device=self._device)
            if pack.pictures and self._scorer.pictures:
                self._scorer.pictures.decode_ahead(pack)
            assert pack.tree is not None
            paths = {
                first + at: on_device(path, self._device)
                for at, path in zip(pack.positions, pack.tree.paths, strict=True)
            }
            states = self._scorer.states(pack, partial(self._attend_to_prompts, count(), paths))
            logits |= zip(pack.positions, self._scorer.head.logits(states[pack.prompt_ends]), strict=True)
        if pictures := self._scorer.pictures:
            self._offsets |= {example: pictures.position_offset(example) for example in self._prompts[first:]}
        return torch.stack([logits[position] for position in range(len(batch))])

    def _attend_to_prompts(
        self,
        layers: Iterator[int],
        paths: dict[int, Tensor],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        tree: Tree,
        **options: Any,
    ) -> Tensor:
        key, value, layer = key.to(compute_dtype(query)), value.to(compute_dtype(query)), next(layers)
        if layer == len(self._layers):
            self._layers.append((_Store(key, value), _Store(key, value)))
        store = self._layers[layer][0]
        store.reserve(len(self._prompts), max(len(example.prompt) for example in self._prompts))
        for slot, path in paths.items():
            for part, given in zip(store.parts, (key, value), strict=True):
                part[slot, :, : len(path)] = given[0, :, path]
        return self._scorer.attention(query, key, value, tree, **options)

    def step(self) -> Tensor:
        step = _Step(self.rows, self._prompts, self._device)
        for _, answers in self._layers:
            answers.reserve(len(self.rows), -(-step.longest_answer // _GROWTH) * _GROWTH)
        attend = partial(step.attend, iter(self._layers))
        depths = positions = step.all_depths[None]
        if self._offsets:
            positions = depths + torch.tensor([self._offsets[row.prompt] for row in self.rows], device=self._device)
        states = self._scorer.states_of(step.tokens[None], depths, attend, position_ids=positions)
        for row in self.rows:
            row.fed = len(row.tokens)
        return self._scorer.head.logits(states[: len(self.rows)])

    def clear(self) -> None:
        self.rows, self._layers, self._prompts = [], [], []

    def drop(self, rows: Sequence[Row]) -> None:
        """The last slot fills each gap, so that a step reads no slot that is idle."""
        for row in rows:
            self._close_gap(self.rows, self.rows.index(row), 1, len(self.rows[-1].tokens))
        for prompt in {row.prompt for row in rows} - {row.prompt for row in self.rows}:
            self._close_gap(self._prompts, self._prompts.index(prompt), 0, len(self._prompts[-1].prompt))

    def _close_gap(self, holders: list[Any], gap: int, store: int, tokens: int) -> None:
        last = holders.pop()
        if gap < len(holders):
            holders[gap] = last
            for stores in self._layers:
                if len(holders) < len(stores[store].parts[0]):  # or that row has had no step yet
                    stores[store].move(len(holders), gap, tokens)


class _Run(NamedTuple):
    """Tokens of one row that go in together."""

    row: int
    slot: int  # of its prompt
    shared: int
    own: slice  # among the row's tokens
    among: slice  # the step's


class _Step:
    """Each row's last token, and then any others that the cache lacks, such as a tool's result.

    The last tokens of a prompt's rows sit side by side, and read its keys in one product.
    """

    def __init__(self, rows: Sequence[Row], prompts: Sequence[Example], device: torch.device) -> None:
        slot_of, seats_taken = {example: slot for slot, example in enumerate(prompts)}, [0] * len(prompts)
        table = []
        for row in rows:
            slot = slot_of[row.prompt]
            table.append((slot, seats_taken[slot], row.shared, len(row.tokens) - 1))
            seats_taken[slot] += 1
        self._grid = len(prompts), max(seats_taken)
        self._longest_prompt, self.longest_answer = max(row[2] for row in table), max(row[3] for row in table) + 1
        self._slots, self._seats, self._prompt_lengths, self._places = on_device(np.array(table).T.copy(), device)
        self._rows = torch.arange(len(rows), device=device)
        self.depths = self._prompt_lengths + self._places
        tokens, depths = [row.tokens[-1] for row in rows], list[int]()
        self._runs: list[_Run] = []
        for number, row in enumerate(rows):
            for start in range(row.fed, len(row.tokens) - 1, _MOST_QUERIES):
                stop = min(start + _MOST_QUERIES, len(row.tokens) - 1)
                among = slice(len(tokens), len(tokens) + stop - start)
                self._runs.append(_Run(number, slot_of[row.prompt], row.shared, slice(start, stop), among))
                tokens += row.tokens[start:stop]
                depths += range(row.shared + start, row.shared + stop)
        self.tokens = torch.tensor(tokens, device=device)
        self.all_depths = torch.cat([self.depths, self.depths.new_tensor(depths)])
        self._hidden = cache(self._mask)

    def _mask(self, window: Window | None) -> Tensor:
        """[rows, 1, 1, the longest prompt and then the longest answer]: the keys that a row does not see."""
        lengths, depths = self._prompt_lengths[:, None], self.depths[:, None]
        in_prompt, in_answer = (
            torch.arange(n, device=depths.device) for n in (self._longest_prompt, self.longest_answer)
        )
        keys = torch.cat([in_prompt.where(in_prompt < lengths, depths + 1), lengths + in_answer], 1)
        return ((keys > depths) | (keys < (0 if window is None else window.first_seen(depths))))[:, None, None]

    def attend(
        self,
        layers: Iterator[tuple[_Store, _Store]],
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
        own = [part[:count, :, : self.longest_answer] for part in answers.parts]
        queries = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1)).to(own[0].dtype)

        def weights_of(scores: Tensor, hidden: Tensor) -> Tensor:
            """Both as [queries, key heads, queries a key head, keys]."""
            scores = scores.float() * (queries.shape[-1] ** -0.5 if scale is None else scale)
            if softcap is not None:
                scores = softcap * torch.tanh(scores / softcap)
            weights = scores.masked_fill_(hidden, -torch.inf).softmax(-1)
            if sinks is not None:
                weights *= torch.sigmoid(scores.logsumexp(-1) - sinks.float().view(scores.shape[1:3]))[..., None]
            return weights.to(queries.dtype)

        last = queries[:count]
        weights = weights_of(
            torch.cat([self._by_prompt(last, shared[0].mT), last @ own[0].mT], -1), self._hidden(window)
        )
        on_prompt, on_answer = weights.split([self._longest_prompt, self.longest_answer], -1)
        outputs = [self._by_prompt(on_prompt, shared[1]) + on_answer @ own[1]]
        for run in self._runs:
            keys, values = (
                torch.cat([first[run.slot, :, : run.shared], second[run.row, :, : run.own.stop]], 1)
                for first, second in zip(shared, own, strict=True)
            )
            depths, seen = self.all_depths[run.among, None], torch.arange(keys.shape[1], device=keys.device)
            hidden = (seen > depths) | (seen < (0 if window is None else window.first_seen(depths)))
            weights = weights_of(torch.einsum("qhgw,hkw->qhgk", queries[run.among], keys), hidden[:, None, None])
            outputs.append(torch.einsum("qhgk,hkw->qhgw", weights, values))
        return torch.cat(outputs).flatten(1, 2)[None]

    def _by_prompt(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """[rows, key heads, queries a key head, n], each times its prompt's [key heads, n, m]."""
        (prompts, seats), (_, heads, group, width) = self._grid, rows.shape
        grid = rows.new_zeros((prompts, heads, seats, group, width))
        grid[self._slots, :, self._seats] = rows
        return (grid.flatten(2, 3) @ matrices).unflatten(2, (seats, group))[self._slots, :, self._seats]

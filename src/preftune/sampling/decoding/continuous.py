"""Continuous batching for a model that shares prefixes and mixes tokens by attention alone.

The scorer already hands every attention call to a function of ours. Here that function keeps the keys and values:
a prompt's once for all its answers, and each answer's own. Rows join and leave at any step, with no padding
outside attention.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from operator import gt
from typing import Any

import numpy as np
import torch
from torch import Tensor

from preftune.core.tensors import on_device
from preftune.core.types import Answer, Example
from preftune.models.precision import compute_dtype
from preftune.sampling.decoding import Decoder, Row
from preftune.sampling.decoding.graphs import GRAPHED, StepGraph
from preftune.sampling.decoding.step import Layout, Sizes, Step, Store
from preftune.scoring.engine import Engine
from preftune.scoring.pack import Pack
from preftune.scoring.packing import CPU_CACHE_BYTES, group_into_packs
from preftune.scoring.tree import Tree

_MOST_ROWS = {"cuda": 256, "cpu": 128}
_GROWTH, _GRAPH_GROWTH = 32, 128  # tokens by which the answers' cache is lengthened
_MOST_PADDING = 4  # a graph's rows, for each that is in use


class ContinuousDecoder(Decoder):
    extends = True

    def __init__(self, engine: Engine, graphs: bool = True) -> None:
        super().__init__()
        self._engine, self._scorer, self._device = engine, engine.scorer, engine.device
        self._most_rows = _MOST_ROWS.get(self._device.type, 32)
        self._bytes = CPU_CACHE_BYTES
        if self._device.type == "cuda":  # torch's cached blocks are free to us, and the driver counts them as used
            cached = torch.cuda.memory_reserved(self._device) - torch.cuda.memory_allocated(self._device)
            self._bytes = (torch.cuda.mem_get_info(self._device)[0] + cached) // 2
        self._layers: list[tuple[Store, Store]] = []  # of prompts, and of answers
        self._prompts: list[Example] = []  # by slot
        self._offsets: dict[Example, int] = {}  # of an answer's positions from its depths, after pictures
        # A switching RoPE keeps state on the host, and FSDP2's hooks use streams of their own.
        replays = self._device.type in GRAPHED and not self._scorer.rope and not hasattr(self._scorer, "unshard")
        replays = replays and graphs and engine.spec.source.settings.kernels != "plain"
        self._graph = StepGraph(self._scorer) if replays else None
        self._sizes: Sizes | None = None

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
            self._layers.append((Store(key, value), Store(key, value)))
        store = self._layers[layer][0]
        store.reserve(len(self._prompts), max(len(example.prompt) for example in self._prompts))
        for slot, path in paths.items():
            for part, given in zip(store.parts, (key, value), strict=True):
                part[slot, :, : len(path)] = given[0, :, path]
        return self._scorer.attention(query, key, value, tree, **options)

    def step(self) -> Tensor:
        layout = Layout(self.rows, self._prompts, self._offsets)
        graph = self._graph if self._graph and self._graph.works and not layout.runs else None
        if graph:
            layout.pad_to(self._sizes_of_graph(layout.sizes))
        for _, answers in self._layers:
            answers.reserve(layout.sizes.rows, _rounded_up(layout.sizes.longest_answer, _GROWTH))
        table, forward = on_device(layout.table, self._device), partial(self._forward, layout)
        if graph:
            cache = tuple((x.data_ptr(), x.shape) for stores in self._layers for store in stores for x in store.parts)
            logits = graph.run(forward, table, (layout.sizes, cache))
        else:
            logits = forward(table)
        for row in self.rows:
            row.fed = len(row.tokens)
        return logits[: len(self.rows)]

    def _forward(self, layout: Layout, table: Tensor) -> Tensor:
        step = Step(table, layout.sizes, layout.runs)
        attend, depths = partial(step.attend, iter(self._layers)), step.all_depths[None]
        states = self._scorer.states_of(step.tokens[None], depths, attend, position_ids=step.positions[None])
        return self._scorer.head.logits(states[: layout.sizes.rows])

    def _sizes_of_graph(self, needed: Sizes) -> Sizes:
        """Other sizes need another graph, so the last ones stay while they hold the step and are not mostly idle."""
        held = self._sizes
        if held is None or any(map(gt, needed, held)) or needed.rows * _MOST_PADDING < held.rows:
            self._sizes = held = needed._replace(longest_answer=_rounded_up(needed.longest_answer, _GRAPH_GROWTH))
        return held

    def clear(self) -> None:
        self.rows, self._layers, self._prompts, self._sizes = [], [], [], None
        if self._graph:
            self._graph.clear()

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


def _rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple

"""Continuous batching for a model that shares prefixes and mixes tokens by attention alone.

The scorer already hands every attention call to a function of ours. Here that function keeps the keys and values: a
shared prefix's once for all its prompts, a prompt's once for all its answers, and each answer's own in blocks that it
gains as it grows. Rows join and leave at any step, with no padding outside attention.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from operator import gt

import torch
from torch import Tensor

from preftune.core.tensors import on_device
from preftune.core.types import Example
from preftune.models.architecture import layer_sizes
from preftune.sampling.decoding import MOST_ROWS, Decoder, DecoderRow
from preftune.sampling.decoding.cache import Blocks, Layer, cache_budget
from preftune.sampling.decoding.graphs import GRAPHED, StepGraph
from preftune.sampling.decoding.layout import Sizes, Slots, StepLayout
from preftune.sampling.decoding.prefill import prefill_after_prefix, prefill_whole
from preftune.sampling.decoding.prefixes import Prefixes
from preftune.sampling.decoding.step import Step
from preftune.scoring.engine import Engine

_BLOCK_TOKENS = {"cuda": 128, "cpu": 32}
_GROWTH = 1.5  # of the answers' cache when it is full. Each growth copies it, and needs a new graph
_MOST_PADDING = 4  # a graph's rows, for each that is in use
# Rows join while the cache could hold this share of the limit more for each. Most answers end far below the limit.
_HEADROOM = 0.25
_SCORE_BYTES = 14  # for a query and a key in one layer: three tensors in fp32, and the weights in 16 bits


class ContinuousDecoder(Decoder):
    """A decoder whose cache grows with the tokens written. When it is full, `overflow` names rows that must wait."""

    extends = True

    def __init__(self, engine: Engine, graphs: bool = True) -> None:
        super().__init__()
        self._engine, self._scorer, self._device = engine, engine.scorer, engine.device
        self._most_rows, self._bytes = MOST_ROWS.get(self._device.type, 32), cache_budget(engine)
        self._heads = max(layer_sizes(engine.spec.source.config.get_text_config(), "num_attention_heads"), default=1)
        replays = graphs and self._device.type in GRAPHED and engine.spec.source.settings.kernels != "plain"
        self._sizes: Sizes | None = None  # that the graph was captured with
        self._graph = StepGraph(self._scorer) if replays else None
        if self._graph and self._scorer.rope:  # which keeps state on the host
            self._graph.give_up("this model's position encoding changes with the length")
        self.clear()

    def clear(self) -> None:
        """Let go of all rows and their cache."""
        self.rows = []
        self._layers: list[Layer] = []
        self._prefix_of: dict[Example, Example | None] = {}  # for each prompt that is held
        self._held_prefixes: list[Example] = []  # by slot. One outlives its rows, since the next prompts may share it
        self._held_prompts: list[Example] = []
        self._slots: dict[Example, Slots] = {}
        self._blocks = Blocks(_BLOCK_TOKENS.get(self._device.type, 32))
        self._forget_graph()

    def expect(self, prompts: Sequence[Example]) -> None:
        """Find the prefixes that these prompts share. With a switching RoPE, their keys depend on the whole length."""
        if not self._scorer.rope:
            self.prefixes = Prefixes(prompts)

    @property
    def tokens_held(self) -> int:
        """Return the number of tokens for which the cache has taken memory."""
        return sum(math.prod(store.shape) for store in self._layers[0]) if self._layers else 0

    def can_admit(self, groups: Sequence[Sequence[DecoderRow]], most_tokens: int) -> bool:
        """Return whether the cache could hold these rows too, after every answer has grown for a while."""
        rows = [*self.rows, *(row for group in groups for row in group)]
        if not self._layers or len(rows) > self._most_rows:  # the first prompt shows what a token costs
            return False
        prefix_of = self._prefix_of | {group[0].prompt: self.prefixes.of(group[0].prompt) for group in groups}
        more = math.ceil(_HEADROOM * most_tokens)
        lengths = [max(len(row.tokens), min(len(row.tokens) + more, most_tokens)) for row in rows]
        shapes = _shapes(prefix_of)
        return 1 + sum(map(self._blocks.needed, lengths)) <= self._most_blocks(rows, prefix_of, shapes, max(lengths))

    def overflow(self) -> list[DecoderRow]:
        """Return the rows of the prompt that has come least far, if the cache cannot hold the next step."""
        needed = 1 + sum(self._blocks.needed(len(row.tokens)) for row in self.rows)
        if len(self.rows) < 2 or needed <= self._capacity or needed <= self._block_budget():
            return []
        written = Counter[Example]()
        for row in self.rows:
            written[row.prompt] += len(row.tokens)
        youngest = min(written, key=written.__getitem__)
        return (
            [row for row in self.rows if row.prompt is youngest]
            if len(written) > 1
            else self.rows[len(self.rows) // 2 :]
        )

    @property
    def _capacity(self) -> int:
        return self._layers[0].answers.shape[0] if self._layers else 0

    def _block_budget(self) -> int:
        shapes = self._layers[0].prefixes.shape, self._layers[0].prompts.shape
        return self._most_blocks(self.rows, self._prefix_of, shapes, max(len(row.tokens) for row in self.rows))

    def _most_blocks(
        self,
        rows: Sequence[DecoderRow],
        prefix_of: dict[Example, Example | None],
        shapes: Sequence[tuple[int, int]],
        longest: int,
    ) -> int:
        """Return how many blocks fit beside prefixes and prompts of these shapes, and one layer's attention scores."""
        for_a_token = sum(x.shape[1] * x.shape[3] * x.element_size() for one in self._layers for x in one.answers.parts)
        seats = Counter(filter(None, (prefix_of[row.prompt] for row in rows)))
        (prefixes, longest_prefix), (_, longest_prompt) = shapes
        queries = max(len(rows), prefixes * max(seats.values(), default=0))
        scores = self._heads * _SCORE_BYTES * (queries * longest_prefix + len(rows) * (longest_prompt + longest))
        return ((self._bytes - scores) // for_a_token - sum(map(math.prod, shapes))) // self._blocks.tokens

    def admit(self, groups: Sequence[Sequence[DecoderRow]]) -> Tensor:
        """Compute these groups' prompts, but no prefix that the cache holds. Return the logits after each prompt."""
        new = [group[0].prompt for group in groups]
        self.rows += [row for group in groups for row in group]
        self._prefix_of |= {example: self.prefixes.of(example) for example in new}
        wanted = dict.fromkeys(filter(None, self._prefix_of.values()))
        for prefix in [one for one in self._held_prefixes if one not in wanted]:
            self._close_gap(self._held_prefixes, prefix, "prefixes")
        new_prefixes = [one for one in wanted if one not in self._held_prefixes]
        self._held_prefixes += new_prefixes
        self._held_prompts += new
        self._assign_slots()

        self._forget_graph()
        prefix_shape, prompt_shape = _shapes(self._prefix_of)
        for layer in self._layers:  # the answers' spare blocks may be what the new prompts need
            layer.answers.resize(self._blocks.count, self._blocks.tokens)
            layer.prefixes.resize(*prefix_shape)
            layer.prompts.resize(*prompt_shape)
        prefill = partial(prefill_whole, self._engine, self._layers)
        prefill({one: self._held_prefixes.index(one) for one in new_prefixes}, "prefixes", prefix_shape)
        logits = prefill(
            {one: self._slots[one].prompt for one in new if not self._prefix_of[one]}, "prompts", prompt_shape
        )
        for layer in self._layers:  # the first pass has just added them
            layer.prompts.resize(*prompt_shape)
        logits |= prefill_after_prefix(
            self._engine, self._layers, {one: self._slots[one] for one in new if self._prefix_of[one]}
        )
        return torch.stack([logits[example] for example in new])

    def _assign_slots(self) -> None:
        earlier, self._slots, images = self._slots, {}, self._scorer.images
        for slot, example in enumerate(self._held_prompts):
            offset = earlier[example].offset if example in earlier else images.position_offset(example) if images else 0
            prefix = self._prefix_of[example]
            where = (self._held_prefixes.index(prefix), len(prefix.prompt)) if prefix else (0, 0)
            self._slots[example] = Slots(slot, *where, offset)

    def step(self) -> Tensor:
        """Feed every token that the cache lacks, and return the logits that follow each row's last token."""
        self._catch_up()
        layout = self._layout(self.rows, self.rows)
        graph = self._graph if self._graph and self._graph.works and not layout.runs else None
        if graph:
            layout.pad_to(self._sizes_of_graph(layout.sizes))
        table, forward = on_device(layout.table(), self._device), partial(self._logits, layout)
        if graph:
            cache = tuple((x.data_ptr(), x.shape) for layer in self._layers for store in layer for x in store.parts)
            logits = graph.run(forward, table, (layout.sizes, cache))
        else:
            logits = forward(table)
        for row in self.rows:
            row.fed = len(row.tokens)
        return logits[: len(self.rows)]

    def _catch_up(self) -> None:
        """Feed rows' earlier tokens a pack at a time, until the rest fit into one step."""
        budget = self._engine.budget.tokens
        while sum(max(len(row.tokens) - 1 - row.fed, 0) for row in self.rows) > budget:
            parts, left = dict[DecoderRow, DecoderRow](), budget
            for row in self.rows:
                if (taken := min(len(row.tokens) - 1 - row.fed, left)) > 0:
                    parts[row] = DecoderRow(row.prompt, row.tokens[: row.fed + taken], row.skipped, row.fed)
                    row.fed, left = row.fed + taken, left - taken
            layout = self._layout(list(parts.values()), list(parts))
            self._states(layout, on_device(layout.table(), self._device))

    def _layout(self, rows: Sequence[DecoderRow], owners: Sequence[DecoderRow]) -> StepLayout:
        """Give each row the blocks that it needs, and lay out the step. `owners` are the rows that hold the blocks."""
        blocks = [self._blocks.take(owner, len(row.tokens)) for row, owner in zip(rows, owners, strict=True)]
        used = self._blocks.count
        if not used <= self._capacity <= _GROWTH**2 * used + 1:
            self._forget_graph()  # or it would keep the old cache alive beside the new one
            capacity = max(min(math.ceil(_GROWTH * used), self._block_budget()), used)
            for layer in self._layers:
                layer.answers.resize(capacity, self._blocks.tokens)
        return StepLayout(rows, self._slots, blocks, self._blocks.tokens)

    def _states(self, layout: StepLayout, table: Tensor) -> Tensor:
        step = Step(table, layout.sizes, layout.runs, self._blocks.tokens)
        attend, depths = partial(step.attend, iter(self._layers)), step.all_depths[None]
        return self._scorer.states_of(step.tokens[None], depths, attend, position_ids=step.positions[None])

    def _logits(self, layout: StepLayout, table: Tensor) -> Tensor:
        return self._scorer.head.logits(self._states(layout, table)[: layout.sizes.rows])

    def _sizes_of_graph(self, needed: Sizes) -> Sizes:
        """Return the sizes to pad a step to. The last ones stay while they hold the step and are not mostly idle."""
        held = self._sizes
        if held is None or any(map(gt, needed, held)) or needed.rows * _MOST_PADDING < held.rows:
            self._sizes = held = needed._replace(
                blocks=self._capacity, row_blocks=math.ceil(_GROWTH * needed.row_blocks)
            )
        return held

    def _forget_graph(self) -> None:
        self._sizes = None
        if self._graph:
            self._graph.clear()

    def drop(self, rows: Sequence[DecoderRow]) -> None:
        """Free these rows' blocks, and the prompts that no other row follows."""
        if not rows:
            return
        super().drop(rows)
        self._blocks.release(rows, (layer.answers for layer in self._layers))
        followed = {row.prompt for row in self.rows}
        for prompt in [one for one in self._held_prompts if one not in followed]:
            self._close_gap(self._held_prompts, prompt, "prompts")
            del self._prefix_of[prompt]
        self._assign_slots()

    def _close_gap(self, holders: list[Example], gone: Example, part: str) -> None:
        """Move the last slot into the one that `gone` leaves, so that a step reads no idle slot."""
        gap, last = holders.index(gone), holders.pop()
        if gap < len(holders):
            holders[gap] = last
            for layer in self._layers:
                getattr(layer, part).move(len(holders), gap)


def _shapes(prefix_of: dict[Example, Example | None]) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return the slots and the tokens in each that these prompts need: for their prefixes, and for the rest."""
    lengths = {prefix: len(prefix.prompt) for prefix in prefix_of.values() if prefix}
    longest = max(len(example.prompt) - (lengths[prefix] if prefix else 0) for example, prefix in prefix_of.items())
    return (len(lengths), max(lengths.values(), default=0)), (len(prefix_of), longest)

"""The passes that compute prompts, and write their keys and values into the continuous decoder's cache."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from preftune.core.tensors import on_device
from preftune.core.types import Answer, Example
from preftune.models.precision import compute_dtype
from preftune.sampling.decoding.cache import Layer, Store
from preftune.sampling.decoding.layout import Slots
from preftune.sampling.decoding.step import attend_in_order, attention_options, grouped_queries
from preftune.scoring.engine import Engine
from preftune.scoring.pack import Pack
from preftune.scoring.packing import group_into_packs
from preftune.scoring.tree import Tree


def prefill_whole(
    engine: Engine,
    layers: list[Layer],
    slots: Mapping[Example, int],
    part: Literal["prefixes", "prompts"],
    shape: tuple[int, int],
) -> dict[Example, Tensor]:
    """Compute prompts from their first token into these slots of one part of the cache, and return their logits.

    The first pass of a decoder adds `layers`, since only a pass shows their number and widths. `shape` is the part's.
    """
    scorer, examples, logits = engine.scorer, list(slots), dict[Example, Tensor]()

    def attend(
        numbers: Iterator[int],
        paths: dict[int, Tensor],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        tree: Tree,
        **options: Any,
    ) -> Tensor:
        key, value, number = key.to(compute_dtype(query)), value.to(compute_dtype(query)), next(numbers)
        if number == len(layers):
            layers.append(Layer(*(Store(key, value) for _ in Layer._fields)))
        store: Store = getattr(layers[number], part)
        store.resize(*shape)
        for slot, path in paths.items():
            for held, given in zip(store.parts, (key, value), strict=True):
                held[slot, :, : len(path)] = given[0, :, path]
        return scorer.attention(query, key, value, tree, **options)

    # A pack feeds all of an answer but its last token, so this one feeds the prompts alone.
    batch = [replace(example, answers=(Answer(np.zeros(1, np.int32)),)) for example in examples]
    for group in group_into_packs(batch, engine.budget, share=True):
        pack = Pack(batch, group.positions, share=True, device=engine.device)
        if pack.images and scorer.images:
            scorer.images.decode_ahead(pack)
        assert pack.tree is not None
        own = [examples[position] for position in pack.positions]
        paths = {slots[one]: on_device(path, engine.device) for one, path in zip(own, pack.tree.paths, strict=True)}
        states = scorer.states(pack, partial(attend, count(), paths))
        logits |= zip(own, scorer.head.logits(states[pack.prompt_ends]), strict=True)
    return logits


class _Piece(NamedTuple):
    example: Example
    slots: Slots
    start: int  # in the prompt
    stop: int


def prefill_after_prefix(engine: Engine, layers: list[Layer], slots: Mapping[Example, Slots]) -> dict[Example, Tensor]:
    """Compute the rest of prompts whose prefixes the cache holds, and return their logits."""
    logits: dict[Example, Tensor] = {}
    for pieces in _passes(slots, engine.budget.tokens):
        tokens = np.concatenate([piece.example.prompt[piece.start : piece.stop] for piece in pieces])
        depths = np.concatenate([np.arange(piece.start, piece.stop) for piece in pieces])
        ends = np.cumsum([piece.stop - piece.start for piece in pieces]) - 1
        inputs = (on_device(x.astype(np.int64)[None], engine.device) for x in (tokens, depths))
        states = engine.scorer.states_of(
            next(inputs), next(inputs), partial(_attend_after_prefix, iter(layers), pieces)
        )
        found = engine.scorer.head.logits(states[on_device(ends, engine.device)])
        logits |= zip((piece.example for piece in pieces), found, strict=True)  # a prompt's last piece comes last
    return logits


def _passes(slots: Mapping[Example, Slots], budget: int) -> Iterator[list[_Piece]]:
    """Yield the pieces of each pass. A pass has at most `budget` tokens, so a prompt may go on in the next."""
    pieces, left = list[_Piece](), budget
    for example, own in slots.items():
        start = own.prefix_length
        while start < len(example.prompt):
            pieces.append(_Piece(example, own, start, stop := min(start + left, len(example.prompt))))
            start, left = stop, left - (stop - start)
            if not left:
                yield pieces
                pieces, left = [], budget
    if pieces:
        yield pieces


def _attend_after_prefix(
    layers: Iterator[Layer], pieces: list[_Piece], query: Tensor, key: Tensor, value: Tensor, _: object, **given: Any
) -> Tensor:
    layer, outputs, first = next(layers), [], 0
    queries, options = grouped_queries(query, layer), attention_options(query, given)
    for _, slots, start, stop in pieces:
        among, length, seen = slice(first, first + stop - start), slots.prefix_length, []
        for prefixes, prompts, new in zip(layer.prefixes.parts, layer.prompts.parts, (key, value), strict=True):
            prompts[slots.prompt, :, start - length : stop - length] = new[0, :, among]
            seen.append(torch.cat([prefixes[slots.prefix, :, :length], prompts[slots.prompt, :, : stop - length]], 1))
        outputs.append(attend_in_order(queries[among], seen[0], seen[1], options))
        first = among.stop
    return torch.cat(outputs).flatten(1, 2)[None]

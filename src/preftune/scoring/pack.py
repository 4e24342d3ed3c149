"""A pack: whole examples as one forward pass's input, with the table of what to read from its output."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from preftune.core.tensors import on_device
from preftune.core.types import Example, PromptImage, Tokens
from preftune.scoring.tree import Indices, Tree


def fed_sequences(example: Example, whole: bool = False) -> list[Tokens]:
    """Return prompt plus answer, for each branch of each answer. The last token is left out unless `whole`."""
    sequences = (sequence for answer in example.answers for sequence, _ in answer.sequences(example.prompt))
    return [sequence if whole else sequence[:-1] for sequence in sequences]


def rope_kinds(sequences: Sequence[Tokens], whole: bool, rope_length: Callable[[int], int]) -> list[int]:
    """Return the length that decides the position encoding of each of the `fed_sequences`."""
    return [rope_length(len(sequence) if whole else len(sequence) + 1) for sequence in sequences]


@dataclass(frozen=True, eq=False)
class Subtree:
    """The part of a batch's tree that one forward pass covers. All indices are of tokens in that tree."""

    tree: Tree
    own: Indices  # the tokens that this pass computes
    carried: Sequence[tuple[Subtree, Indices]]  # their other ancestors, with the prefixes that compute them
    paths: Sequence[Indices]  # of its examples' sequences

    def build(self, min_length: int) -> Tree:
        """Return the tree for this pass's attention."""
        carried = np.concatenate([np.empty(0, np.int64), *(tokens for _, tokens in self.carried)])
        return self.tree.subtree(self.own, carried, self.paths, min_length)


class Pack:
    """The input of one forward pass: with `share`, one row that holds a tree, and else a padded row for each sequence.

    A pack of no examples is a filler: it runs the whole model and scores nothing.
    For `rewards`, each answer is fed whole and read at its last token.
    `rope_length` gives the length that decides a sequence's position encoding: see `SwitchingRope`.
    With a `subtree`, it feeds those tokens alone, and reads its other tokens' keys and states from earlier passes.
    """

    def __init__(
        self,
        batch: Sequence[Example],
        positions: Sequence[int],
        *,
        share: bool,
        device: torch.device,
        min_length: int = 1,
        rewards: bool = False,
        rope_length: Callable[[int], int] = lambda length: 0,
        subtree: Subtree | None = None,
    ) -> None:
        self.positions = list(positions)
        self.examples = [batch[position] for position in positions]
        self.subtree, self.tree = subtree, None
        self.is_prefix, self.waits = False, 0  # as in its `PackGroup`
        if subtree is None:
            sequences = [sequence for example in self.examples for sequence in fed_sequences(example, rewards)]
            kinds = rope_kinds(sequences, rewards, rope_length)
            self.tree = Tree(sequences, min_length, kinds) if share else None
        else:
            self.tree = subtree.build(min_length)
        if self.tree is None:
            tokens, paths = _rows(sequences, min_length)
            lengths = np.full(tokens.shape, -1, np.int64)
            for path, kind in zip(paths, kinds, strict=True):
                lengths.flat[path] = kind
        else:
            tokens, paths, lengths = self.tree.tokens[None], self.tree.paths, self.tree.kinds[None]
        # Each prefix that it reads from, with the indices in that prefix's row.
        self.carried = [
            (prefix, on_device(np.searchsorted(prefix.own, tokens), device))
            for prefix, tokens in (subtree.carried if subtree else ())
        ]
        reads, prompt_ends = _reads(self.examples, paths, rewards)
        distinct, read_of_token = np.unique(reads, return_inverse=True)

        self.images = _images(self.examples, paths)  # in the order of the rows, each with its indices there
        self.pixels: dict[int, Future[dict[str, Any]]] = {}  # those that are being decoded ahead
        if self.images:
            tokens = np.where(tokens < 0, self.images[0][0].token, tokens)

        self.tokens = on_device(tokens, device)  # [rows, length]
        self.position_ids = None if self.tree is None else on_device(self.tree.positions[None], device)
        self.distinct_rope_lengths: list[int] = np.unique(lengths[lengths >= 0]).tolist()
        # [rows, length], and -1 for padding
        self.rope_lengths = on_device(lengths, device) if any(self.distinct_rope_lengths) else None
        self.read_at = on_device(distinct >> 32, device)  # [R] indices in the flattened rows, after any carried tokens
        self.targets = on_device(distinct & 0xFFFFFFFF, device)  # [R] the token that each read scores
        self.read_of_token = on_device(read_of_token, device)  # [T] one read may serve many answers
        self.prompt_ends = on_device(prompt_ends, device)  # [E]
        self.indices_on_host = distinct >> 32, prompt_ends  # `read_at` and `prompt_ends`, to plan without waiting


def _rows(sequences: Sequence[Tokens], min_length: int) -> tuple[Indices, list[Indices]]:
    width = max([min_length, *map(len, sequences)])
    tokens = np.zeros((max(len(sequences), 1), width), np.int64)
    for row, sequence in zip(tokens, sequences, strict=False):
        row[: len(sequence)] = sequence
    return tokens, [row * width + np.arange(len(sequence)) for row, sequence in enumerate(sequences)]


def _images(examples: Sequence[Example], paths: Sequence[Indices]) -> list[tuple[PromptImage, Indices]]:
    """Return each image with the indices of its tokens in the pack. An image that a tree shares is listed once."""
    found: dict[int, tuple[PromptImage, Indices]] = {}
    owners = ((example, sequence) for example in examples for sequence in fed_sequences(example))
    for (example, sequence), path in zip(owners, paths, strict=True):
        if example.images:
            edges = np.cumsum([image.slots for image in example.images[:-1]], dtype=np.int64)
            slots = np.split(path[np.flatnonzero(sequence < 0)], edges)  # an early turn's branch lacks the later ones
            found |= {own[0]: (one, own) for one, own in zip(example.images, slots, strict=True) if len(own)}
    return [found[first] for first in sorted(found)]


def _reads(examples: Sequence[Example], paths: Sequence[Indices], rewards: bool) -> tuple[Indices, Indices]:
    """Return each scored token as (the index that predicts it) << 32 | (its id), and each prompt's last index."""
    reads, prompt_ends = [np.empty(0, np.int64)], []
    remaining = iter(paths)
    for example in examples:
        for answer in example.answers:
            for sequence, own in answer.sequences(example.prompt):
                path, tokens = next(remaining), answer.tokens[own]
                indices = path[len(sequence) - len(tokens) - 1 :]
                if own.start == 0:
                    prompt_end = indices[0]
                if not rewards:
                    every_token = indices << 32 | tokens
                    reads.append(every_token if answer.scored is None else every_token[answer.scored[own]])
            if rewards:
                reads.append(indices[-1] << 32 | (np.arange(answer.length) == answer.length - 1))
        prompt_ends.append(prompt_end)
    return np.concatenate(reads), np.array(prompt_ends, np.int64)

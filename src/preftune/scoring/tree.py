"""Token trees: sequences merged by common prefix, laid out depth first in one row."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from preftune.core.types import Tokens, common_prefix

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Segment:
    """The tokens `start:stop`, each the child of the one before. `path` indexes the keys from the root to `stop`."""

    start: int
    stop: int
    path: Indices


class Tree:
    """Sequences merged by common prefix, and laid out depth first in one row.

    Token k is an ancestor of token q, or q itself, where k <= q < ends[k].

    A `subtree` may also have carried tokens: ancestors that another forward pass has computed. They have keys and no
    queries, and their keys come first. Carried token k is an ancestor of q where carried[0, k] <= q < carried[1, k].
    """

    def __init__(self, sequences: Sequence[Tokens], min_length: int = 1, kinds: Sequence[int] = ()) -> None:
        """Merge the sequences, and pad the row to `min_length`. Sequences of different `kinds` share nothing."""
        self.paths: list[Indices] = [np.empty(0, np.int64)] * len(sequences)
        self.segments: list[Segment] = []
        self.carried: Indices = np.empty((2, 0), np.int64)
        # What attention kernels derive from the tree, once for all layers.
        self.cache: dict[Any, Any] = {}

        tokens, positions, ends, token_kinds = np.zeros((4, sum(map(len, sequences))), np.int64)
        size, previous, path = 0, np.empty(0, np.int32), np.empty(0, np.int64)
        kinds, kind = kinds or [0] * len(sequences), 0
        for index in sorted(range(len(sequences)), key=lambda index: (kinds[index], sort_key(sequences[index]))):
            sequence = sequences[index]
            shared, kind = common_prefix(previous, sequence) if kinds[index] == kind else 0, kinds[index]
            stop = size + len(sequence) - shared
            path = np.concatenate([path[:shared], np.arange(size, stop)])
            if stop > size:
                tokens[size:stop] = sequence[shared:]
                positions[size:stop] = np.arange(shared, len(sequence))
                ends[path], token_kinds[size:stop] = stop, kind
                self.segments.append(Segment(size, stop, path))
            self.paths[index], previous, size = path, sequence, stop
        self.tokens, self.positions, self.ends, self.kinds = (
            tokens[:size],
            positions[:size],
            ends[:size],
            token_kinds[:size],
        )
        self._pad(min_length)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def carried_count(self) -> int:
        """Return the number of carried tokens, which is also the index of the tree's first own key."""
        return int(self.carried.shape[1])

    def subtree(self, own: Indices, carried: Indices, paths: Sequence[Indices], min_length: int = 1) -> Tree:
        """Return the tree of the sorted tokens `own`, whose other ancestors are in `carried`, each after its parent.

        `paths` lead through those tokens, and become the subtree's `paths`, as indices of its keys.
        """
        part = copy.copy(self)
        part.tokens, part.positions, part.kinds, part.cache = self.tokens[own], self.positions[own], self.kinds[own], {}
        keys = np.concatenate([carried, own])
        starts, ends = np.searchsorted(own, keys), np.searchsorted(own, self.ends[keys])
        part.carried, part.ends = np.stack([starts, ends])[:, : len(carried)], ends[len(carried) :]
        key_of = np.empty(len(self), np.int64)
        key_of[keys] = np.arange(len(keys))
        part.paths = [key_of[path] for path in paths]
        stops = np.flatnonzero(part.ends == np.arange(1, len(own) + 1)) + 1  # a segment ends at each leaf
        part.segments = [
            Segment(start, stop, np.flatnonzero((starts < stop) & (stop <= ends)))
            for start, stop in pairwise([0, *stops.tolist()])
        ]
        part._pad(min_length)
        return part

    def _pad(self, length: int) -> None:
        """Lengthen the row with tokens that no sequence sees."""
        if (size := len(self)) < length:
            self.segments.append(Segment(size, length, self.carried_count + np.arange(size, length)))
            fills = (self.tokens, 0), (self.positions, 0), (self.ends, length), (self.kinds, -1)
            self.tokens, self.positions, self.ends, self.kinds = (
                np.pad(values, (0, length - size), constant_values=fill) for values, fill in fills
            )

    def visible(self, start: int, stop: int) -> NDArray[np.bool_]:
        """Return the [query, key] mask among the tokens `start:stop`."""
        index = np.arange(start, stop)
        return (index[None, :] <= index[:, None]) & (index[:, None] < self.ends[None, start:stop])


def sort_key(sequence: Tokens) -> bytes:
    """Return a key that sorts each sequence beside the one with which it shares the longest prefix."""
    return sequence.astype(">i4").tobytes()

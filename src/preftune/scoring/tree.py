"""Token trees: sequences merged by common prefix, laid out depth first in one row."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from preftune.core.types import Tokens

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Segment:
    """The tokens `start:stop`, which one sequence adds to the tree. `path` leads from the root to `stop`."""

    start: int
    stop: int
    path: Indices


class Tree:
    """Each distinct prefix once. Token k is an ancestor of token q, or q itself, where k <= q < ends[k]."""

    def __init__(self, sequences: Sequence[Tokens], min_length: int = 1, kinds: Sequence[int] = ()) -> None:
        """A row shorter than `min_length` gets a tail that no sequence sees. Sequences of two `kinds` share nothing."""
        self.paths: list[Indices] = [np.empty(0, np.int64)] * len(sequences)
        self.segments: list[Segment] = []
        # What attention kernels derive from the tree, once for all layers.
        self.cache: dict[Any, Any] = {}

        capacity = max(sum(map(len, sequences)), min_length)
        tokens, positions, ends = np.zeros((3, capacity), np.int64)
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
                ends[path] = stop
                self.segments.append(Segment(size, stop, path))
            self.paths[index], previous, size = path, sequence, stop
        if size < min_length:
            ends[size:min_length] = min_length
            self.segments.append(Segment(size, min_length, np.arange(size, min_length)))
            size = min_length
        self.tokens, self.positions, self.ends = tokens[:size], positions[:size], ends[:size]

    def __len__(self) -> int:
        return len(self.tokens)

    def visible(self, start: int, stop: int) -> NDArray[np.bool_]:
        """The [query, key] mask among the tokens `start:stop`."""
        index = np.arange(start, stop)
        return (index[None, :] <= index[:, None]) & (index[:, None] < self.ends[None, start:stop])


def sort_key(sequence: Tokens) -> bytes:
    """Sorted by this key, a sequence shares its longest prefix with a neighbour."""
    return sequence.astype(">i4").tobytes()


def common_prefix(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length

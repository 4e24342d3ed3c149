"""Where a convolution and a scan must read in a tree's row. All of it is worked out on the host, once for a pack."""

from __future__ import annotations

from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from preftune.scoring.tree import Indices, Tree


def with_ancestors(tree: Tree, count: int) -> tuple[Indices, Indices]:
    """Return a longer row in which each segment follows its `count` nearest ancestors, and each token's index in it.

    Above a root the row has the index `len(tree)`, which stands for zeros.
    """
    parts, indices, length = [], [], 0
    for segment in tree.segments:
        size = segment.stop - segment.start
        parts.append(np.concatenate([np.full(count, len(tree)), segment.path])[-(count + size) :])
        indices.append(length + count + np.arange(size))
        length += count + size
    return np.concatenate(parts), np.concatenate(indices)


class Piece(NamedTuple):
    """A stretch of one path, which a scan takes in one go."""

    indices: Indices
    after: int | None  # the index of the token whose state it starts from; None at a root
    own_from: int  # the first token whose output this piece gives. Earlier ones are scanned again


def levels_of_pieces(tree: Tree, chunk: int) -> list[list[Piece]]:
    """Cut the tree into pieces, in levels. Each piece starts from the final state of one in the level before.

    States are handed on only at depths that are multiples of `chunk`. A scan works in such chunks anyway, so a
    fork costs less than one chunk again, and many short segments do not make many levels.
    """
    begins = [int(tree.positions[segment.start]) // chunk * chunk for segment in tree.segments]
    handed_on = np.zeros(len(tree), bool)
    handed_on[[segment.path[begin - 1] for segment, begin in zip(tree.segments, begins, strict=True) if begin]] = True
    levels: dict[int, list[Piece]] = defaultdict(list)
    level_after: dict[int | None, int] = {None: 0}
    for segment, begin in zip(tree.segments, begins, strict=True):
        own = slice(segment.start, segment.stop)
        cuts = {begin, len(segment.path), *(tree.positions[own][handed_on[own]] + 1).tolist()}
        for first, last in pairwise(sorted(cuts)):
            piece = Piece(segment.path[first:last], int(segment.path[first - 1]) if first else None, segment.start)
            levels[level_after[piece.after]].append(piece)
            level_after[int(piece.indices[-1])] = level_after[piece.after] + 1
    return [levels[level] for level in range(len(levels))]


class ScanCall(NamedTuple):
    """The pieces that one call of a scan takes, either as the rows of a batch or end to end."""

    pieces: list[Piece]
    lengths: list[int]  # with padding


def scan_calls(tree: Tree, chunk: int, *, end_to_end: bool) -> tuple[list[ScanCall], Indices, Indices]:
    """Return the scan's calls in order, the indices of the tokens that they read, and each token's output index.

    Rows are padded to whole chunks. That spoils no state that is needed, since those end on a chunk's border.
    """
    calls = []
    for level in levels_of_pieces(tree, chunk):
        alike: dict[int, list[Piece]] = defaultdict(list)
        for piece in level:
            alike[0 if end_to_end else -(-len(piece.indices) // chunk) * chunk].append(piece)
        calls += [ScanCall(pieces, [size or len(p.indices) for p in pieces]) for size, pieces in alike.items()]
    read, outputs, length = [], np.zeros(len(tree), np.int64), 0
    for call in calls:
        for piece, size in zip(call.pieces, call.lengths, strict=True):
            read.append(np.pad(piece.indices, (0, size - len(piece.indices)), "edge"))
            own = np.flatnonzero(piece.indices >= piece.own_from)
            outputs[piece.indices[own]] = length + own
            length += size
    return calls, np.concatenate(read), outputs

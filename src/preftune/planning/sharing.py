"""What the examples of a step share, and what that means for the tokens that are held and fed."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np

from preftune.core.types import Example
from preftune.parallel.balance import deal_packs, deal_subtrees
from preftune.scoring.pack import fed_sequences
from preftune.scoring.packing import Budget
from preftune.scoring.tree import Tree


class Sharing:
    """The shared prefixes of one typical batch."""

    def __init__(self, batch: Sequence[Example], *, share: bool) -> None:
        self._batch, self._share = batch, share
        sequences = [fed_sequences(example) for example in batch]
        tree = Tree([sequence for own in sequences for sequence in own])
        self.unshared = sum(len(sequence) for own in sequences for sequence in own)
        self.distinct = len(tree) if share else self.unshared
        paths, examples_on = iter(tree.paths), np.zeros(len(tree), np.int64)
        for own in sequences:
            examples_on[np.concatenate([next(paths) for _ in own])] += 1  # which counts a repeated index once
        shared = np.flatnonzero(examples_on > 1)
        self._depths, self._below = tree.positions[shared] + 1, tree.ends[shared] - shared
        self.fed = cache(self._fed)

    def prefix(self, pack_tokens: int) -> int:
        """Return the length of the longest prefix that is shared by more tokens than fit into a pack."""
        return int(self._depths[self._below > pack_tokens].max(initial=0)) if self._share else 0

    def _fed(self, budget: Budget, ranks: int, carries: bool) -> int:
        """Return the tokens that all ranks together feed for the batch."""
        if carries:
            return sum(share.tokens for share in deal_subtrees(self._batch, ranks))
        return sum(
            group.tokens for hand in deal_packs(self._batch, budget, share=self._share, ranks=ranks) for group in hand
        )

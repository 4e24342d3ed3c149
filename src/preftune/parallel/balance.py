"""Which data rank runs which packs."""

from __future__ import annotations

import math
from collections.abc import Sequence

from preftune.core.types import Example
from preftune.scoring.packing import Budget, PackGroup, group_into_packs

# The search for a smaller pack size stops when it could gain less than this share.
_RESOLUTION = 0.03


def deal_packs(
    batch: Sequence[Example], budget: Budget, *, share: bool, ranks: int, multiple: int = 1
) -> list[list[PackGroup]]:
    """Each rank's packs, the largest first. Empty ones bring all to one count, a multiple of `multiple`."""
    groups = group_into_packs(batch, budget, share=share)
    turns = math.ceil(len(groups) / (ranks * multiple)) * multiple
    if ranks * multiple > 1:
        groups = _evened(batch, groups, turns * ranks, budget.limit, share)
    groups.sort(key=lambda group: -group.tokens)
    groups += [PackGroup(share) for _ in range(turns * ranks - len(groups))]

    # Sharded ranks wait for each other at every pack, so packs of like size go in the same turn.
    hands: list[list[PackGroup]] = [[] for _ in range(ranks)]
    for start in range(0, len(groups), ranks):
        lightest_first = sorted(hands, key=lambda hand: sum(group.tokens for group in hand))
        for hand, group in zip(lightest_first, groups[start : start + ranks], strict=True):
            hand.append(group)
    return hands


def _evened(batch: Sequence[Example], groups: list[PackGroup], places: int, limit: int, share: bool) -> list[PackGroup]:
    """The smallest packs that still fit in `places`, so that no rank idles beside a full one."""
    sizes = [group.tokens for group in groups]
    low, high = sum(sizes) // places, min(max(sizes), limit)
    while high - low > max(1, _RESOLUTION * high):
        middle = (low + high) // 2
        smaller = group_into_packs(batch, Budget(middle, middle), share=share)
        if len(smaller) <= places:
            groups, high = smaller, middle
        else:
            low = middle
    return groups

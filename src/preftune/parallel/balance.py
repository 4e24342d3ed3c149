"""Which data rank runs which packs."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence

from preftune.core.types import Example
from preftune.parallel.dims import ParallelDims
from preftune.scoring.packing import Budget, PackGroup, group_into_packs

# The search for a smaller pack size stops when it could gain less than this share.
_RESOLUTION = 0.03
_UNLIMITED = 2**62


def can_carry_prefixes(dims: ParallelDims) -> bool:
    """Return whether a prefix can be carried across packs under this split.

    A pipeline's schedule owns the order of the passes, and context parallelism cuts each row between the ranks.
    Ranks that exchange tokens for their experts must all take the same pass backward at the same time.
    """
    return dims.pipeline == dims.context == dims.expert == 1


def deal_packs(
    batch: Sequence[Example], budget: Budget, *, share: bool, ranks: int, multiple: int = 1
) -> list[list[PackGroup]]:
    """Return each rank's packs, the largest first. Empty packs bring all to one count, a multiple of `multiple`."""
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


def deal_subtrees(batch: Sequence[Example], ranks: int) -> list[PackGroup]:
    """Split a batch into at most `ranks` groups of like size, and keep examples that share a prefix together."""
    whole = group_into_packs(batch, Budget(_UNLIMITED, _UNLIMITED), share=True)
    return _evened(batch, whole, ranks, _UNLIMITED, True) if ranks > 1 else whole


def deal_walks(
    batch: Sequence[Example], walk: Callable[[Sequence[int]], list[PackGroup]], packed: list[list[PackGroup]]
) -> list[list[PackGroup]]:
    """Give each sharded rank whole subtrees of the batch, to `walk` with their prefixes carried across packs.

    Every rank makes the same sequence of forward and backward calls, as FSDP2 needs. `packed` is what `deal_packs`
    gave, and is returned where it is no slower.
    """
    shares = deal_subtrees(batch, len(packed))
    hands = _in_step([walk(share.positions) for share in shares] + [[] for _ in range(len(packed) - len(shares))])
    return hands if _duration(hands) < _duration(packed) else packed


def _duration(hands: list[list[PackGroup]]) -> int:
    """Return how many tokens' time the ranks need, if they wait for each other at every pass."""
    return sum(max(group.tokens for group in turn) for turn in zip(*hands, strict=True))


def _in_step(hands: list[list[PackGroup]]) -> list[list[PackGroup]]:
    """Add empty packs, and set each `waits`, so that all ranks go forward and backward at the same times.

    A rank that has no backward pass due at some turn takes that of an empty pack, if it has run one forward.
    """
    calls = [deque(_calls(hand)) for hand in hands]
    padded: list[list[PackGroup]] = [[] for _ in hands]
    empty: list[list[PackGroup]] = [[] for _ in hands]  # that wait for backward
    turn_of: dict[int, int] = {}
    while any(calls) or any(empty):
        backward_due = [bool(own) and own[0][1] for own in calls]
        can_go_backward = all(due or waiting for due, waiting in zip(backward_due, empty, strict=True))
        for own, due, waiting, hand in zip(calls, backward_due, empty, padded, strict=True):
            if can_go_backward:
                group = own.popleft()[0] if due else waiting.pop()
                group.waits = len(hand) - 1 - turn_of[id(group)]
                continue
            if own and not due:
                group = own.popleft()[0]
            else:
                waiting.append(group := PackGroup(True))
            turn_of[id(group)] = len(hand)
            hand.append(group)
    return padded


def _calls(groups: list[PackGroup]) -> list[tuple[PackGroup, bool]]:
    """Return each group twice, in the order of the calls, with whether the call is its backward pass."""
    forward = [((index, 0, 0), group, False) for index, group in enumerate(groups)]
    backward = [((index + group.waits, 1, -index), group, True) for index, group in enumerate(groups)]
    return [(group, is_backward) for _, group, is_backward in sorted(forward + backward, key=lambda call: call[0])]


def _evened(batch: Sequence[Example], groups: list[PackGroup], most: int, limit: int, share: bool) -> list[PackGroup]:
    """Return the smallest packs of which there are no more than `most`, so that no rank idles beside a full one."""
    sizes = [group.tokens for group in groups]
    low, high = sum(sizes) // most, min(max(sizes), limit)
    while high - low > max(1, _RESOLUTION * high):
        middle = (low + high) // 2
        smaller = group_into_packs(batch, Budget(middle, middle), share=share)
        if len(smaller) <= most:
            groups, high = smaller, middle
        else:
            low = middle
    return groups

"""The beginnings that different prompts share, such as a system prompt, which a decoder computes and holds once."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from functools import cmp_to_key
from itertools import pairwise

import numpy as np

from preftune.core.types import Example, Tokens, common_prefix
from preftune.scoring.tree import sort_key

# A prefix costs each step more kernels, and the rest of its prompts is computed without the fused attention kernel.
_LEAST_TOKENS, _LEAST_SHARE = 32, 1 / 8
_MOST_LEVELS = 32  # of the prompts' tree that are searched


class Prefixes:
    """Chooses the shared prefixes that save most tokens. Each prompt has at most one, and none begins with another."""

    def __init__(self, prompts: Sequence[Example] = ()) -> None:
        # A prompt's last token is its own, since the answer's first logits come from it.
        ordered = sorted((one.prompt[:-1] for one in prompts if not one.images), key=cmp_to_key(_compare))
        common = np.array([common_prefix(*pair) for pair in pairwise(ordered)], np.int64)
        chosen = _best(common, 0, len(ordered), _MOST_LEVELS)[1]
        self._prefixes = [Example(ordered[first][:length], ()) for first, length in chosen]
        self._keys = [sort_key(prefix.prompt) for prefix in self._prefixes]
        self._indices = {prefix: index for index, prefix in enumerate(self._prefixes)}

    def of(self, example: Example) -> Example | None:
        """Return the prefix that this prompt shares, if any. Prompts that share one get the same object."""
        if not self._keys or example.images:
            return None
        key = sort_key(example.prompt[:-1])
        if (index := bisect_right(self._keys, key) - 1) < 0 or not key.startswith(self._keys[index]):
            return None
        prefix = self._prefixes[index]
        return prefix if len(prefix.prompt) >= _LEAST_SHARE * len(example.prompt) else None

    def order(self, example: Example) -> tuple[int, int, int]:
        """Return a sort key that keeps the prompts of one prefix together, and otherwise puts the longest first."""
        prefix = self.of(example)
        return (
            (-len(prefix.prompt), self._indices[prefix], -len(example.prompt))
            if prefix
            else (0, 0, -len(example.prompt))
        )


def _compare(one: Tokens, other: Tokens) -> int:
    at = common_prefix(one, other)
    return len(one) - len(other) if at == min(len(one), len(other)) else int(one[at]) - int(other[at])


def _best(common: np.ndarray, start: int, stop: int, levels: int) -> tuple[int, list[tuple[int, int]]]:
    """Return the tokens saved among the sorted prompts `start:stop`, and each prefix's first prompt and length.

    `common[n]` is the length that prompts n and n + 1 share. Either all share one prefix, or each branch has its own.
    """
    if stop - start < 2 or not levels:
        return 0, []
    within = common[start : stop - 1]
    length = int(within.min())
    borders = [start, *(start + 1 + np.flatnonzero(within == length)).tolist(), stop]
    branches = [_best(common, first, last, levels - 1) for first, last in pairwise(borders)]
    together, apart = (stop - start - 1) * length, sum(saved for saved, _ in branches)
    if length >= _LEAST_TOKENS and together >= apart:
        return together, [(start, length)]
    return apart, [one for _, own in branches for one in own]

"""Run a batch's forward and backward passes in the order that was planned for them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from preftune.scoring.pack import Pack, Subtree
from preftune.scoring.prefix_cache import PrefixCache
from preftune.scoring.scorer import Scorer


def run_passes(scorer: Scorer, packs: Iterable[Pack], forward: Callable[[Pack, PrefixCache], Tensor | None]) -> None:
    """Call `forward` on each pack, and run the pack backward once its `waits` are over.

    `forward` scores the pack with the cache, and returns its loss, if it has one. Without gradient, a prefix's keys
    and values are only freed at that point.
    """
    prefixes: dict[Subtree | None, PrefixCache] = {}
    due: dict[int, list[tuple[PrefixCache, Tensor | None]]] = defaultdict(list)
    try:
        for index, pack in enumerate(packs):
            sources = [(prefixes[prefix], tokens) for prefix, tokens in pack.carried]
            cache = PrefixCache(scorer.empty_keys, sources, keeps=pack.is_prefix)
            if pack.is_prefix:
                prefixes[pack.subtree] = cache
            due[index + pack.waits].append((cache, forward(pack, cache)))
            cache.close()
            while due[index]:  # the latest first, since a prefix needs the gradients from all that read it
                cache, loss = due[index].pop()
                cache.backward(loss if torch.is_grad_enabled() else None)
    finally:
        for cache in prefixes.values():  # after a failure, a retry needs this memory
            cache.release()

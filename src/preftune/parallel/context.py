"""Context parallelism: a rank holds a shard of the row, and attends over all of it for some heads.

An all-to-all from tokens to heads (DeepSpeed's Ulysses) leaves tree attention as it is, and is balanced for any tree.
"""

from __future__ import annotations

import copy
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from preftune.core.tensors import on_device
from preftune.models.precision import compute_dtype
from preftune.parallel import collectives
from preftune.scoring.kernels.attention import TreeAttention
from preftune.scoring.output import ScorerOutput
from preftune.scoring.pack import Pack
from preftune.scoring.tree import Tree


def attend_across(
    group: ProcessGroup,
    attend: TreeAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    tree: Tree,
    *,
    sinks: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Compute attention for a row of which each rank holds a shard, and return this rank's shard of the output."""
    ranks, dtype = group.size(), compute_dtype(query)

    def own_heads(states: Tensor) -> Tensor:
        # Too few key/value heads are repeated until each rank has the ones that its queries use.
        states = states[0].to(dtype).repeat_interleave(ranks // math.gcd(states.shape[1], ranks), 0)
        shards = collectives.all_to_all(states.unflatten(0, (ranks, -1)), group)
        return shards.transpose(0, 1).flatten(1, 2)[None]

    sinks = None if sinks is None else sinks.chunk(ranks)[group.rank()]
    output = attend(own_heads(query), own_heads(key), own_heads(value), tree, sinks=sinks, **options)
    heads = collectives.all_to_all(output[0].unflatten(0, (ranks, -1)), group)
    return heads.transpose(0, 1).flatten(1, 2)[None]


class PackShard:
    """This rank's part of a pack under context parallelism. It scores the tokens that its own tokens predict."""

    def __init__(self, whole: Pack, group: ProcessGroup) -> None:
        assert whole.position_ids is not None
        self._whole, self._group = whole, group
        length = whole.tokens.shape[1] // group.size()
        start = length * group.rank()
        self._reads, self._prompts = (
            on_device(np.flatnonzero(indices // length == group.rank()), whole.tokens.device)
            for indices in whole.indices_on_host
        )
        self.pack = pack = copy.copy(whole)
        pack.tokens = whole.tokens[:, start : start + length]
        pack.position_ids = whole.position_ids[:, start : start + length]
        if whole.rope_lengths is not None:
            pack.rope_lengths = whole.rope_lengths[:, start : start + length]
        pack.read_at, pack.targets = whole.read_at[self._reads] - start, whole.targets[self._reads]
        pack.read_of_token = torch.arange(len(self._reads), device=whole.tokens.device)
        pack.prompt_ends = whole.prompt_ends[self._prompts] - start

    def joined(self, own: ScorerOutput) -> ScorerOutput:
        """Gather the whole pack's output on every rank. A loss is not linear in tokens, so each rank needs it all."""
        whole = self._whole

        def summed(values: Tensor, indices: Tensor, count: int) -> Tensor:
            wide = values.float()
            spread = wide.new_zeros((count, *wide.shape[1:])).index_copy(0, indices, wide)
            return collectives.all_reduce(spread, self._group).to(values.dtype)

        by_token = [
            None if values is None else summed(values, self._reads, len(whole.read_at))[whole.read_of_token]
            for values in (own.token_logps, own.token_correct, own.log_sum_sq)
        ]
        by_prompt = [
            None if values is None else summed(values, self._prompts, len(whole.prompt_ends))
            for values in (own.logits, own.prompt_states)
        ]
        return ScorerOutput(*by_token, *by_prompt)

"""Embedding and head split over the vocabulary. Ranks exchange four numbers a token, never the logits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.checkpoint import checkpoint

from preftune.core.tensors import to_local
from preftune.core.types import Needs
from preftune.models.private.torch import own_parameters
from preftune.parallel import collectives
from preftune.parallel.tensor import split_linear, split_weight
from preftune.scoring.head import Head
from preftune.scoring.kernels.logits import Reads


def split_vocabulary(embedding: nn.Module, head: nn.Module, mesh: DeviceMesh) -> None:
    """Split the embedding and the head over the vocabulary.

    Either may be peft's wrapper, or a placeholder without weights on a pipeline stage.
    """
    tables = [module for module in embedding.modules() if isinstance(module, nn.Embedding)]
    linears = [module for module in head.modules() if isinstance(module, nn.Linear)]
    ties = [(table, linear) for table in tables for linear in linears if table.weight is linear.weight]
    split_linear(head, mesh, by_output=True)
    for table in tables:
        table.weight = split_weight(table.weight, mesh, 0)
        table.forward = partial(_local_lookup, table, table.forward, mesh.get_group())  # type: ignore[method-assign]
    for table, linear in ties:
        linear.weight = table.weight


def _width(vocab_size: int, group: ProcessGroup) -> int:
    """Return how many tokens of the vocabulary each rank holds. The last rank may hold fewer."""
    return -(-vocab_size // group.size())


def _local_lookup(table: Any, forward: Callable[[Tensor], Tensor], group: ProcessGroup, ids: Tensor) -> Tensor:
    """Look up the ids that this rank holds, through the module's own forward, and sum the ranks' results."""
    weight, padding = table.weight, table.padding_idx
    rows, start = to_local(weight), group.rank() * _width(len(weight), group)
    foreign = (ids < start) | (ids >= start + len(rows))
    own_parameters(table)["weight"] = rows
    table.padding_idx = padding - start if padding is not None and 0 <= padding - start < len(rows) else None
    try:
        found = forward((ids - start).masked_fill(foreign, 0))
    finally:
        own_parameters(table)["weight"], table.padding_idx = weight, padding
    return collectives.all_reduce(found.masked_fill(foreign[..., None], 0), group)


@dataclass
class SplitHead(Head):
    """A head whose `module` gives the logits for this rank's part of the vocabulary only."""

    group: ProcessGroup = field(kw_only=True)

    def logits(self, states: Tensor) -> Tensor:
        """Return whole rows of logits, gathered from all ranks."""
        own = super().logits(collectives.replicate(states, self.group))
        padded = F.pad(own, (0, _width(self.vocab_size, self.group) - own.shape[1]))
        whole = collectives.all_gather(padded.T[None], self.group)[0, : self.vocab_size].T
        return whole.clone(memory_format=torch.contiguous_format)  # FSDP2 warns of an output that is a view

    def read(self, states: Tensor, targets: Tensor, needs: Needs) -> Reads:
        """Return the `Reads` of the targets, from four numbers for each token and rank."""
        states = collectives.replicate(states, self.group)
        targets = targets - self.group.rank() * _width(self.vocab_size, self.group)
        rows = self.chunk_rows(states.device) * self.group.size()
        chunks = zip(states.split(rows), targets.split(rows), strict=True)
        own = torch.cat([checkpoint(self._summary, *chunk, needs, use_reentrant=False) for chunk in chunks])
        picked, log_sums, largest, log_squares = collectives.all_gather(own[None, None], self.group)[0].unbind(2)
        picked, log_sum = picked.sum(0), log_sums.logsumexp(0)
        squares = (log_squares.logsumexp(0) - 2 * log_sum).detach() if needs.log_sum_sq else torch.zeros_like(picked)
        return picked - log_sum, picked >= largest.amax(0), squares

    def _summary(self, states: Tensor, targets: Tensor, needs: Needs) -> Tensor:
        """Return [rows, 4] for this rank's vocabulary: the target's logit or 0, log-sum-exp, maximum, log sum exp^2."""
        logits = super().logits(states) / needs.filters.temperature
        own = (targets >= 0) & (targets < logits.shape[1])
        picked = logits.gather(1, (targets * own)[:, None])[:, 0].masked_fill(~own, 0)
        largest = logits.detach().amax(1)
        log_squares = (2 * logits.detach()).logsumexp(1) if needs.log_sum_sq else largest
        return torch.stack([picked, logits.logsumexp(1), largest, log_squares], 1)

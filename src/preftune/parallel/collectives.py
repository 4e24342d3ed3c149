"""Collectives with gradients.

A value that all ranks of a group hold alike has its whole gradient on each of them. So the backward of a sum
is the identity: torch's own differentiable all-reduce would multiply the gradient by the group's size.

Scattering and gathering act on one row, [1, tokens, ...], along its tokens.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

_Step = Callable[[Tensor, ProcessGroup], Tensor]
# Older torch has them under the second names only.
_all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def all_reduce(part: Tensor, group: ProcessGroup) -> Tensor:
    """Return the sum of the ranks' parts."""
    return _exchange(part, group, _all_reduce, _same)


def replicate(whole: Tensor, group: ProcessGroup) -> Tensor:
    """Return a value that all ranks hold, for each to use differently. Backward sums its gradients."""
    return _exchange(whole, group, _same, _all_reduce)


def all_gather(shard: Tensor, group: ProcessGroup) -> Tensor:
    """Join the ranks' shards of a row, for all ranks to use in the same way."""
    return _exchange(shard, group, _all_gather, _own_shard)


def scatter(whole: Tensor, group: ProcessGroup) -> Tensor:
    """Return this rank's shard of a row that all ranks hold."""
    return _exchange(whole, group, _own_shard, _all_gather)


def all_gather_for_shards(shard: Tensor, group: ProcessGroup) -> Tensor:
    """Join the ranks' shards of a row, for each rank to use differently. Backward sums their gradients."""
    return _exchange(shard, group, _all_gather, _reduce_scatter)


def reduce_scatter(part: Tensor, group: ProcessGroup) -> Tensor:
    """Sum the ranks' rows, and return this rank's shard of the sum."""
    return _exchange(part, group, _reduce_scatter, _all_gather)


def all_to_all(pieces: Tensor, group: ProcessGroup) -> Tensor:
    """Send piece i to rank i, and receive rank i's piece in its place."""
    return _exchange(pieces, group, _all_to_all, _all_to_all)


def all_to_all_rows(rows: Tensor, sent: list[int], received: list[int], group: ProcessGroup) -> Tensor:
    """Exchange pieces of any sizes: `sent[i]` rows go to rank i, and `received[i]` come from it."""
    return _exchange(rows, group, partial(_all_to_all_rows, sent, received), partial(_all_to_all_rows, received, sent))


@torch.compiler.disable
def _exchange(value: Tensor, group: ProcessGroup, forward: _Step, backward: _Step) -> Tensor:
    return _Exchange.apply(value, group, forward, backward)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, group: ProcessGroup, forward: _Step, backward: _Step) -> Tensor:
        ctx.group, ctx.step = group, backward
        return forward(value.contiguous(), group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.step(grad.contiguous(), ctx.group), None, None, None


def _same(value: Tensor, group: ProcessGroup) -> Tensor:
    return value


def _own_shard(value: Tensor, group: ProcessGroup) -> Tensor:
    return value.chunk(group.size(), 1)[group.rank()].clone()


def _all_reduce(value: Tensor, group: ProcessGroup) -> Tensor:
    result = value.clone()
    dist.all_reduce(result, group=group)
    return result


def _all_gather(value: Tensor, group: ProcessGroup) -> Tensor:
    result = value.new_empty((1, value.shape[1] * group.size(), *value.shape[2:]))
    _all_gather_single(result.view(-1), value.view(-1), group=group)
    return result


def _reduce_scatter(value: Tensor, group: ProcessGroup) -> Tensor:
    result = value.new_empty((1, value.shape[1] // group.size(), *value.shape[2:]))
    _reduce_scatter_single(result.view(-1), value.view(-1), group=group)
    return result


def _all_to_all_rows(sent: list[int], received: list[int], rows: Tensor, group: ProcessGroup) -> Tensor:
    result = rows.new_empty((sum(received), *rows.shape[1:]))
    dist.all_to_all_single(result, rows, received, sent, group=group)
    return result


def _all_to_all(value: Tensor, group: ProcessGroup) -> Tensor:
    result = torch.empty_like(value)
    dist.all_to_all_single(result, value, group=group)
    return result

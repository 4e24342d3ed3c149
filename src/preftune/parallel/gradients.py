"""The sums of gradients that FSDP2 does not make: over replicas, and of weights that are not split."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from preftune.core.tensors import ensure_grad, to_local

_PART = 2**25  # elements that are summed at once

# Weights that every rank of the group holds, in the same order, with a part of their gradient.
Sum = tuple[ProcessGroup, list[nn.Parameter]]


@contextmanager
def summed(
    weights: Iterable[nn.Parameter], sums: Sequence[Sum], device: torch.device, dtype: torch.dtype
) -> Iterator[None]:
    """Sum over the ranks the gradients that are made within this context. Earlier gradients are not summed again."""
    earlier = {weight: weight.grad for weight in weights}
    for weight in earlier:
        weight.grad = None
    yield
    for weight in earlier:
        gradient = ensure_grad(weight)  # zeros where no token reached it, since every rank must bring its part
        if isinstance(weight, DTensor) and isinstance(gradient, DTensor) and gradient.placements != weight.placements:
            weight.grad = gradient.redistribute(placements=weight.placements)  # torch 2.11 gathers uneven shards
    for group, members in sums:
        if group.size() > 1:
            for gradient in (torch.atleast_1d(to_local(ensure_grad(weight)).detach()) for weight in members):
                for part in gradient.split(max(_PART * len(gradient) // max(gradient.numel(), 1), 1)):
                    total = part.to(device, dtype).contiguous()  # the part itself, unless offloaded or in bf16
                    dist.all_reduce(total, group=group)
                    part.copy_(total)
    for weight, before in earlier.items():
        if before is not None:
            to_local(ensure_grad(weight)).detach().add_(to_local(before))

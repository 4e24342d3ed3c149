"""The sums of gradients that FSDP2 does not make: over replicas, and of weights that are not split."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from preftune.scoring.cpu.layers import gradient_of
from preftune.scoring.saving import local_part

_BUCKET_ELEMENTS = 2**24

# Weights that every rank of the group holds, in the same order, with a part of their gradient.
Sum = tuple[ProcessGroup, list[nn.Parameter]]


@contextmanager
def summed(weights: Iterable[nn.Parameter], sums: Sequence[Sum], device: torch.device) -> Iterator[None]:
    """Complete the gradients made inside. Earlier ones are complete already, so they stay out of the sums."""
    earlier = {weight: weight.grad for weight in weights}
    for weight in earlier:
        weight.grad = None
    yield
    for weight in earlier:
        gradient_of(weight)  # zeros where no token reached it, since every rank must bring its part
    for group, members in sums:
        if group.size() > 1:
            for bucket in _buckets([_local_gradient(weight) for weight in members]):
                _all_reduce(bucket, group, device)
    for weight, gradient in earlier.items():
        if gradient is not None:
            _local_gradient(weight).add_(local_part(gradient))


def _local_gradient(weight: nn.Parameter) -> Tensor:
    assert weight.grad is not None
    return local_part(weight.grad.detach())


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if bucket and size + tensor.numel() > _BUCKET_ELEMENTS:
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.numel()
    if bucket:
        yield bucket


def _all_reduce(bucket: list[Tensor], group: ProcessGroup, device: torch.device) -> None:
    if len(bucket) == 1 and bucket[0].device == device and bucket[0].is_contiguous():
        dist.all_reduce(bucket[0], group=group)
        return
    flat = torch.cat([tensor.flatten().to(device) for tensor in bucket])
    dist.all_reduce(flat, group=group)
    for tensor, total in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
        tensor.copy_(total.view_as(tensor))

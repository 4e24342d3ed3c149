"""Between a whole weight and this process's part of it.

The tensor split, a mesh's last dimension, comes first, and FSDP2 shards what it leaves. Each cuts equal pieces
but for the last ones, which may be short or empty.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from preftune.scoring.saving import local_part


class _Cut(NamedTuple):
    group: ProcessGroup
    dim: int
    before: int  # the size that is cut
    piece: int
    start: int
    length: int


def own_part(whole: Tensor, weight: Tensor) -> Tensor:
    for cut in _cuts(weight):
        whole = whole.narrow(cut.dim, cut.start, cut.length)
    return whole


def gather_whole(weight: Tensor, device: torch.device) -> Tensor:
    """A new tensor on every rank that holds a part."""
    part = local_part(weight).to(device, copy=True)
    for cut in reversed(list(_cuts(weight))):
        rows = part.movedim(cut.dim, 0)
        own = rows.new_empty((cut.piece, *rows.shape[1:]))
        own[: cut.length] = rows
        every = own.new_empty((cut.piece * cut.group.size(), *rows.shape[1:]))
        dist.all_gather_single(every, own, group=cut.group)
        part = every[: cut.before].movedim(0, cut.dim)
    return part.contiguous()


def _cuts(weight: Tensor) -> Iterator[_Cut]:
    if not isinstance(weight, DTensor):
        return
    mesh, shape = weight.device_mesh, list(weight.shape)
    for axis in reversed(range(mesh.ndim)):
        group, dim = mesh.get_group(axis), weight.placements[axis].dim  # type: ignore[attr-defined]
        piece = -(-shape[dim] // group.size())
        start = min(piece * group.rank(), shape[dim])
        cut = _Cut(group, dim, shape[dim], piece, start, min(piece, shape[dim] - start))
        shape[dim] = cut.length
        yield cut

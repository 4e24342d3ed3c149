"""The process groups of the parallel dimensions."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import init_device_mesh

from preftune.parallel.dims import ParallelDims


class Mesh:
    """The process groups of each kind of parallelism.

    Ranks are ordered by (pipeline, replicate, shard, context, tensor), so the busiest groups are adjacent.
    """

    def __init__(self, dims: ParallelDims, device_type: str) -> None:
        self.dims = dims
        # Context ranks hold different tokens, as data ranks do, so the weights are sharded over both.
        sizes = dims.pipeline, dims.replicate, dims.shard * dims.context, dims.tensor
        mesh = init_device_mesh(device_type, sizes, mesh_dim_names=("pipeline", "replicate", "shard", "tensor"))
        self.shard, self.tensor = mesh["shard"], mesh["tensor"]
        self.replicas, self.pipeline = mesh.get_group("replicate"), mesh.get_group("pipeline")
        # The same processes again: some hold different experts, and those with the same ones shard them.
        self.expert = self.expert_shard = None
        if dims.expert > 1:
            apart = dims.replicate, dims.shard // dims.expert, dims.expert
            mesh = init_device_mesh(device_type, apart, mesh_dim_names=("replicate", "shard", "expert"))
            self.expert_shard, self.expert = mesh["shard"], mesh["expert"]

        ranks = torch.arange(dims.processes).view(dims.pipeline, dims.data, dims.context, dims.tensor)
        _, self.data_rank, context_rank, tensor_rank = (ranks == dist.get_rank()).nonzero()[0].tolist()
        # Context and tensor ranks all get a pack's whole result. One of them reports it.
        self.reports = context_rank == tensor_rank == 0
        self.context = _own_group(ranks.movedim(2, -1)) if dims.context > 1 else None
        self.pipeline_ends: ProcessGroup | None = self.pipeline
        if dims.pipeline > 2:
            self.pipeline_ends = _own_group(ranks[[0, -1]].movedim(0, -1))
        if dims.pipeline > 1:
            # NCCL wants every member in a group's first call, which a schedule's sends would not give.
            dist.all_reduce(torch.zeros(1, device=device_type), group=self.pipeline)


@cache
def make_mesh(dims: ParallelDims, device_type: str, world_group: Any) -> Mesh:
    """Return the mesh for these sizes. It is cached for each `world_group`, since its groups cost GPU memory."""
    return Mesh(dims, device_type)


def _own_group(ranks: torch.Tensor) -> ProcessGroup | None:
    """Make a group of each row along the last dimension, and return this process's."""
    return dist.new_subgroups_by_enumeration(ranks.flatten(0, -2).tolist())[0]

"""Fully sharded data parallelism, through FSDP2."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor

from preftune.core.tensors import ensure_grad
from preftune.models.architecture import stacked_experts, towers
from preftune.parallel.mesh import Mesh
from preftune.scoring.scorer import Scorer


def shard(
    scorer: Scorer,
    blocks: list[nn.Module],
    meshes: Mesh,
    gather_as: torch.dtype | None,
    reduce_as: torch.dtype,
    *,
    offload: bool,
) -> None:
    """Shard the model with FSDP2, block by block. The embedding and the head are sharded together, so may be tied."""
    mesh = meshes.shard
    # Norms and biases are too small to gain from it. Left whole they stay fp32, as on one process.
    small = {weight for weight in scorer.parameters() if weight.ndim < 2}
    policy = CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda") if offload else OffloadPolicy()
    # Under autocast alone, each block's cast weights would be kept whole for backward.
    cast = MixedPrecisionPolicy(gather_as, reduce_dtype=reduce_as, cast_forward_inputs=False)
    if meshes.expert_shard is not None:
        for experts in stacked_experts(scorer.model).values():
            fully_shard(experts, mesh=meshes.expert_shard, mp_policy=cast, offload_policy=policy, ignored_params=small)
    for tower in towers(scorer.model):  # or the root would gather them for every pack of text
        if scorer.images:  # a rank may have no image, or have encoded it before, so the tower must need no other
            small.update(tower.parameters())
        elif not isinstance(tower, nn.ModuleList | nn.ModuleDict):
            fully_shard(tower, mesh=mesh, offload_policy=policy, ignored_params=small)
    for block in blocks:
        if any(isinstance(module, nn.ModuleList) for module in block.modules()):
            block.register_forward_hook(_expect_all_gradients)
        fully_shard(block, mesh=mesh, mp_policy=cast, offload_policy=policy, ignored_params=small)
    fully_shard(scorer, mesh=mesh, offload_policy=policy, ignored_params=small)
    for module in _sharded_modules(scorer):
        # The loss is already divided by global counts, so gradients are summed. gloo needs both calls.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)


def _expect_all_gradients(block: nn.Module, inputs: object, output: Any) -> None:
    """Give every weight of a block a gradient, even an unused expert, so that all ranks reduce the same ones."""
    weights = [weight for weight in block.parameters() if weight.requires_grad]  # still gathered here

    def give_zeros(_: torch.Tensor) -> None:
        for weight in weights:
            ensure_grad(weight)

    states = output[0] if isinstance(output, tuple) else output
    if states.requires_grad:
        states.register_hook(give_zeros)


def is_sharded(weight: nn.Parameter) -> bool:
    """Return whether FSDP2 has sharded this weight."""
    return isinstance(weight, DTensor) and "shard" in (weight.device_mesh.mesh_dim_names or ())


def reshard(scorer: Scorer) -> None:
    """Free all gathered weights. A pass without backward leaves some gathered, and they would miss the next update."""
    for module in _sharded_modules(scorer):
        module.reshard()


@contextmanager
def gathered(scorer: Scorer) -> Iterator[None]:
    """Keep every weight whole within this context, so that each process can run any number of forward passes."""
    modules = _sharded_modules(scorer)
    try:
        for module in modules:
            module.set_reshard_after_forward(False, recurse=False)
            module.unshard()
        yield
    finally:
        reshard(scorer)
        for module in modules:
            module.set_reshard_after_forward(module is not scorer, recurse=False)


def _sharded_modules(root: nn.Module) -> list[FSDPModule]:
    return [module for module in root.modules() if isinstance(module, FSDPModule)]

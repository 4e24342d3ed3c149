"""Expert parallelism: a rank holds some of each layer's experts, and tokens travel to them and back."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from preftune.core.errors import InputError
from preftune.parallel import collectives
from preftune.parallel.tensor import split_weight
from preftune.scoring.kernels.experts import Compute


def split_experts(experts: nn.Module, mesh: DeviceMesh) -> None:
    """Split each weight of a module of stacked experts over the ranks, by expert."""
    if any(len(weight) != experts.num_experts for weight in experts.parameters()) or any(
        list(child.parameters()) for child in experts.children()
    ):
        raise InputError(
            f"parallel.expert: {type(experts).__name__} has weights that belong to no one expert. "
            "Set parallel.expert=1, which leaves its processes to parallel.shard."
        )
    for name, weight in list(experts.named_parameters()):
        setattr(experts, name, split_weight(weight, mesh, 0))


@torch.compiler.disable
def dispatch(
    group: ProcessGroup, compute: Compute, held: int, states: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    """Send each token to the ranks that hold its experts, run `compute` there, and return the weighted outputs.

    This is a collective: every rank must call it, whatever its pack. Each rank holds `held` experts.
    """
    experts, order = chosen.flatten().sort(stable=True)
    sending = torch.bincount(experts, minlength=held * group.size())
    arriving = torch.empty_like(sending)
    dist.all_to_all_single(arriving, sending, group=group)
    sent, received = torch.stack([sending, arriving]).view(2, group.size(), held).sum(2).tolist()

    rows = collectives.all_to_all_rows(states[order // chosen.shape[1]], sent, received, group)
    own = torch.arange(held, device=rows.device).repeat(group.size())
    own = own.repeat_interleave(arriving, output_size=len(rows))
    # One row more, so that a rank whose experts nobody chose still has a backward pass to join the others with.
    rows, own = torch.cat([rows, rows.new_zeros(1, rows.shape[1])]), torch.cat([own, own.new_zeros(1)])
    outputs = compute(rows, own[:, None], weights.new_ones(len(own), 1))[:-1]

    back = collectives.all_to_all_rows(outputs, received, sent, group)[order.argsort()]
    return (back.unflatten(0, chosen.shape) * weights[..., None]).sum(1)

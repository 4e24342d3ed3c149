"""Tensor and sequence parallelism within the blocks, by transformers' plan for the model.

Weights are DTensors, which FSDP2 and checkpoints understand. Activations are plain tensors, because every
pack has a new length and DTensor plans each operation anew for each shape.

A region, such as attention or an MLP, computes a different part of its output on each rank, and the parts are
summed as they leave it. So any weight in a region that is not split gets only a part of its gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from preftune.core.errors import InputError
from preftune.parallel import collectives

_Exchange = Callable[[Tensor, ProcessGroup], Tensor]


def split_block(block: nn.Module, plan: Mapping[str, str], mesh: DeviceMesh, *, sequence: bool) -> list[nn.Module]:
    """Split a block's linear layers by the plan, and return the modules whose unsplit gradients must be summed."""
    modules = dict(block.named_modules())
    regions: dict[str, nn.Module] = {}
    for name, style in plan.items():
        if name in modules and style in ("colwise", "rowwise"):
            split_linear(modules[name], mesh, by_output=style == "colwise")
            parent = name.rpartition(".")[0]
            regions[parent] = modules[parent]
    enter = collectives.all_gather_for_shards if sequence else collectives.replicate
    leave = collectives.reduce_scatter if sequence else collectives.all_reduce
    for region in regions.values():
        _on_input(region, enter, mesh.get_group())
        _on_output(region, leave, mesh.get_group())
    return [block] if sequence else list(regions.values())


def split_sequence(blocks: Sequence[nn.Module], mesh: DeviceMesh) -> None:
    """Shard the row over the tensor ranks before the first block, and gather it again after the last."""
    _on_input(blocks[0], collectives.scatter, mesh.get_group())
    _on_output(blocks[-1], collectives.all_gather, mesh.get_group())


def split_linear(layer: nn.Module, mesh: DeviceMesh, *, by_output: bool) -> None:
    """Split a linear layer by its outputs or its inputs. Of a LoRA's two matrices, split the one on that side."""
    kept_whole = "lora_A" if by_output else "lora_B"
    for name, module in layer.named_modules():
        if not list(module.parameters(recurse=False)) or name.startswith(kept_whole):
            continue
        if type(module) is not nn.Linear:
            raise InputError(
                f"parallel.tensor splits linear layers and plain LoRA, but not {type(module).__name__}. "
                "Set parallel.tensor=1, which leaves its processes to parallel.shard."
            )
        module.weight = split_weight(module.weight, mesh, 0 if by_output else 1)
        if by_output and module.bias is not None:
            module.bias = split_weight(module.bias, mesh, 0)
        module.forward = partial(_local_linear, module, 1 if by_output else mesh.size())  # type: ignore[method-assign]


def split_weight(weight: Tensor, mesh: DeviceMesh, dim: int) -> nn.Parameter:
    """Return a parameter of which each rank holds a shard along `dim`."""
    return nn.Parameter(distribute_tensor(weight.data, mesh, [Shard(dim)], src_data_rank=None), weight.requires_grad)


def is_split(weight: nn.Parameter) -> bool:
    """Return whether tensor parallelism has split this weight."""
    return isinstance(weight, DTensor) and "tensor" in (weight.device_mesh.mesh_dim_names or ())


def _local_linear(module: nn.Linear, summands: int, inputs: Tensor) -> Tensor:
    """Apply this rank's shard of a linear layer. If the ranks' outputs are summed, each adds a share of the bias."""
    # Not `to_local`: under torch.compile, hasattr does not see a DTensor's methods.
    weight, bias = (x.to_local() if isinstance(x, DTensor) else x for x in (module.weight, module.bias))
    return F.linear(inputs, weight, None if bias is None else bias / summands)


def _on_input(module: nn.Module, exchange: _Exchange, group: ProcessGroup) -> None:
    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            return (exchange(args[0], group), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": exchange(kwargs["hidden_states"], group)}

    module.register_forward_pre_hook(hook, with_kwargs=True)


def _on_output(module: nn.Module, exchange: _Exchange, group: ProcessGroup) -> None:
    def hook(_: nn.Module, args: Any, output: Any) -> Any:
        if isinstance(output, tuple):
            return (exchange(output[0], group), *output[1:])
        return exchange(output, group)

    module.register_forward_hook(hook)

"""Stacked experts through transformers' grouped products, in the precision that the rest of the model computes in."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.integrations.moe import grouped_mm_experts_forward

from preftune.models.architecture import stacked_experts
from preftune.models.precision import compute_dtype
from preftune.scoring.blocks import replace_inner_forwards

# States [tokens, width], each token's experts [tokens, k] and their weights, to the weighted sum of their outputs.
Compute = Callable[[Tensor, Tensor, Tensor], Tensor]
# Takes tokens to the processes that hold their experts: a `Compute`, given the one for this process's experts.
Dispatch = Callable[[Compute, int, Tensor, Tensor, Tensor], Tensor]
_ALIGNMENT = 8  # of the widths that grouped products take, in 16-bit numbers


def is_grouped(experts: nn.Module) -> bool:
    """Whether it is behind transformers' interface for experts, at widths that grouped products take."""
    stacks = (weight for weight in experts.parameters(recurse=False) if weight.ndim == 3)
    return hasattr(experts, "has_gate") and all(
        weight.is_floating_point() and weight.element_size() > 1 and size % _ALIGNMENT == 0
        for weight in stacks
        for size in weight.shape[1:]
    )


def group_experts(model: nn.Module, dispatch: Dispatch | None = None) -> Callable[[], None]:
    """Return the function that undoes it.

    transformers picks a kernel by the number of tokens, so packing would change it, and its grouped one ignores
    autocast. peft's wrappers change a module's class at each call, which no compiler follows.
    """
    forwards: dict[nn.Module, Callable[..., Any]] = {}
    wrappers: list[Any] = [module for module in model.modules() if hasattr(module, "get_delta_factors")]
    for experts in filter(is_grouped, stacked_experts(model).values()):
        adapters = [wrapper for wrapper in wrappers if wrapper.get_base_layer() is experts]
        forwards[experts] = partial(_forward, experts, adapters, dispatch)
        forwards |= {wrapper: partial(_pass_on, wrapper) for wrapper in adapters}
    return replace_inner_forwards(forwards)


def _pass_on(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    return wrapper.base_layer(*args, **kwargs)


def _forward(
    experts: Any,
    adapters: list[Any],
    dispatch: Dispatch | None,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    dtype, own = compute_dtype(hidden_states), slice(None)
    weights: dict[str, Any] = {}
    for name in experts._parameters:
        weight = getattr(experts, name)
        if isinstance(weight, DTensor):
            rank, weight = weight.device_mesh.get_local_rank(), weight.to_local()
            own = slice(rank * len(weight), (rank + 1) * len(weight))
        weights[name] = None if weight is None else weight.to(dtype)
    for wrapper in adapters:
        for name in () if wrapper.disable_adapters or wrapper.merged else wrapper.active_adapters:
            left, right, scale = wrapper.get_delta_factors(name)
            stack = weights[wrapper.parameter_name]
            weights[wrapper.parameter_name] = torch.baddbmm(stack, left[own], right[own], alpha=scale)
    held = _WithWeights(experts, weights)
    compute = partial(grouped_mm_experts_forward, held)
    routed = hidden_states.to(dtype), top_k_index, top_k_weights
    output = compute(*routed) if dispatch is None else dispatch(compute, held.num_experts, *routed)
    return output.to(hidden_states.dtype)


class _WithWeights:
    """The module as transformers' function sees it, with other weights."""

    def __init__(self, experts: nn.Module, weights: dict[str, Any]) -> None:
        self._experts, self._weights = experts, weights
        self.num_experts = len(weights["down_proj"])

    def __getattr__(self, name: str) -> Any:
        return self._weights[name] if name in self._weights else getattr(self._experts, name)

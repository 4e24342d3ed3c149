"""Stacked experts through transformers' grouped products, in the precision that the rest of the model computes in."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.integrations.moe import grouped_mm_experts_forward

from preftune.models.architecture import GROUPED_WIDTH, is_grouped, stacked_experts
from preftune.models.precision import compute_dtype
from preftune.models.private.torch import own_parameters
from preftune.models.private.transformers import expert_activation, expert_output, grouped_linear
from preftune.scoring.blocks import replace_inner_forwards

# States [tokens, width], each token's experts [tokens, k] and their weights, to the weighted sum of their outputs.
Compute = Callable[[Tensor, Tensor, Tensor], Tensor]
# Takes tokens to the processes that hold their experts: a `Compute`, given the one for this process's experts.
Dispatch = Callable[[Compute, int, Tensor, Tensor, Tensor], Tensor]
Factors = tuple[Tensor, Tensor, float]  # an adapter's two stacks in the order of their products, and its scale


def group_experts(model: nn.Module, dispatch: Dispatch | None = None) -> Callable[[], None]:
    """Make stacked experts always use the grouped product, and return a function that undoes it.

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


@contextmanager
def experts_cast_once(model: nn.Module) -> Iterator[None]:
    """Keep each stack's cast to the compute dtype, for passes without gradient between which no weight changes."""
    stacks = [module for module in model.modules() if hasattr(module, "num_experts")]
    for experts in stacks:
        vars(experts)["preftune_casts"] = {}
    try:
        yield
    finally:
        for experts in stacks:
            del vars(experts)["preftune_casts"]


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
    casts: dict[str, Tensor] = getattr(experts, "preftune_casts", {})
    for name in own_parameters(experts):
        weight = getattr(experts, name)
        if isinstance(weight, DTensor):
            rank, weight = weight.device_mesh.get_local_rank(), weight.to_local()
            own = slice(rank * len(weight), (rank + 1) * len(weight))
        if weight is not None and name not in casts:
            casts[name] = weight.to(dtype)
        weights[name] = casts.get(name)
    factors: dict[str, list[Factors]] = {}
    for wrapper in adapters:
        for name in () if wrapper.disable_adapters or wrapper.merged else wrapper.active_adapters:
            left, right, scale = wrapper.get_delta_factors(name)
            padding = -left.shape[2] % GROUPED_WIDTH
            left, right = F.pad(left[own], (0, padding)), F.pad(right[own], (0, 0, 0, padding))
            first, second = (
                x.to(dtype).contiguous() for x in ((left, right) if experts.is_transposed else (right, left))
            )
            factors.setdefault(wrapper.parameter_name, []).append((first, second, scale))
    held = _WithWeights(experts, weights)
    compute = partial(_adapted_forward, held, factors) if factors else partial(grouped_mm_experts_forward, held)
    routed = hidden_states.to(dtype), top_k_index, top_k_weights
    output = compute(*routed) if dispatch is None else dispatch(compute, held.num_experts, *routed)
    return output.to(hidden_states.dtype)


def _adapted_forward(
    experts: Any, factors: dict[str, list[Factors]], states: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    """Run the experts with their adapter as separate products. Merged into 16-bit weights, it would round away."""
    owners, order = chosen.flatten().sort(stable=True)
    ends = torch.searchsorted(owners, torch.arange(experts.num_experts, device=owners.device), right=True)
    product = partial(grouped_linear, ends=ends.int(), is_transposed=experts.is_transposed)

    def project(name: str, rows: Tensor) -> Tensor:
        bias = getattr(experts, f"{name}_bias")[owners] if experts.has_bias else None
        output = product(rows, getattr(experts, name), bias=bias)
        for first, second, scale in factors.get(name, ()):
            output = output.float() + scale * product(product(rows, first), second)
        return output

    rows = project("gate_up_proj" if experts.has_gate else "up_proj", states[order // chosen.shape[1]])
    rows = expert_output(experts, project("down_proj", expert_activation(experts, rows)), owners)
    rows = torch.empty_like(rows).index_copy(0, order, rows)
    return (rows.unflatten(0, chosen.shape) * weights[..., None]).sum(1)


class _WithWeights:
    """A view of an experts module in which some weights are replaced, to pass to transformers' function."""

    def __init__(self, experts: nn.Module, weights: dict[str, Any]) -> None:
        self._experts, self._weights = experts, weights
        self.num_experts = len(weights["down_proj"])

    def __getattr__(self, name: str) -> Any:
        return self._weights[name] if name in self._weights else getattr(self._experts, name)

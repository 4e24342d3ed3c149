"""A faster forward for linear layers on AMD CPUs, where oneDNN's fp32 product beats MKL's, torch's default."""

from __future__ import annotations

import platform
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# In multiplications. Below it, oneDNN's set-up costs more than it saves.
SMALLEST_PRODUCT = 2**23


@cache
def onednn_is_faster() -> bool:
    """By the CPU's maker and not by a timing, so that a resumed run rounds as the first one did."""
    described = Path("/proc/cpuinfo")
    maker = described.read_text() if described.exists() else platform.processor()
    return "AuthenticAMD" in maker and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    plain = all(type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.dtype == torch.float32 for x in (inputs, weight))
    large = inputs.numel() * len(weight) >= SMALLEST_PRODUCT
    if plain and large and onednn_is_faster() and not torch.is_autocast_enabled("cpu"):
        # Reshaped out here: a view made inside the function could not be changed in place by the model.
        rows = _Linear.apply(inputs.reshape(-1, inputs.shape[-1]), weight, bias)
        return rows if inputs.ndim == 2 else rows.view(*inputs.shape[:-1], -1)
    return F.linear(inputs, weight, bias)


def speed_up_linears(model: nn.Module) -> Callable[[], None]:
    """Return the function that undoes it."""
    layers = [module for module in model.modules() if type(module) is nn.Linear and "forward" not in vars(module)]
    for layer in layers:
        layer.forward = partial(_forward, layer)  # type: ignore[method-assign]

    def undo() -> None:
        while layers:
            del layers.pop().forward

    return undo


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    return linear(inputs, layer.weight, layer.bias)


class _Linear(torch.autograd.Function):
    """Backward stays with MKL: oneDNN would need transposed copies, which cost what it gains."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        of_inputs, of_weight, of_bias = ctx.needs_input_grad
        return (
            grad @ weight if of_inputs else None,
            grad.T @ inputs if of_weight else None,
            grad.sum(0) if of_bias else None,
        )

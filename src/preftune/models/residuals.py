"""Weights in bf16 that lose no update.

At a usual learning rate, an update is a hundredth of the gap between two bf16 numbers, and rounding would drop it.
So each weight keeps a residual: the 16 bits by which its fp32 value differs from its bf16 one. The model computes
with the bf16 value, and the optimiser updates the fp32 one. It takes the same 2 bytes as Kahan summation in bf16,
and is exact.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from preftune.core.tensors import to_local

_ATTRIBUTE = "preftune_residual"  # on the parameter, so that it follows the weight through ties and sharding


def residual_of(weight: Tensor) -> Tensor | None:
    return getattr(weight, _ATTRIBUTE, None)


def add_residual(weight: Tensor) -> Tensor:
    """Give a bf16 parameter a residual of zero."""
    setattr(weight, _ATTRIBUTE, residual := torch.zeros_like(weight, dtype=torch.int16, requires_grad=False))
    return residual


def join(rounded: Tensor, residual: Tensor) -> Tensor:
    return rounded.float().view(torch.int32).add_(residual).view(torch.float32)


def split(exact: Tensor, rounded: Tensor, residual: Tensor) -> None:
    """Write `exact` into the other two."""
    rounded.copy_(exact)
    difference = exact.float().view(torch.int32) - rounded.float().view(torch.int32)
    residual.copy_(difference.clamp_(max=2**15 - 1))  # a tie can be 2**15, which is off by fp32's last bit


@torch.no_grad()
def in_fp32(weight: Tensor) -> Tensor:
    """A weight with its residual, or any other tensor as it is."""
    if (residual := residual_of(weight)) is None:
        return weight.detach()
    exact = weight.detach().float()
    to_local(exact).view(torch.int32).add_(to_local(residual))
    return exact


def restore_fp32(model: nn.Module) -> None:
    for weight in model.parameters():
        if residual_of(weight) is not None:
            weight.data = in_fp32(weight)
            delattr(weight, _ATTRIBUTE)

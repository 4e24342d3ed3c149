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
    """Return the weight's residual, or None if it has none."""
    return getattr(weight, _ATTRIBUTE, None)


def add_residual(weight: Tensor) -> Tensor:
    """Give a bf16 parameter a residual of zero."""
    setattr(weight, _ATTRIBUTE, residual := torch.zeros_like(weight, dtype=torch.int16, requires_grad=False))
    return residual


def join(rounded: Tensor, residual: Tensor) -> Tensor:
    """Return the fp32 value of a bf16 tensor and its residual."""
    return rounded.float().view(torch.int32).add_(residual).view(torch.float32)


def split(exact: Tensor, rounded: Tensor, residual: Tensor) -> None:
    """Split `exact` in place into its bf16 value, `rounded`, and its `residual`."""
    rounded.copy_(exact)
    difference = exact.float().view(torch.int32) - rounded.float().view(torch.int32)
    residual.copy_(difference.clamp_(max=2**15 - 1))  # a tie can be 2**15, which is off by fp32's last bit


@torch.no_grad()
def in_fp32(weight: Tensor) -> Tensor:
    """Return a weight's exact fp32 value if it has a residual, or else the tensor itself, detached."""
    if (residual := residual_of(weight)) is None:
        return weight.detach()
    exact = weight.detach().float()
    to_local(exact).view(torch.int32).add_(to_local(residual))
    return exact


def restore_fp32(model: nn.Module) -> None:
    """Convert every weight that has a residual back to fp32, in place."""
    for weight in model.parameters():
        if residual_of(weight) is not None:
            weight.data = in_fp32(weight)
            delattr(weight, _ATTRIBUTE)

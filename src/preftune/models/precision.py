"""The dtypes of weights, activations, gradients and optimiser state."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from preftune.models.config import ModelConfig

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_HALVES = torch.bfloat16, torch.float16


@dataclass(frozen=True)
class Precision:
    """The dtypes in which a run computes, holds its trained weights, and reduces gradients."""

    compute: torch.dtype = torch.float32  # matrix products, and a frozen base under an adapter
    trained: torch.dtype = torch.float32  # trained weights and their gradients; in bf16, with residuals
    gradients: torch.dtype = torch.float32  # as they are summed over processes

    @classmethod
    def of(cls, settings: ModelConfig, *, has_bf16: bool) -> Precision:
        """Choose the dtypes from the config.

        `auto` uses bf16 only where it is native, since emulation is slower than fp32.
        """
        if settings.weights == "bf16":
            return cls(torch.bfloat16, torch.bfloat16)
        if settings.precision != "auto":
            return cls(DTYPES[settings.precision])
        return cls(torch.bfloat16 if has_bf16 else torch.float32)

    @property
    def lean(self) -> bool:
        """Return whether trained weights are held in bf16, with residuals."""
        return self.trained == torch.bfloat16

    @property
    def compiled_activations(self) -> torch.dtype | None:
        """Return the dtype that compiled blocks pass to each other, or None for the model's own. fp16 could overflow
        there.
        """
        return torch.bfloat16 if self.compute == torch.bfloat16 else None

    def of_base(self, adapted: bool) -> torch.dtype:
        """Return the dtype to load a checkpoint in, with or without an adapter."""
        return self.compute if adapted else self.trained

    def of_loaded(self, weight: Tensor, adapted: bool) -> torch.dtype:
        """Return the dtype for a weight of a model that the caller loaded.

        It is upcast if needed, and never downcast.
        """
        return torch.float32 if weight.dtype in _HALVES and self.of_base(adapted) == torch.float32 else weight.dtype

    def of_weight(self, weight: Tensor) -> torch.dtype:
        """Return the dtype to hold a weight in, once any adapter is attached."""
        return self.trained if weight.requires_grad and weight.dtype in DTYPES.values() else weight.dtype


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """Return an autocast context for `dtype`, which is disabled unless that is bf16 or fp16."""
    mixed = dtype in _HALVES
    return torch.autocast(device.type, dtype if mixed else None, enabled=mixed)


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype that the tensor would have in a matmul, under the current autocast state."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


def dtype_name(dtype: torch.dtype) -> str:
    """Return a dtype's name without the `torch.` prefix."""
    return str(dtype).removeprefix("torch.")

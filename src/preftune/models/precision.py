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
    compute: torch.dtype = torch.float32  # matrix products, and a frozen base under an adapter
    trained: torch.dtype = torch.float32  # trained weights and their gradients; in bf16, with residuals
    gradients: torch.dtype = torch.float32  # as they are summed over processes

    @classmethod
    def of(cls, settings: ModelConfig, *, has_bf16: bool) -> Precision:
        """Emulated bf16 is slower than fp32, so `auto` takes it only where the GPU has it."""
        if settings.weights == "bf16":
            return cls(torch.bfloat16, torch.bfloat16)
        if settings.precision != "auto":
            return cls(DTYPES[settings.precision])
        return cls(torch.bfloat16 if has_bf16 else torch.float32)

    @property
    def lean(self) -> bool:
        return self.trained == torch.bfloat16

    @property
    def compiled_activations(self) -> torch.dtype | None:
        """What compiled blocks pass to each other. fp16 could overflow there, so it keeps the model's own."""
        return torch.bfloat16 if self.compute == torch.bfloat16 else None

    def of_base(self, adapted: bool) -> torch.dtype:
        """The dtype in which a checkpoint loads."""
        return self.compute if adapted else self.trained

    def of_loaded(self, weight: Tensor, adapted: bool) -> torch.dtype:
        """For a weight of a model that the caller loaded. It is widened where need be, and never narrowed."""
        return torch.float32 if weight.dtype in _HALVES and self.of_base(adapted) == torch.float32 else weight.dtype

    def of_weight(self, weight: Tensor) -> torch.dtype:
        """For any weight, once the adapter is in place."""
        return self.trained if weight.requires_grad and weight.dtype in DTYPES.values() else weight.dtype


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    mixed = dtype in _HALVES
    return torch.autocast(device.type, dtype if mixed else None, enabled=mixed)


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """What autocast would make of the tensor in a product."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")

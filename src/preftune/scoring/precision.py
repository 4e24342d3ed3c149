"""The type in which matrix products run."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    mixed = dtype in (torch.bfloat16, torch.float16)
    return torch.autocast(device.type, dtype if mixed else None, enabled=mixed)


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """What autocast would make of the tensor in a product."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")

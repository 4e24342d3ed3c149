"""Small tensor helpers, and a `torch` that is imported at its first use.

Objectives take `torch` from here, so that a wrong setting is reported without waiting for that import.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import torch
    from torch import Tensor
else:

    class _LazyTorch:
        def __getattr__(self, name: str) -> Any:
            return getattr(import_module("torch"), name)

    torch, Tensor = _LazyTorch(), Any


def on_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Through pinned memory, a copy to a GPU does not wait for the work queued on it."""
    tensor = torch.from_numpy(np.ascontiguousarray(values)) if isinstance(values, np.ndarray) else values
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def to_local(tensor: Tensor) -> Tensor:
    """This process's shard of a DTensor, or an ordinary tensor as it is."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def total_norm(tensors: list[Tensor]) -> Tensor:
    """In fp32 at least, also for tensors in bf16."""
    norms = [torch.linalg.vector_norm(x, dtype=torch.promote_types(x.dtype, torch.float32)) for x in tensors]
    return torch.linalg.vector_norm(torch.stack(norms)) if norms else torch.zeros(())


def ensure_grad(weight: Tensor) -> Tensor:
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad

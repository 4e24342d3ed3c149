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
    """Return `values` as a tensor on `device`.

    A copy to a GPU uses pinned memory, so it does not wait for queued work.
    """
    tensor = torch.from_numpy(np.ascontiguousarray(values)) if isinstance(values, np.ndarray) else values
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def to_local(tensor: Tensor) -> Tensor:
    """Return this process's shard of a DTensor, or an ordinary tensor unchanged."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def total_norm(tensors: list[Tensor]) -> Tensor:
    """Return the L2 norm of all the tensors together, computed in fp32 or wider even for bf16."""
    norms = [torch.linalg.vector_norm(x, dtype=torch.promote_types(x.dtype, torch.float32)) for x in tensors]
    return torch.linalg.vector_norm(torch.stack(norms)) if norms else torch.zeros(())


def ensure_grad(weight: Tensor) -> Tensor:
    """Return the weight's gradient, first setting it to zeros if it has none."""
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad

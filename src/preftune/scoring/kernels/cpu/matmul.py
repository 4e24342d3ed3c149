"""Large fp32 matrix products on a CPU, by torch's default library or by oneDNN, whichever is faster on this one."""

from __future__ import annotations

import platform
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from preftune.core.paths import cache_root, write_atomically
from preftune.models.private.torch import onednn_linear, onednn_reordered

# In multiplications. Below it, oneDNN's set-up costs more than it saves.
_SMALLEST_PRODUCT = 2**21
_SMALLEST_WEIGHT = 2**16
_LARGEST_SUM = 2**21  # values of a product that are added at a time
_FEW_ROWS, _USES_BEFORE_REORDERING = 64, 8  # a copy costs about as much as that many thin products
REORDERED_BYTES = 2**30
_LEAST_GAIN = 1.15
_FORMAT_VERSION = 1


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right`, computed by the faster library."""
    return _by_onednn(left, right) if _suits_onednn(left, right) else left @ right


def addmm_(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Add `left @ right` to `total` in place, and return it."""
    if left.dtype != total.dtype:
        return total.add_(matmul(left, right))
    if not _suits_onednn(left, right):
        return total.addmm_(left, right)
    rows = max(_LARGEST_SUM // total.shape[1], 512)  # or a head's gradient would be held three times
    for part, factor in zip(total.split(rows), left.split(rows), strict=True):
        part.add_(_by_onednn(factor, right))
    return total


class _Reordered:
    def __init__(self) -> None:
        self._copies: dict[Tensor, Tensor] = {}
        self._uses: Counter[Tensor] = Counter()
        self._room = REORDERED_BYTES

    def of(self, weight: Tensor, rows: int) -> Tensor:
        self._uses[weight] += 1
        if self._uses[weight] == _USES_BEFORE_REORDERING and weight.nbytes <= self._room:
            self._copies[weight] = onednn_reordered(weight.detach(), rows)
            self._room -= weight.nbytes
        return self._copies.get(weight, weight)


_reordered: ContextVar[_Reordered | None] = ContextVar("reordered", default=None)


@contextmanager
def reordered_weights() -> Iterator[None]:
    """Let `linear` keep copies of weights in oneDNN's own layout, which is faster for few rows.

    No weight may change within this context.
    """
    token = _reordered.set(_Reordered())
    try:
        yield
    finally:
        _reordered.reset(token)


def linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """Return `inputs @ weight.T`, from a reordered copy of the weight where `reordered_weights` allows one."""
    reordered = _reordered.get()
    if reordered and len(inputs) <= _FEW_ROWS and weight.is_contiguous() and _suits_onednn(inputs, weight.T):
        return onednn_linear(inputs.contiguous(), reordered.of(weight, len(inputs)))
    return matmul(inputs, weight.T)


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    large = left.numel() * right.shape[1] >= _SMALLEST_PRODUCT
    # As in sampling: few rows, and a weight that is read once.
    thin = right.numel() >= _SMALLEST_WEIGHT and right.T.is_contiguous() and min(right.shape) > 64
    return (large or thin) and left.is_cpu and left.dtype == torch.float32 and onednn_is_faster()


def _by_onednn(left: Tensor, right: Tensor) -> Tensor:
    if not left.is_contiguous() and left.numel() > right.numel():  # it copies a transposed left side
        return contiguous(_by_onednn(contiguous(right.T), left.T).T)
    if not (right.is_contiguous() or right.T.is_contiguous()):  # a slice would take a kernel 1,000 times slower
        right = right.contiguous()
    return onednn_linear(contiguous(left), right.T)


def contiguous(matrix: Tensor) -> Tensor:
    """Return a matrix in row-major order, as `Tensor.contiguous` does, but faster for a transposed one."""
    if matrix.is_contiguous() or not matrix.T.is_contiguous():
        return matrix.contiguous()
    # Shuffling the channels of one pixel is a transposition, and unlike a copy it has a vectorised kernel.
    pixel = matrix.T.view(1, 1, 1, -1).permute(0, 3, 1, 2)
    return F.channel_shuffle(pixel, matrix.shape[1]).reshape(matrix.shape)


@cache
def onednn_is_faster() -> bool:
    """Return whether oneDNN's products beat torch's default on this machine.

    The answer is timed once and stored, so that a resumed run rounds as the first one did.
    """
    if not torch.backends.mkldnn.is_available():
        return False
    machine = platform.node(), torch.backends.cpu.get_cpu_capability(), torch.__version__
    path = cache_root() / "products" / f"v{_FORMAT_VERSION}-{'-'.join(machine)}"
    with suppress(OSError):
        return path.read_bytes() == b"onednn"
    faster = _gain_of_onednn() > _LEAST_GAIN
    with suppress(OSError):  # without a cache, each process times it
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, "onednn" if faster else "default")
    return faster


@torch.no_grad()
def _gain_of_onednn() -> float:
    """Return oneDNN's speed-up on a linear layer's three products, from the best of several turns."""
    inputs, weight, grad = torch.ones(512, 512), torch.ones(1024, 512), torch.ones(512, 1024)
    best: dict[Any, float] = {torch.mm: float("inf"), _by_onednn: float("inf")}
    for _ in range(5):
        for multiply in best:
            started = time.perf_counter()
            for left, right in ((inputs, weight.T), (grad, weight), (grad.T, inputs)):
                multiply(left, right)
            best[multiply] = min(best[multiply], time.perf_counter() - started)
    return best[torch.mm] / best[_by_onednn]

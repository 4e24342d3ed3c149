"""Rounds trained weights to 16 bits without losing their update.

An update is often a hundredth of the gap between two bf16 numbers, so rounding to nearest gives back the starting
weights. Stochastic rounding is right on average, and a layer's many errors cancel.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
import xxhash
from torch import Tensor

_SLICE = 2**18  # values at a time, which stay in the processor's cache


@dataclass(frozen=True)
class Rounding:
    """A function that rounds weights to the dtype in which they are saved. The default keeps them exact."""

    dtype: torch.dtype = torch.float32
    # The dtype to which the evaluated model's forward pass rounded them, to nearest.
    forward: torch.dtype = torch.float32
    seed: str = ""

    @classmethod
    def of(cls, dtype: torch.dtype, *, source: torch.dtype, compute: torch.dtype, seed: str) -> Rounding:
        """Build the rounding for saving in `dtype`, which first repeats the forward pass's rounding to `compute`.

        That step is skipped if `compute` is coarser than both `dtype` and `source`, since it then favours no value.
        """
        is_kept = dtype.itemsize == 2 and torch.finfo(compute).eps <= max(torch.finfo(d).eps for d in (dtype, source))
        return cls(dtype, compute if is_kept else torch.float32, seed)

    def __call__(self, name: str, weight: Tensor) -> Tensor:
        """Return the rounded weight, on the CPU. The result depends on the name and values, not on the device or
        sharding.
        """
        if self.dtype.itemsize > 2 or self.dtype in (weight.dtype, self.forward):
            return weight.to("cpu", self.dtype)
        generator = np.random.default_rng(xxhash.xxh32_intdigest(f"{self.seed}/{name}".encode()))
        rounded = torch.empty(weight.shape, dtype=self.dtype)
        for part, values in zip(rounded.view(-1).split(_SLICE), weight.reshape(-1).split(_SLICE), strict=True):
            part.copy_(_stochastic(values.to("cpu", self.forward).float(), self.dtype, generator))
        return rounded


def _stochastic(values: Tensor, dtype: torch.dtype, generator: np.random.Generator) -> Tensor:
    """Round each value to one of its two neighbours in `dtype`, the nearer one more often.

    Exact values are unchanged.
    """
    if dtype == torch.bfloat16 and values.sum().isfinite():  # add random low bits, then truncate to the top 16
        noise = generator.bit_generator.random_raw(-(-len(values) // 4)).view(np.uint16)[: len(values)]
        bits = values.detach().numpy().view(np.uint32) + noise
        return torch.from_numpy((bits >> 16).astype(np.uint16)).view(dtype)
    nearest = values.to(dtype)
    error = values - nearest.float()
    other = nearest.nextafter(torch.where(error > 0, torch.inf, -torch.inf).to(dtype))
    probability = error / (other.float() - nearest.float())
    return torch.where(torch.from_numpy(generator.random(len(values), np.float32)) < probability, other, nearest)

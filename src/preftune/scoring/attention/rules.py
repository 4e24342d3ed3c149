"""How a layer's scores become weights, beside the tree's mask."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor


class Rules(NamedTuple):
    scale: float
    window: int | None = None  # in tokens along the path
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]

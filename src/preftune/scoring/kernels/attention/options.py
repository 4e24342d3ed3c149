"""What an attention layer does, apart from masking by the tree."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor


class AttentionOptions(NamedTuple):
    scale: float
    window: int | None = None  # in tokens along the path
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]

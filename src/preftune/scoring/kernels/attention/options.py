"""What an attention layer does, apart from masking by the tree."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor


class Window(NamedTuple):
    """A limit on how far back a token attends: `size` tokens or, if `chunked`, to the start of its chunk."""

    size: int
    chunked: bool = False

    def first_seen(self, depths: Any) -> Any:
        """Return the depth of the earliest token that a token at each of these depths attends to."""
        return depths - depths % self.size if self.chunked else (depths + 1 - self.size).clip(min=0)


class AttentionOptions(NamedTuple):
    """A layer's scale, window, soft cap and attention sinks."""

    scale: float
    window: Window | None = None
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]

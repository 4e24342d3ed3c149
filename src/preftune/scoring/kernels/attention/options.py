"""What an attention layer does, apart from masking by the tree."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor


class Window(NamedTuple):
    """How far back along its path a token sees: `size` tokens, or to the start of its chunk of that size."""

    size: int
    chunked: bool = False

    def first_seen(self, depths: Any) -> Any:
        """The depth of the first token that each sees, for an array or a tensor of depths."""
        return depths - depths % self.size if self.chunked else (depths + 1 - self.size).clip(min=0)


class AttentionOptions(NamedTuple):
    scale: float
    window: Window | None = None
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]

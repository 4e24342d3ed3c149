"""Position encodings that depend on a sequence's length: LongRoPE, and dynamic NTK scaling.

transformers takes that length from the largest position in a whole forward pass. Here each sequence gets the
encoding that it would have alone, and shares tokens only with sequences that get the same.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from preftune.models.architecture import rope_switches, text_modules, unwrapped
from preftune.scoring.blocks import replace_forwards
from preftune.scoring.pack import Pack


class SwitchingRope:
    """Gives each sequence of a pack the position encoding for its own length. It is false if the model has only one."""

    def __init__(self, model: Any) -> None:
        self._switches = rope_switches(unwrapped(model).config)
        modules = text_modules(model).values() if self._switches else ()
        self._rotaries: list[nn.Module] = [module for module in modules if hasattr(module, "rope_type")]

    def __bool__(self) -> bool:
        return bool(self._rotaries)

    def length_for(self, length: int) -> int:
        """Return the shortest length that is encoded as this one is, or 0 for the model's default encoding."""
        passed = (length if grows else switch + 1 for switch, grows in self._switches if length > switch)
        return max(passed, default=0)

    @contextmanager
    def encoding(self, pack: Pack) -> Iterator[None]:
        """Make the model's rotary embeddings follow the pack's sequence lengths within this context."""
        rotaries = self._rotaries if pack.rope_lengths is not None else ()
        undo = replace_forwards({module: partial(_by_length, module.forward, pack) for module in rotaries})
        try:
            yield
        finally:
            undo()


def _by_length(
    forward: Callable[..., Any], pack: Pack, states: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Run the model's rotary embedding once for each length, and merge the results.

    An extra position at the end of the row is what tells the embedding that length.
    """
    assert pack.rope_lengths is not None
    joined: list[Tensor] = []
    for length in pack.distinct_rope_lengths:
        own = pack.rope_lengths == length
        positions = position_ids * own
        last = torch.full_like(positions[..., :1], max(length - 1, 0))
        found = forward(states, torch.cat([positions, last], -1), *args, **kwargs)
        forward(states, torch.zeros_like(last), *args, **kwargs)  # dynamic scaling would remember the length
        parts = [part[..., :-1, :] for part in (found if isinstance(found, tuple) else [found])]
        joined = [torch.where(own[..., None], new, old) for new, old in zip(parts, joined or parts, strict=True)]
    return tuple(joined) if isinstance(found, tuple) else joined[0]

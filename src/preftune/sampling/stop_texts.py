"""Ends an answer at the token that completes one of `sample.stop`'s texts. No token is split or encoded again."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class StopTexts:
    """The texts that end an answer, with the tokenizer to look for them."""

    texts: Sequence[str] = ()
    tokenizer: Any = None

    def reached(self, tokens: Sequence[int]) -> bool:
        """Return whether one of the texts ends in the last token. Call it after every token."""
        if not self.texts:
            return False
        # A token holds at least a byte. One more is decoded, since the first may lose its leading space.
        return self._holds(tokens[-1 - max(len(text.encode()) for text in self.texts) :])

    def end_of(self, tokens: Sequence[int]) -> int | None:
        """Return how many of `tokens` it takes to complete one of the texts, or None if they hold none."""
        if not self.texts or not self._holds(tokens):
            return None
        return bisect_left(range(len(tokens)), True, key=lambda count: self._holds(tokens[:count]))

    def end_in_text(self, text: str) -> int | None:
        """Return where the first of the texts ends in `text`, or None."""
        return min((text.index(stop) + len(stop) for stop in self.texts if stop in text), default=None)

    def _holds(self, tokens: Sequence[int]) -> bool:
        return self.end_in_text(self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)) is not None

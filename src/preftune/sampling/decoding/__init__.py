"""Ways to get the next token's logits for many answers at once. `generation.py` picks one for a model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from preftune.core.types import Example
from preftune.sampling.decoding.prefixes import Prefixes

MOST_ROWS = {"cuda": 256, "cpu": 128}  # in one step
GPU_CACHE_SHARE = 0.7  # of the memory that is free when sampling begins


@dataclass(eq=False)
class DecoderRow:
    """An answer that is being written. Its last token has not been fed to the model yet."""

    prompt: Example
    tokens: list[int] = field(default_factory=list)
    # For a decoder that `extends`:
    skipped: int = 0  # tokens at the prompt's end that this row does not follow
    fed: int = 0  # its own first tokens, which the cache has. All after them go in at the next step

    @property
    def shared(self) -> int:
        """Return the length of the prefix that this row's prompt shares with others in the cache."""
        return len(self.prompt.prompt) - self.skipped


class Decoder(ABC):
    """Feeds a changing set of answers through the model, a token at a time. `rows` is in the order of the logits."""

    rewinds = True  # whether a row's tokens may be cut back between steps
    extends = False  # whether a row may gain many tokens at once, and keep its cache

    def __init__(self) -> None:
        self.rows: list[DecoderRow] = []
        self.prefixes = Prefixes()

    def expect(self, prompts: Sequence[Example]) -> None:  # noqa: B027
        """Take note of the prompts to come. A decoder that can hold a shared prefix once then sets `prefixes`."""

    def overflow(self) -> list[DecoderRow]:
        """Return rows of one prompt that must leave before the next step. Only a decoder that `extends` has any."""
        return []

    @abstractmethod
    def can_admit(self, groups: Sequence[Sequence[DecoderRow]], most_tokens: int) -> bool:
        """Return whether these groups can all join now. An empty decoder must take one group in any case."""

    @abstractmethod
    def admit(self, groups: Sequence[Sequence[DecoderRow]]) -> Tensor:
        """Add groups of rows that each share a prompt, and return the logits that follow each group's prompt."""

    @abstractmethod
    def step(self) -> Tensor:
        """Feed each row's last token, and return the logits that follow."""

    def clear(self) -> None:
        """Let go of all rows and their cache, also after a pass that failed."""
        self.rows = []

    def drop(self, rows: Sequence[DecoderRow]) -> None:
        """Let go of these rows."""
        gone = set(rows)
        self.rows = [row for row in self.rows if row not in gone]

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
class Row:
    """An answer that is being written. Its last token has not been fed to the model yet."""

    prompt: Example
    tokens: list[int] = field(default_factory=list)
    # For a decoder that `extends`:
    skipped: int = 0  # tokens at the prompt's end that this row does not follow
    fed: int = 0  # its own first tokens, which the cache has. All after them go in at the next step

    @property
    def shared(self) -> int:
        return len(self.prompt.prompt) - self.skipped


class Decoder(ABC):
    """`rows` are in the order of the logits that `step` returns."""

    rewinds = True  # whether a row's tokens may be cut back between steps
    extends = False  # whether a row may gain many tokens at once, and keep its cache

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.prefixes = Prefixes()

    def expect(self, prompts: Sequence[Example]) -> None:  # noqa: B027
        """Take note of the prompts to come. A decoder that can hold a shared prefix once then sets `prefixes`."""

    def overflow(self) -> list[Row]:
        """Return rows of one prompt that must leave before the next step. Only a decoder that `extends` has any."""
        return []

    @abstractmethod
    def has_room(self, groups: Sequence[Sequence[Row]], most_tokens: int) -> bool:
        """Whether these may all join now, for answers of that length. An empty decoder takes one group regardless."""

    @abstractmethod
    def admit(self, groups: Sequence[Sequence[Row]]) -> Tensor:
        """Each group's rows have one prompt. Return the logits after each group's prompt."""

    @abstractmethod
    def step(self) -> Tensor:
        """Feed each row's last token."""

    def clear(self) -> None:
        """Let go of all rows and their cache, also after a pass that failed."""
        self.rows = []

    def drop(self, rows: Sequence[Row]) -> None:
        """Let go of these rows."""
        gone = set(rows)
        self.rows = [row for row in self.rows if row not in gone]

"""How a step's answers are decoded: on how many devices, how many at a time, and with how large a cache."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass

from preftune.planning.sizes import SamplingSize

# Up to about this many rows, a GPU's decoding step mostly waits for the weights, so more rows cost little time.
_NEARLY_FREE_ROWS = 32


@dataclass(frozen=True)
class Decoding:
    """How one copy of the model decodes its share of a step's answers, if every answer reaches its limit."""

    engine: str  # builtin or vllm
    copies: int  # of the model, over all devices
    answers: int  # of the step, over all copies
    rows: int  # that a copy decodes at a time
    most_rows: int  # that its memory could hold
    cache_bytes: int  # on each of its devices
    fits: bool  # whether its memory holds one answer

    @classmethod
    def of(
        cls, size: SamplingSize, engine: str, copies: int, token_bytes: float, budget: float, most_rows: int
    ) -> Decoding:
        """Work out how many answers fit into `budget` bytes of cache at a time. At least one is always decoded."""

        def cache_bytes(rows: int) -> int:
            prompts = -(-rows // size.answers)
            return int(token_bytes * (size.shared + prompts * (size.prompt_tokens - size.shared) + rows * size.tokens))

        answers, fitting = size.prompts * size.answers, bisect_right(range(1, most_rows + 1), budget, key=cache_bytes)
        rows = max(min(fitting, -(-answers // copies)), 1)
        return cls(engine, copies, answers, rows, max(fitting, 1), cache_bytes(rows), fitting > 0)

    @property
    def waves(self) -> int:
        """Return how many times in a row a copy must fill its cache to write its answers."""
        return -(-self.answers // (self.copies * self.rows))

    @property
    def idle_copies(self) -> int:
        """Return the number of copies that get no answer to write."""
        return max(self.copies - self.answers, 0)

    @property
    def answers_to_fill(self) -> int:
        """Return the answers in a step that would give every GPU enough rows to use its speed."""
        return self.copies * min(self.most_rows, _NEARLY_FREE_ROWS)

"""What the loop asks of an objective."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal

from preftune.core.tensors import Tensor
from preftune.core.types import DataProfile, Example, Needs, Scores, Totals

# One pack's share of the batch's loss: the shares of any split add up to the whole. Metrics go to the totals.
PackLoss = Callable[[Scores, Totals], Tensor]


class Objective(ABC):
    """Tensor maths from scores to a loss. It knows nothing of models, packs or processes."""

    needs: Needs = Needs()
    default_shuffle: Literal["prompts", "examples"] = "prompts"
    splits_pairs: bool = False  # whether a pair should arrive as two labelled examples

    @abstractmethod
    def spec(self) -> dict[str, Any] | list[dict[str, Any]]:
        """The `objective` config that builds this objective again, with every default filled in."""

    @abstractmethod
    def check(self, profile: DataProfile, *, batch_size: int, reference_from_data: bool) -> list[str]:
        """Raise `InputError` if the data, as read, or the settings do not suit. Return any warnings."""

    def probes(self, batch: Sequence[Example], max_tokens: int | None) -> list[Example]:
        """Examples to score without gradient before the batch. They depend on the arguments alone."""
        return []

    @abstractmethod
    def begin(self, batch: Sequence[Example], probed: Scores | None) -> PackLoss:
        """Fix the global batch's counts and statistics. `probed` scores all of `probes`, in order."""

    def report(self, totals: Totals) -> dict[str, float]:
        """The metrics, `loss` among them, from the totals of one batch or of several."""
        return totals.means()

    def state_dict(self) -> dict[str, Any]:
        """JSON values that a checkpoint should keep."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027 (most objectives have no state)
        """Take back what `state_dict` gave."""

"""One objective's parameters and maths, and the table of the built-in ones."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import ConfigDict, Field

from preftune.core.section import Section
from preftune.core.tensors import Tensor
from preftune.core.types import DataProfile, Example, Needs, Scores, Totals, Trait

Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Smoothing = Annotated[float, Field(ge=0, lt=0.5)]
# What a verdict rests on: how preferences moved, the held-out loss, or a reward model's scores.
Measure = Literal["preferences", "loss", "scores"]

# One pack's share of the batch's loss: the shares of any split add up to the whole. Metrics go to the totals.
PackLoss = Callable[[Scores, Totals], Tensor]
# Returns the examples to score before a global batch. `data.max_tokens` may shorten them, but not change their number.
Probe = Callable[[Sequence[Example], int | None], list[Example]]

KINDS: dict[Trait, str] = {
    "pair": "pairs",
    "ranked": "ranked lists",
    "labelled": "labelled answers",
    "single": "single answers without a label",
    "final_token": "final-token rows",
}


class Term(Section):
    """One entry of the `objective` config: a loss whose fields are its parameters.

    Messages from `objection`, `settings_objection` and `warnings` are written to follow the entry's name.
    """

    model_config = ConfigDict(defer_build=True, frozen=False)  # a user's own class may keep state

    accepts: ClassVar[tuple[Trait, ...]]
    needs_reference: ClassVar[bool] = True
    needs_rewards: ClassVar[bool] = False
    default_shuffle: ClassVar[Literal["prompts", "examples"]] = "prompts"
    splits_pairs: ClassVar[bool] = False
    # traits.py reads these five.
    judged_by: ClassVar[Measure] = "preferences"
    logs_rewards: ClassVar[bool] = True
    always_averages_length: ClassVar[bool] = False
    beta_restrains: ClassVar[bool] = True  # whether a higher beta keeps the model nearer to its start
    default_lrs: ClassVar[tuple[float, float]] = 5e-7, 5e-6  # AdamW's for a 7B model: all weights, and LoRA

    def needs(self) -> Needs:
        """Return the outputs that this term needs from the scorer."""
        return Needs(reference=self.needs_reference)

    def idle(self) -> dict[str, str]:
        """Return the parameters that have no effect given the other settings, each with the reason."""
        return {}

    def objection(self, profile: DataProfile) -> str | None:
        """Return why the data does not suit this term, or None if it does."""
        for kind, plural in KINDS.items():
            if profile.counts.get(kind) and kind not in self.accepts:
                wanted = " or ".join(KINDS[accepted] for accepted in self.accepts)
                return f"takes {wanted}, but the data has {plural} ({rows_with(profile, kind)})"
        if self.needs_rewards and profile.counts.get("no_reward"):
            return f"needs a reward for every answer, and some lack one ({rows_with(profile, 'no_reward')})"
        return None

    def settings_objection(self, *, batch_size: int, reference_from_data: bool) -> str | None:
        """Return why the run's settings do not suit this term and what to change, or None if they do."""
        return None

    def warnings(self, profile: DataProfile) -> list[str]:
        """Return warnings about data that this term accepts but may not use as the user expects."""
        return []

    def probe(self) -> Probe | None:
        """Return a function that picks examples to score without gradient before each batch, or None.

        Entries with the same probe share its scores.
        """
        return None

    @abstractmethod
    def begin(self, batch: Sequence[Example], probed: Scores | None) -> PackLoss:
        """Return a function that computes one pack's share of this term's loss over `batch`.

        It is like `Objective.begin`, but does not record the metrics `loss` and `tokens`.
        """

    def state_dict(self) -> dict[str, Any]:
        """Return the JSON values that a checkpoint should keep."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the state that `state_dict` returned."""


def rows_with(profile: DataProfile, trait: Trait) -> str:
    """Return text for a message: how many rows have `trait`, and where the first is."""
    first = profile.first.get(trait)
    return f"{profile.counts[trait]:,} of {profile.size:,} rows" + (f"; first: {first}" if first else "")


BUILTINS: dict[str, type[Term]] = {}
PRESETS: dict[str, dict[str, Any]] = {}  # the defaults of names that share a class
T = TypeVar("T", bound=type[Term])


def builtin(*names: str) -> Callable[[T], T]:
    """Return a decorator that registers a class under these values of `objective.name`."""

    def register(term: T) -> T:
        BUILTINS.update(dict.fromkeys(names, term))
        return term

    return register

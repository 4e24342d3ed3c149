"""How an objective takes the attempts in an agent's log."""

from __future__ import annotations

from typing import Any

from preftune.data import DataConfig
from preftune.objectives import build_objective
from preftune.objectives.traits import Traits


def with_attempts_for(objective: Any, settings: DataConfig) -> DataConfig:
    """Return the data settings with `attempts` chosen to suit the objective, if the data is an agent's logs.

    The run stores the choice, so that `eval` reads the data in the same way. `objective` may be its config.
    """
    if settings.format != "attempts" or settings.attempts:
        return settings
    built = build_objective(objective)
    imitates = Traits.of(built.spec()).judged_by == "loss"
    return settings.model_copy(
        update={"attempts": "labelled" if built.splits_pairs else "good" if imitates else "ranked"}
    )

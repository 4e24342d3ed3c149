"""`preftune rounds`. This file checks the settings, `inputs.py` plans the rounds, and `session.py` runs them."""

from __future__ import annotations

from typing import Any

from preftune.commands.arguments import InMemory
from preftune.commands.jobs import check_settings, with_defaults
from preftune.config import Config
from preftune.core.errors import InputError
from preftune.core.types import DataProfile, Trait
from preftune.objectives import build_objective

_BATCH_SIZE = 8  # prompts. Each holds several pairs, and a round has few prompts to take steps with


def rounds(config: Config, objects: InMemory, resume: bool, started: float) -> dict[str, Any]:
    """The content of rounds.json. `started` is when the time limit began, on the monotonic clock."""
    check_settings("rounds", config, objects, unused=("antislop",))
    if not config.judge.named and objects.judge is None:
        raise InputError("Rounds need a judge. Pass --judge, or set judge.function, judge.model or judge.server.")
    if config.sample.count < 2:
        raise InputError("sample.count: a round learns from the differences between a prompt's answers. Set 2 or more.")
    if config.reference.path or config.reference.mode == "data":
        raise InputError("In rounds, rounds.reference picks the reference. Remove reference.path and reference.mode.")
    config = with_defaults(config, train={"batch_size": _BATCH_SIZE})
    _check_objective(config)

    from preftune.commands.rounds.session import run_rounds

    return run_rounds(config, objects, resume, started)


def _check_objective(config: Config) -> None:
    objective = build_objective(config.objective)
    if objective.needs.reward_head:
        raise InputError("objective.name: a reward model writes no answers, so it cannot be trained in rounds.")
    if config.rounds.reference == "start" and not objective.needs.reference:
        raise InputError("rounds.reference: this objective uses no reference. Remove it, or choose one such as dpo.")
    kind: Trait = "ranked" if config.sample.count > 2 else "pair"
    profile = DataProfile(1, {kind: 1}, {kind: f"with sample.count={config.sample.count}"})
    objective.check(profile, batch_size=config.train.batch_size, reference_from_data=False)

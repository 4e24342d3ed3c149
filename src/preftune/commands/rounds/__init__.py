"""`preftune rounds`. This file checks the settings, and `program.py` runs the rounds."""

from __future__ import annotations

from typing import Any

from preftune.config import Config
from preftune.core.errors import InputError
from preftune.core.key_usage import Command
from preftune.jobs.settings import check_settings
from preftune.objectives import build_objective
from preftune.run.settings import check_learns_from_samples
from preftune.setup.arguments import InMemory, with_defaults

_BATCH_SIZE = 8  # prompts. Each holds several pairs, and a round has few prompts to take steps with


def rounds(config: Config, objects: InMemory, resume: bool, started: float) -> dict[str, Any]:
    """Run the rounds, and return the content of rounds.json.

    `started` is when the time limit began, on the monotonic clock.
    """
    if config.reference.path or config.reference.mode == "data":
        raise InputError("In rounds, rounds.reference picks the reference. Remove reference.path and reference.mode.")
    check_settings(Command.ROUNDS, config, objects)
    if not config.judge.named and objects.judge is None:
        raise InputError("Rounds need a judge. Pass --judge, or set judge.function, judge.model or judge.server.")
    config = with_defaults(config, train={"batch_size": _BATCH_SIZE})
    _check_objective(config)

    from preftune.commands.rounds.program import run_rounds

    return run_rounds(config, objects, resume, started)


def _check_objective(config: Config) -> None:
    objective = build_objective(config.objective)
    check_learns_from_samples(config, objective)
    if config.rounds.reference == "start" and not objective.needs.reference:
        raise InputError("rounds.reference: this objective uses no reference. Remove it, or choose one such as dpo.")

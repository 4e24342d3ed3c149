"""`preftune train`. `inputs.py` reads and checks, `session.py` runs, and `monitor.py` evaluates the run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from preftune.commands.arguments import InMemory, refuse_sampling_settings, require_model_and_data
from preftune.config import Config
from preftune.core.errors import InputError
from preftune.core.run_folder import Run
from preftune.objectives import build_objective

Callback = Callable[[dict[str, Any]], bool | None]


def train(config: Config, objects: InMemory, resume: bool, callbacks: Sequence[Callback], started: float) -> Run:
    """`started` is when the time limit began, on the monotonic clock."""
    require_model_and_data(config, objects)
    refuse_sampling_settings(config, objects)
    if not config.out:
        raise InputError("No run folder was given. Pass --out with a new folder.")
    build_objective(config.objective)

    from preftune.commands.train.session import run_training
    from preftune.training.stopping import Interruption

    run_training(config, objects, resume, callbacks, Interruption.of(config.train, started))
    return Run(Path(config.out).expanduser())

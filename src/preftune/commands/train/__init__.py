"""`preftune train`. This file checks the settings, and `program.py` trains."""

from __future__ import annotations

from pathlib import Path

from preftune.config import Config
from preftune.core.errors import InputError
from preftune.core.run_folder import Run
from preftune.run.settings import checked_settings
from preftune.setup.arguments import InMemory


def train(config: Config, objects: InMemory, resume: bool, started: float) -> Run:
    """Train a model, and return its run. `started` is when the time limit began, on the monotonic clock."""
    config = checked_settings(config, objects)
    if not config.out:
        raise InputError("No run folder was given. Pass --out with a new folder.")

    from preftune.commands.train.program import run_training
    from preftune.training.stopping import Interruption

    run_training(config, objects, resume, Interruption.of(config.train, started))
    return Run(Path(config.out).expanduser())

"""Each run's config in a sweep: what all runs must have in common for their ranking to be fair."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from preftune.config import Config
from preftune.core.run_folder import RunFolder
from preftune.core.sweep_folder import SweepFolder
from preftune.core.yaml_text import read_yaml
from preftune.sweeps.grid import Point

Runs = Sequence[tuple[Point, Config]]


def in_sweep(config: Config, out: Path, every: Sequence[Config]) -> Config:
    """Return a run's config, with its own folder and the held-out settings of the whole sweep.

    The holdout, and how it is answered, stay the same where `train.seed` or the `sample` settings vary.
    """
    same: dict[str, Any] = {"seed": every[0].eval.holdout_seed(every[0].train)}
    if config.eval.temperature is None and len({one.sample.temperature for one in every}) > 1:
        same["temperature"] = 1.0
    if config.eval.sample_tokens is None and len(lengths := {one.sample.max_tokens for one in every}) > 1:
        same["sample_tokens"] = max(lengths)
    held_out = config.eval.model_copy(update=same)
    return config.model_copy(update={"out": str(out), "eval": held_out})


def first_data_section(sweep: SweepFolder) -> dict[str, Any] | None:
    """Return the stored `data` section of a run that has begun, or None if none has."""
    files = (RunFolder(path).config_file for path in sorted(sweep.path.glob("*")))
    return next((read_yaml(file).get("data") or {} for file in files if file.is_file()), None)


def as_begun(point: Point, config: Config, stored: dict[str, Any]) -> Config:
    """Return a copy that reads data by the rules that the sweep began with, unless the sweep varies those rules."""
    if "data.version" in point.settings:
        return config
    return config.model_copy(update={"data": config.data.as_stored(stored)})

"""`preftune sweep`. This file checks each run's settings, and `program.py` trains and ranks the runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from preftune.config import Config
from preftune.core.errors import InputError
from preftune.run.settings import checked_settings
from preftune.setup.arguments import InMemory
from preftune.sweeps.grid import Grid, points_of


def sweep(
    configure: Callable[[Sequence[str]], Config], objects: InMemory, grid: Grid, resume: bool, started: float
) -> tuple[dict[str, Any], list[str]]:
    """Run a sweep, and return the content of sweep.json and the ranking as lines.

    `configure` lays overrides over the user's settings.
    """
    points, configs = points_of(grid), []
    for point in points:
        with point.blamed():
            configs.append(checked_settings(configure(point.overrides), objects))
    if not configs[0].out:
        raise InputError("No folder was given. Pass --out with a new folder.")

    from preftune.commands.sweep.program import run_sweep

    return run_sweep(list(zip(points, configs, strict=True)), objects, resume, started)

"""Finding a run's model and data again, after the folder that holds them all has moved."""

from __future__ import annotations

import glob
import os
from functools import cache
from pathlib import Path
from typing import Any

from preftune.core.console import log

_SECTIONS = ("model", "data", "eval", "reference")


def follow_move(settings: dict[str, Any], run: Path) -> dict[str, Any]:
    """Return the settings of a run's config.yaml, with `out` and the paths that moved with the run brought up to
    date.
    """
    was = settings.get("out")
    sections = {
        name: {key: moved_path(value, was, run) for key, value in section.items()}
        for name in _SECTIONS
        if isinstance(section := settings.get(name), dict)
    }
    return settings | sections | {"out": str(run)}


def moved_path(value: Any, was: Any, run: Path) -> Any:
    """Return the new location of a path that moved together with a run, or else `value` unchanged.

    `was` is the run's recorded `out`, and `run` is where it is now. A missing path is looked for at the same position
    relative to `run` as it had relative to `was`.
    """
    if isinstance(value, list):
        return [moved_path(item, was, run) for item in value]
    if not (isinstance(value, str) and isinstance(was, str) and os.path.isabs(value)) or _exists(value):
        return value
    # The first release recorded `out` as it was typed, so it may be relative to any folder above the path.
    for parent in Path(value).parents:
        found = os.path.abspath(run / os.path.relpath(value, parent / was))
        if _exists(found) and not Path(found).is_relative_to(os.path.abspath(run)):
            _mention(value, found)
            return found
    return value


def _exists(path: str) -> bool:
    """Return whether a path exists. It may be a glob, or end in `:SPLIT`."""
    return any(os.path.exists(one) or glob.glob(one, recursive=True) for one in (path, path.rpartition(":")[0]))


@cache
def _mention(old: str, new: str) -> None:
    log.info(f"{old} is gone, so {new}, which moved with the run, is used.")

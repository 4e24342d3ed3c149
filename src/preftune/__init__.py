"""Exact, fast preference tuning for Hugging Face language models.

The names in `__all__` are the public interface. They load on first use, since torch is slow to import.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from preftune.core.errors import InputError, RunError

if TYPE_CHECKING:
    from preftune.api import (
        antislop,
        check,
        convert,
        evaluate,
        export,
        plan,
        report,
        rounds,
        sample,
        score,
        sweep,
        train,
    )
    from preftune.core.run_folder import Run
    from preftune.sampling.rollout import Rollout
    from preftune.trainer import Trainer

__all__ = [
    "InputError",
    "Rollout",
    "Run",
    "RunError",
    "Trainer",
    "antislop",
    "check",
    "convert",
    "evaluate",
    "export",
    "plan",
    "report",
    "rounds",
    "sample",
    "score",
    "sweep",
    "train",
]

_HOMES = {"Rollout": "sampling.rollout", "Run": "core.run_folder", "Trainer": "trainer"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'preftune' has no attribute {name!r}")
    return getattr(importlib.import_module(f"preftune.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})

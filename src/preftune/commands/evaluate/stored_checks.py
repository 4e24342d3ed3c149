"""The checks in a stored run's config may be code, so `preftune eval` runs only those that the user repeats."""

from __future__ import annotations

import json
import shlex

from preftune.config import Config, load_config
from preftune.evaluation.checks import Result, without_figures
from preftune.evaluation.history import EVALUATION, History, stored

_NOT_IMPORTABLE = "<lambda>", "<locals>"  # in the name of a function that was passed from Python


def unrepeated_checks(asked: Config, history: History | None, same_models: bool) -> dict[str, Result]:
    """What stands for the others: the run's own results, where it compared the same two models."""
    if history is None:
        return {}
    recorded = stored(history.folder, EVALUATION).get("result", {}).get("checks", {})
    configured, found = load_config(history.folder.config_file).eval.checks, {}
    # A round's checks, and those that an earlier evaluation added, are in no config of the run's.
    for name in dict.fromkeys([*configured, *recorded]):
        if name in asked.eval.checks or name == "skills":
            continue
        if same_models and recorded.get(name, {}).get("change") is not None:
            found[name] = recorded[name] | {"note": "This is the run's own result."}
            continue
        key = f"eval.checks.{name}"
        given = json.dumps(configured[name].model_dump(exclude_defaults=True)) if name in configured else None
        can_be_typed = given and not any(mark in given for mark in _NOT_IMPORTABLE)
        fix = f"add {shlex.quote(f'{key}={given}')}" if can_be_typed else f"repeat {key}"
        found[name] = without_figures(f"A stored check may run code. If you trust it, {fix}.", failed=True)
    return found

"""The checks in a stored run's config may be code, so `preftune eval` runs only those that the user repeats."""

from __future__ import annotations

import json
import shlex

from preftune.config import Config, load_config
from preftune.evaluation.checks import Result, without_figures
from preftune.evaluation.history import EVALUATION, History, stored


def unrepeated_checks(asked: Config, history: History | None, same_models: bool) -> dict[str, Result]:
    """What stands for the others: the run's own results, where it compared the same two models."""
    if history is None:
        return {}
    known = stored(history.folder, EVALUATION).get("result", {}).get("checks", {}) if same_models else {}
    found = {}
    for name, check in load_config(history.folder.config_file).eval.checks.items():
        if name in asked.eval.checks:
            continue
        if known.get(name, {}).get("change") is not None:
            found[name] = known[name] | {"note": "This is the run's own result."}
        else:
            setting = shlex.quote(f"eval.checks.{name}={json.dumps(check.model_dump(exclude_defaults=True))}")
            found[name] = without_figures(f"A stored check may run code. If you trust it, add {setting}.", failed=True)
    return found

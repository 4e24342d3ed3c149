"""What `preftune eval` takes over from a run. The folder may be a stranger's, so the user must repeat any code."""

from __future__ import annotations

import json
import shlex
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from preftune.config import CODE_OPT_INS, Config, load_config
from preftune.core.console import log
from preftune.core.errors import InputError
from preftune.evaluation.history import History
from preftune.evaluation.stored_run import StoredRun
from preftune.objectives.entries import distills
from preftune.setup.arguments import InMemory

if TYPE_CHECKING:
    from preftune.evaluation.checks import Result
    from preftune.sampling.judges.rewards import Judges

_NOT_IMPORTABLE = "<lambda>", "<locals>"  # in the name of a function that was passed from Python
_OWN_REWARD = "get_reward"


def require_repeats(asked: Config, objects: InMemory, history: History, names_data: bool) -> None:
    """Raise one error that names all of the run's code which the evaluation needs and the user has not repeated."""
    stored = load_config(history.folder.config_file)
    needed = {f"model.{key}": getattr(stored.model, key) for key in CODE_OPT_INS if not getattr(asked.model, key)}
    if not asked.env.named:
        needed |= {"env.tools": stored.env.tools, "env.factory": stored.env.factory}
    if not (asked.teacher.server or asked.teacher.path or objects.teacher is not None) and distills(stored.objective):
        needed["teacher.server"] = stored.teacher.server  # which would be sent the data, and the user's key
    judge: dict[str, Any] = {}
    if history.record.get("online") and not (asked.judge.named or objects.judge is not None or stored.judge.model):
        judge = {f"judge.{key}": getattr(stored.judge, key) for key in ("function", "server", "server_model")}
        if not stored.judge.named and (passed := [one for one in judge_labels(history) if one != _OWN_REWARD]):
            judge = {"judge": f"<locals> {', '.join(passed)}"}
    # Data of the user's may hold pairs, which need no judge.
    if not any(needed.values()) and not (any(judge.values()) and (stored.env.named or not names_data)):
        return
    checks = {
        f"eval.checks.{name}": one.model_dump(exclude_defaults=True)
        for name, one in stored.eval.checks.items()
        if name not in asked.eval.checks
    }
    message = (
        f"{history.folder.path} names code, which runs only if you repeat it. If you trust the run, add "
        f"{_as_arguments(needed | judge)}."
    )
    raise InputError(f"{message} To run its checks again too, add {_as_arguments(checks)}." if checks else message)


def _as_arguments(settings: dict[str, Any]) -> str:
    """Write settings as they are typed. One that was passed from Python can only be passed that way again."""
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in settings.items() if value}
    from_python = [key for key, text in texts.items() if any(mark in text for mark in _NOT_IMPORTABLE)]
    typed = " ".join(shlex.quote(f"{key}={text}") for key, text in texts.items() if key not in from_python)
    passed = f"the {' and '.join(from_python)} that it was given from Python" if from_python else ""
    return ", and ".join(filter(None, [typed, passed]))


def judge_labels(history: History) -> list[str]:
    """Return the names of the judges that the run trained with, in their order."""
    names = dict.fromkeys(name for line in history.lines for name in line)
    parts = (name.split("/") for name in names)
    return [part[1] for part in parts if len(part) == 3 and (part[0], part[2]) == ("rewards", "mean")]


def with_run_weights(judges: Judges, asked: Config, history: History) -> Judges:
    """Give the run's own judges the weights and the length penalty that they had, unless the user sets others."""
    stored, labels = load_config(history.folder.config_file).judge, judge_labels(history)
    weights = dict(zip(labels, stored.weights or (), strict=False))
    if not set(labels) <= set(judges.labels) or (stored.weights and len(labels) != len(judges.labels)):
        if stored.weights or stored.length_penalty:
            log.info(f"The run's judges were {', '.join(labels)}, so its weights and length penalty are not used here.")
        return judges
    if asked.judge.weights is None:
        judges = replace(judges, weights=[weights.get(label, 1.0) for label in judges.labels])
    has_penalty = "length_penalty" in asked.judge.model_fields_set
    return judges if has_penalty else replace(judges, length_penalty=stored.length_penalty)


def unrepeated_checks(asked: Config, run: StoredRun, weights: tuple[str, ...]) -> dict[str, Result]:
    """Return results for the run's checks that this evaluation skips, taken from earlier ones of the same weights."""
    from preftune.evaluation.checks import without_figures

    configured, found = load_config(run.folder.config_file).eval.checks, {}
    recorded = [entry for one in run.evaluations(weights) for entry in one.verdict.checks.items()]
    # A round's checks, and those that an earlier evaluation added, are in no config of the run's.
    for name in dict.fromkeys([*configured, *run.evaluation.verdict.checks, *dict(recorded)]):
        if name in asked.eval.checks or name == "skills":
            continue
        if results := [check for own, check in recorded if own == name and check["change"] is not None]:
            worst = max(results, key=lambda check: check["harmed"])
            found[name] = worst | {"note": "This result is from an earlier evaluation of these weights."}
            continue
        key = f"eval.checks.{name}"
        fix = (
            f"add {_as_arguments({key: configured[name].model_dump(exclude_defaults=True)})}"
            if name in configured
            else f"repeat {key}"
        )
        found[name] = without_figures(f"A stored check may run code. If you trust it, {fix}.", failed=True)
    return found

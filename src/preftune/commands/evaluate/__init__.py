"""`preftune eval`. This file reads the settings, and `program.py` compares the models."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from preftune.config import Config, load_config, load_run_config
from preftune.core.errors import InputError
from preftune.core.key_usage import Command, idle_keys, taken_keys
from preftune.evaluation.history import History
from preftune.evaluation.stored_run import StoredRun
from preftune.objectives import build_objective
from preftune.objectives.traits import Traits
from preftune.saved_eval.repeats import require_repeats
from preftune.setup.arguments import InMemory, require_one_process

_EVERY_PROMPT = 2**31
# However the run held its reference, here it is scored once and may be cached.
_PRECOMPUTED = ("reference.mode=precompute", "reference.sync_every=null", "reference.sync_alpha=null")


def evaluate(
    run: Path | None, settings: dict[str, Any], overrides: Sequence[str], objects: InMemory, reference: Any
) -> dict[str, Any]:
    """Compare a tuned model with its start, and return the verdict.

    `settings` and `overrides` are the user's own. A model or data in them replaces the run's.
    """
    require_one_process("eval")
    if objects.validation_rows is not None or objects.test_rows is not None:
        raise InputError("eval.data and eval.test_data have no effect on an evaluation. Pass the rows as data=.")
    asked = load_config(None, settings, overrides)
    if isinstance(objects.rows, Iterator):  # they are read more than once
        objects = replace(objects, rows=list(objects.rows))
    names_model, names_data = asked.model.path or objects.model is not None, asked.data.path or objects.rows is not None
    _check_keys(asked, bool(names_model))
    if run is None and not (names_model and names_data and reference is not None):
        raise InputError("Name a run folder, or else all of --model, --reference and --data.")
    stored = None if run is None else StoredRun.open(run)
    history, config = None, asked
    if stored is not None:
        require_repeats(asked, objects, history := stored.history, bool(names_data))
        config = load_run_config(stored.folder.config_file, settings, [*_PRECOMPUTED, *overrides])
    own: dict[str, Any] = {"checks": asked.eval.checks}  # a stored one may be code
    is_new_judge = (asked.judge.named or objects.judge or asked.env.named) and not (
        history and history.record.get("online")
    )
    if "samples" not in asked.eval.model_fields_set and (names_data or is_new_judge):
        own["samples"] = _EVERY_PROMPT
    config = config.model_copy(update={"eval": config.eval.model_copy(update=own)})
    traits = _traits(asked.objective, history)

    from preftune.commands.evaluate.program import run_evaluation

    verdict = run_evaluation(asked, config, stored, traits, objects, reference)
    return (verdict if stored is None or names_data else verdict.as_one_of(*stored.chosen_among)).to_json()


def _check_keys(asked: Config, names_model: bool) -> None:
    if idle := idle_keys(asked, Command.EVAL, even_defaults=True):
        taken = ", ".join(key for key in taken_keys(Config, Command.EVAL) if key != "version")
        raise InputError(f"{idle[0]} has no effect on an evaluation. It takes: {taken}.")
    if asked.model.recompute is True:
        raise InputError("model.recompute has no effect on an evaluation, which takes no gradients. Remove it.")
    for key in ("revision", "tokenizer"):
        if getattr(asked.model, key) and not names_model:
            raise InputError(f"model.{key} applies to another model than the run's. Pass --model too, or remove it.")


def _traits(objective: Any, history: History | None) -> Traits:
    """Return the traits of the objective to evaluate by. Settings without a name change those of the run's objective.

    The run's own objective is never built here, because it may be the user's code.
    """
    if history is None or not isinstance(objective, dict) or "name" in objective:
        # Advice is about the objective that trained the model, whichever reward is shown.
        return replace(Traits.of(build_objective(objective).spec()), keys=history.traits.keys if history else {})
    fields = {"beta": "beta", "length_average": "per_token"}
    if idle := objective.keys() - fields.keys():
        raise InputError(f"objective.{min(idle)} has no effect on an evaluation. It takes: name, {', '.join(fields)}.")
    asked = Traits.of(build_objective(objective).spec())
    return replace(history.traits, **{fields[key]: getattr(asked, fields[key]) for key in objective})

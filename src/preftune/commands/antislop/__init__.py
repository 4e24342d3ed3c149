"""`preftune antislop`. This file checks the settings, and `program.py` runs the job."""

from __future__ import annotations

from typing import Any

from preftune.config import Config
from preftune.core.errors import InputError
from preftune.core.key_usage import Command
from preftune.core.types import DataProfile
from preftune.jobs.settings import check_settings
from preftune.objectives import build_objective
from preftune.setup.arguments import InMemory, require_one_process, with_defaults

# At ftpo's own 0.4, the other tokens drift enough to make the whole style plainer.
_OBJECTIVE = {"name": "ftpo", "lambda_mse": 1.5}


def antislop(config: Config, objects: InMemory, resume: bool, started: float) -> dict[str, Any]:
    """Train patterns out of a model, and return the content of antislop.json.

    `started` is when the time limit began, on the monotonic clock.
    """
    require_one_process("antislop")
    if objects.judge is not None:
        raise InputError("judge has no effect on antislop. Remove it.")
    if config.sample.is_served or config.sample.vllm.model_dump(exclude_defaults=True):
        key = "server" if config.sample.server else "engine" if config.sample.is_served else "vllm"
        raise InputError(f"sample.{key}: backtracking rewinds the model's cache, so it samples in process. Remove it.")
    check_settings(Command.ANTISLOP, config, objects)
    config = config.with_values(sample={"engine": "builtin"})
    if config.reference.mode == "data":
        raise InputError("reference.mode: the rows that antislop makes hold no log-probabilities. Remove it.")
    if not (config.antislop.find or config.antislop.phrases or config.antislop.regexes):
        raise InputError("There is nothing to train out. Set antislop.phrases or antislop.regexes, or antislop.find.")
    if config.antislop.baseline and not config.antislop.find:
        raise InputError("antislop.baseline has no effect with antislop.find=0. Remove one of them.")
    # In file order, an answer's rows stay in one batch, where they are one tree.
    config = with_defaults(config, sample={"count": 1}, train={"shuffle": "none"})
    if isinstance(config.objective, dict):
        is_ftpo = config.objective.get("name", "ftpo") == "ftpo"
        config = config.with_values(objective=(_OBJECTIVE if is_ftpo else {}) | config.objective)
    profile = DataProfile(1, {"final_token": 1}, {"final_token": "antislop's rows"})
    build_objective(config.objective).check(profile, batch_size=config.train.batch_size, reference_from_data=False)

    from preftune.commands.antislop.program import run_antislop

    return run_antislop(config, objects, resume, started)

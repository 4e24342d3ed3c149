"""The judges that the config names, checked as far as they can be without long work."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from preftune.core.errors import InputError
from preftune.core.user_code import FAILURES, described, name_of
from preftune.objectives import custom
from preftune.sampling.config import JudgeConfig
from preftune.sampling.episodes.environment import Environment
from preftune.sampling.judges import Judge
from preftune.sampling.judges.chat import ChatJudge
from preftune.sampling.judges.environment import EnvironmentJudge, own_reward
from preftune.sampling.judges.function import FunctionJudge
from preftune.sampling.judges.reward_model import RewardModelJudge
from preftune.sampling.judges.rewards import Judges


def find_judges(
    settings: JudgeConfig, passed: Any, device: torch.device, environment: Environment | None = None
) -> Judges | None:
    """Build the judges that the config names, or return None. `passed` is a function or a list from Python."""
    judges = list(_named(settings, passed, device))
    if settings.weights is not None and len(settings.weights) != len(judges):
        raise InputError(f"judge.weights needs one entry for each judge: {len(judges)}, not {len(settings.weights)}.")
    weights = settings.weights or [1.0] * len(judges)
    if environment is not None:
        for index, judge in enumerate(judges):
            if isinstance(judge, FunctionJudge):
                judge.plays = True
                if judge.reads_environments and environment.settings.factory:
                    judges[index] = EnvironmentJudge(environment, judge)
        if own := own_reward(environment):
            judges, weights = [*judges, own], [*weights, 1.0]
    if not judges and (idle := settings.model_dump(include={"length_penalty", "concurrency"}, exclude_defaults=True)):
        raise InputError(f"judge.{min(idle)} has no effect without a judge. Set judge.function, .model or .server.")
    return Judges(judges, weights, settings.length_penalty) if judges else None


def _named(settings: JudgeConfig, passed: Any, device: torch.device) -> Sequence[Judge]:
    if passed is not None and settings.named:
        raise InputError(f"judge: a function was passed, and the config names {settings.named} too. Keep one.")
    if given := settings.function if passed is None else [passed] if not isinstance(passed, list | tuple) else passed:
        listed = [given] if isinstance(given, str) else given
        keys = ["judge.function"] if len(listed) == 1 else [f"judge.function.{n}" for n in range(len(listed))]
        return [_function(one, key, settings.concurrency) for one, key in zip(listed, keys, strict=True)]
    if settings.model:
        return [RewardModelJudge(str(Path(settings.model).expanduser()), "judge.model", device)]
    return [ChatJudge(settings)] if settings.server else []


def _function(given: Any, key: str, concurrency: int) -> FunctionJudge:
    path = given if isinstance(given, str) else None
    found = given if path is None else custom.load(path, key)
    if inspect.isclass(found) and any("__call__" in vars(base) for base in found.__mro__):  # as ms-swift's are
        try:
            found = found()
        except FAILURES as error:
            raise InputError(
                f"{key}: {name_of(found)}() failed: {described(error)}. Name an instance of the class."
            ) from error
    if not callable(found):
        raise InputError(f"judge: expected a reward model or a function of (prompt, answer), got {found!r}.")
    return FunctionJudge(found, key, path, concurrency)

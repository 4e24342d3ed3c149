"""The judge that the config names, checked as far as it can be without long work."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from preftune.core.errors import InputError
from preftune.objectives import custom
from preftune.sampling.config import JudgeConfig
from preftune.sampling.judges import Judge
from preftune.sampling.judges.chat import ChatJudge
from preftune.sampling.judges.function import FunctionJudge
from preftune.sampling.judges.reward_model import RewardModelJudge


def find_judge(settings: JudgeConfig, function: Any, device: torch.device) -> Judge | None:
    """`function` is one that was passed from Python."""
    judge: Judge
    if function is not None and settings.named:
        raise InputError(f"judge: a function was passed, and the config names {settings.named} too. Keep one.")
    if function is not None or settings.function:
        found = custom.load(settings.function, "judge.function") if settings.function else function
        if not callable(found):
            raise InputError(f"judge: expected a reward model or a function of (prompt, answer), got {found!r}.")
        judge = FunctionJudge(found, "judge.function", settings.function)
    elif settings.model:
        judge = RewardModelJudge(str(Path(settings.model).expanduser()), "judge.model", device)
    elif settings.server:
        judge = ChatJudge(settings)
    elif settings.length_penalty:
        raise InputError("judge.length_penalty has no effect without a judge. Set judge.function, .model or .server.")
    else:
        return None
    judge.length_penalty = settings.length_penalty
    return judge

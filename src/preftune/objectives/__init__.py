"""Turns scores into losses and metrics. Importing a module of objectives registers their names."""

from preftune.objectives import batchwise, distill, dpo, final_token, ranked, reference_free, reward_model, sft  # noqa: F401
from preftune.objectives.answers import Answers
from preftune.objectives.build import build_objective
from preftune.objectives.objective import Objective
from preftune.objectives.pairwise import PairObjective
from preftune.objectives.term import PackLoss
from preftune.objectives.unpaired import UnpairedObjective

__all__ = ["Answers", "Objective", "PackLoss", "PairObjective", "UnpairedObjective", "build_objective"]

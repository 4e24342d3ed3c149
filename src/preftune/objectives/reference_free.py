"""Pair objectives that need no reference."""

from __future__ import annotations

from preftune.core.tensors import Tensor, torch
from preftune.objectives.answers import Answers
from preftune.objectives.functional import box_cox, cross_entropy, softplus
from preftune.objectives.metrics import Losses
from preftune.objectives.pairwise import PairObjective
from preftune.objectives.term import NonNegative, Positive, Smoothing, builtin


@builtin("simpo")
class Simpo(PairObjective):
    needs_reference = False
    always_averages_length = True

    beta: Positive = 2.0
    gamma: NonNegative = 0.5
    label_smoothing: Smoothing = 0.0
    alphapo_alpha: float = 0.0

    def reward(self, answers: Answers) -> Tensor:
        return self.beta * box_cox(answers.logp / answers.length, -self.alphapo_alpha)

    def loss(self, chosen: Answers, rejected: Answers) -> Losses:
        return cross_entropy(self.reward_margin(chosen, rejected) - self.gamma, self.label_smoothing)


@builtin("cpo")
class Cpo(PairObjective):
    needs_reference = False

    sft_weight: NonNegative = 1.0
    label_smoothing: Smoothing = 0.0

    def loss(self, chosen: Answers, rejected: Answers) -> Losses:
        return cross_entropy(self.reward_margin(chosen, rejected), self.label_smoothing)


@builtin("orpo")
class Orpo(PairObjective):
    needs_reference = False
    always_averages_length = True
    beta_restrains = False  # it weighs the preference loss

    sft_weight: NonNegative = 1.0

    def reward(self, answers: Answers) -> Tensor:
        return self.beta * answers.logp / answers.length

    def loss(self, chosen: Answers, rejected: Answers) -> Losses:
        log_odds = _log_odds(chosen) - _log_odds(rejected)
        return self.beta * softplus(-log_odds), {"log_odds": log_odds}


def _log_odds(answers: Answers) -> Tensor:
    mean_logp = (answers.logp / answers.length).clamp(max=-1e-6)  # a certain answer has infinite odds
    return mean_logp - torch.log(-torch.expm1(mean_logp))

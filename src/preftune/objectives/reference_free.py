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
    """The SimPO loss, which needs no reference. A nonzero `alphapo_alpha` makes it AlphaPO."""

    needs_reference = False
    always_averages_length = True

    beta: Positive = 2.0
    gamma: NonNegative = 0.5
    label_smoothing: Smoothing = 0.0
    alphapo_alpha: float = 0.0

    def reward(self, answers: Answers) -> Tensor:
        """Return beta times each answer's mean log-probability per token, transformed by `alphapo_alpha`."""
        return self.beta * box_cox(answers.logp / answers.length, -self.alphapo_alpha)

    def loss(self, chosen: Answers, rejected: Answers) -> Losses:
        """Return each pair's logistic loss on the reward margin minus `gamma`."""
        return cross_entropy(self.reward_margin(chosen, rejected) - self.gamma, self.label_smoothing)


@builtin("cpo")
class Cpo(PairObjective):
    """The CPO loss: DPO without a reference, plus an SFT term."""

    needs_reference = False

    sft_weight: NonNegative = 1.0
    label_smoothing: Smoothing = 0.0

    def loss(self, chosen: Answers, rejected: Answers) -> Losses:
        """Return each pair's logistic loss on the reward margin."""
        return cross_entropy(self.reward_margin(chosen, rejected), self.label_smoothing)


@builtin("orpo")
class Orpo(PairObjective):
    """The ORPO loss: an SFT term plus a loss on the odds ratio of the two answers, with no reference."""

    needs_reference = False
    always_averages_length = True
    beta_restrains = False  # it weighs the preference loss

    sft_weight: NonNegative = 1.0

    def reward(self, answers: Answers) -> Tensor:
        """Return beta times each answer's mean log-probability per token."""
        return self.beta * answers.logp / answers.length

    def loss(self, chosen: Answers, rejected: Answers) -> Losses:
        """Return beta times each pair's logistic loss on the log odds ratio, and that ratio as a metric."""
        log_odds = _log_odds(chosen) - _log_odds(rejected)
        return self.beta * softplus(-log_odds), {"log_odds": log_odds}


def _log_odds(answers: Answers) -> Tensor:
    mean_logp = (answers.logp / answers.length).clamp(max=-1e-6)  # a probability of 1 has infinite odds
    return mean_logp - torch.log(-torch.expm1(mean_logp))

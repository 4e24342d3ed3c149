"""DPO and its relatives: losses on one pair at a time, against a reference."""

from __future__ import annotations

import math
from typing import Annotated

from pydantic import Field

from preftune.core.tensors import Tensor, torch
from preftune.objectives.answers import Answers
from preftune.objectives.functional import bernoulli_kl, cross_entropy, softplus
from preftune.objectives.metrics import Losses
from preftune.objectives.modifiers import LengthAverage, MarginObjective, PolicyWeighting, TailDiscount
from preftune.objectives.pairwise import PairObjective
from preftune.objectives.term import NonNegative, Positive, Smoothing, builtin

# Training starts on the penalty's kink, where the sign of round-off would otherwise pick the gradient.
_PENALTY_DEAD_ZONE = 1e-4


class DpoLoss(PairObjective):
    """DPO with a beta for each side and the DPO-Positive penalty, before any modifier."""

    beta_chosen: Positive | None = None
    beta_rejected: Positive | None = None
    penalty: NonNegative = 0.0
    label_smoothing: Smoothing = 0.0

    def idle(self) -> dict[str, str]:
        if self.beta_chosen is None or self.beta_rejected is None:
            return super().idle()
        return super().idle() | {"beta": "beta_chosen and beta_rejected replace it here"}

    def score(self, answers: Answers) -> Tensor:
        return answers.logratio

    def averaged(self, values: Tensor, answers: Answers) -> Tensor:
        return values

    def rewards(self, chosen: Answers, rejected: Answers) -> tuple[Tensor, Tensor]:
        return (
            (self.beta_chosen or self.beta) * self.score(chosen),
            (self.beta_rejected or self.beta) * self.score(rejected),
        )

    def loss(self, chosen: Answers, rejected: Answers) -> tuple[Tensor, dict[str, Tensor]]:
        fall = -chosen.logratio
        penalty = self.averaged(torch.where(fall > _PENALTY_DEAD_ZONE, self.penalty * fall, 0.0), chosen)
        losses = cross_entropy(self.reward_margin(chosen, rejected) - penalty, self.label_smoothing)
        return losses, {"rewards/penalty": penalty}


@builtin("dpo", "sigmoid")
class Dpo(MarginObjective, DpoLoss):
    pass


@builtin("dpop")
class DpoPositive(Dpo):
    beta_chosen: Positive = 0.5
    beta_rejected: Positive = 0.1
    penalty: NonNegative = 50.0


@builtin("sigmoid_norm")
class NormalisedDpo(Dpo):
    length_average: bool = True


@builtin("hinge")
class Hinge(MarginObjective):
    def loss(self, chosen: Answers, rejected: Answers) -> Losses:
        return torch.relu(1 - self.reward_margin(chosen, rejected))


@builtin("ipo")
class Ipo(MarginObjective):
    length_average: bool = True

    def loss(self, chosen: Answers, rejected: Answers) -> Losses:
        return (self.score(chosen) - self.score(rejected) - 1 / (2 * self.beta)) ** 2


@builtin("exo_pair")
class Exo(MarginObjective):
    label_smoothing: Annotated[Positive, Field(lt=0.5)] = 0.001

    def loss(self, chosen: Answers, rejected: Answers) -> Losses:
        margin = self.reward_margin(chosen, rejected)
        label_logit = math.log((1 - self.label_smoothing) / self.label_smoothing)
        return bernoulli_kl(margin, torch.full_like(margin, label_logit))


@builtin("robust")
class Robust(MarginObjective):
    label_smoothing: Smoothing = 0.1

    def loss(self, chosen: Answers, rejected: Answers) -> Losses:
        margin, flips = self.reward_margin(chosen, rejected), self.label_smoothing
        return ((1 - flips) * softplus(-margin) - flips * softplus(margin)) / (1 - 2 * flips)


@builtin("udpo")
class Udpo(MarginObjective):
    label_smoothing: Smoothing = 4 / 9

    def loss(self, chosen: Answers, rejected: Answers) -> Losses:
        margin, odds = self.reward_margin(chosen, rejected), self.label_smoothing / (1 - self.label_smoothing)
        if not odds:
            return softplus(-margin)
        scale = (1 + math.sqrt(odds)) / (1 - math.sqrt(odds))
        return scale * (softplus(-margin) - softplus(math.log(odds) - margin))


@builtin("discopop")
class DiscoPop(MarginObjective):
    discopop_tau: Positive = 0.05

    def loss(self, chosen: Answers, rejected: Answers) -> Losses:
        margin = self.reward_margin(chosen, rejected)
        gate = -margin / self.discopop_tau
        # The exponential's gate goes into its exponent, where it cancels the growth.
        return torch.sigmoid(gate) * softplus(-margin) + torch.exp(-margin - softplus(gate))


@builtin("nca_pair")
class Nca(TailDiscount, PolicyWeighting, PairObjective):
    def loss(self, chosen: Answers, rejected: Answers) -> Losses:
        good, bad = self.rewards(chosen, rejected)
        return softplus(-good) + (softplus(good) + softplus(bad)) / 2


@builtin("sppo_hard")
class Sppo(TailDiscount, PolicyWeighting, PairObjective):
    def loss(self, chosen: Answers, rejected: Answers) -> Losses:
        target = 1 / (2 * self.beta)
        return (chosen.logratio - target) ** 2 + (rejected.logratio + target) ** 2


@builtin("apo_zero")
class ApoZero(TailDiscount, PolicyWeighting, PairObjective):
    def loss(self, chosen: Answers, rejected: Answers) -> Losses:
        return torch.sigmoid(-self.reward(chosen)) + torch.sigmoid(self.reward(rejected))


@builtin("apo_down")
class ApoDown(TailDiscount, PolicyWeighting, PairObjective):
    def loss(self, chosen: Answers, rejected: Answers) -> Losses:
        return torch.sigmoid(self.reward(chosen)) + torch.sigmoid(-self.reward_margin(chosen, rejected))


class RewardAware(LengthAverage, PairObjective):
    """RPO: the margin should equal the gap between the data's rewards."""

    needs_rewards = True

    reward_scale: NonNegative = 1.0

    def gap(self, chosen: Answers, rejected: Answers) -> Tensor:
        return self.reward_scale * (chosen.data_reward - rejected.data_reward)


@builtin("rpo_bwd_kl")
class RpoBackwardKl(RewardAware):
    def loss(self, chosen: Answers, rejected: Answers) -> Losses:
        return bernoulli_kl(self.gap(chosen, rejected), self.reward_margin(chosen, rejected))


@builtin("rpo_fwd_kl")
class RpoForwardKl(RewardAware):
    def loss(self, chosen: Answers, rejected: Answers) -> Losses:
        return bernoulli_kl(self.reward_margin(chosen, rejected), self.gap(chosen, rejected))


@builtin("rpo_sq")
class RpoSquared(RewardAware):
    def loss(self, chosen: Answers, rejected: Answers) -> Losses:
        return (self.reward_margin(chosen, rejected) - self.gap(chosen, rejected)) ** 2

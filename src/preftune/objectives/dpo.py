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

# Training starts at the penalty's kink, where rounding error would otherwise decide the gradient.
_PENALTY_DEAD_ZONE = 1e-4


class DpoLoss(PairObjective):
    """DPO with a beta for each side and the DPO-Positive penalty, before any modifier."""

    beta_chosen: Positive | None = None
    beta_rejected: Positive | None = None
    penalty: NonNegative = 0.0
    label_smoothing: Smoothing = 0.0

    def idle(self) -> dict[str, str]:
        """Return the parameters without effect, which include `beta` if both sides have their own."""
        if self.beta_chosen is None or self.beta_rejected is None:
            return super().idle()
        return super().idle() | {"beta": "beta_chosen and beta_rejected replace it here"}

    def score(self, answers: Answers) -> Tensor:
        """Return the reward before it is multiplied by beta: the log-ratio."""
        return answers.logratio

    def averaged(self, values: Tensor, answers: Answers) -> Tensor:
        """Return `values` unchanged. `LengthAverage` overrides this to divide by the answers' lengths."""
        return values

    def rewards(self, chosen: Answers, rejected: Answers) -> tuple[Tensor, Tensor]:
        """Return the chosen and rejected rewards, each scaled by its own beta."""
        return (
            (self.beta_chosen or self.beta) * self.score(chosen),
            (self.beta_rejected or self.beta) * self.score(rejected),
        )

    def loss(self, chosen: Answers, rejected: Answers) -> tuple[Tensor, dict[str, Tensor]]:
        """Return each pair's DPO loss, and the penalty for a chosen answer that fell below the reference."""
        fall = -chosen.logratio
        penalty = self.averaged(torch.where(fall > _PENALTY_DEAD_ZONE, self.penalty * fall, 0.0), chosen)
        losses = cross_entropy(self.reward_margin(chosen, rejected) - penalty, self.label_smoothing)
        return losses, {"rewards/penalty": penalty}


@builtin("dpo", "sigmoid")
class Dpo(MarginObjective, DpoLoss):
    """The DPO loss, with every modifier available."""


@builtin("dpop")
class DpoPositive(Dpo):
    """DPO-Positive: DPO with a penalty when the chosen answer becomes less likely than under the reference."""

    beta_chosen: Positive = 0.5
    beta_rejected: Positive = 0.1
    penalty: NonNegative = 50.0


@builtin("sigmoid_norm")
class NormalisedDpo(Dpo):
    """DPO with rewards divided by the answers' lengths."""

    length_average: bool = True


@builtin("hinge")
class Hinge(MarginObjective):
    """The hinge loss on the reward margin, as in SLiC."""

    def loss(self, chosen: Answers, rejected: Answers) -> Losses:
        """Return `max(0, 1 - margin)` for each pair."""
        return torch.relu(1 - self.reward_margin(chosen, rejected))


@builtin("ipo")
class Ipo(MarginObjective):
    """The IPO loss, which regresses the gap in log-ratios to a fixed target."""

    length_average: bool = True

    def loss(self, chosen: Answers, rejected: Answers) -> Losses:
        """Return the squared distance of each pair's score gap from `1 / (2 * beta)`."""
        return (self.score(chosen) - self.score(rejected) - 1 / (2 * self.beta)) ** 2


@builtin("exo_pair")
class Exo(MarginObjective):
    """The pairwise EXO loss, which reverses the direction of DPO's KL divergence."""

    label_smoothing: Annotated[Positive, Field(lt=0.5)] = 0.001

    def loss(self, chosen: Answers, rejected: Answers) -> Losses:
        """Return the KL divergence from the predicted preference to the smoothed label, for each pair."""
        margin = self.reward_margin(chosen, rejected)
        label_logit = math.log((1 - self.label_smoothing) / self.label_smoothing)
        return bernoulli_kl(margin, torch.full_like(margin, label_logit))


@builtin("robust")
class Robust(MarginObjective):
    """Robust DPO, which is unbiased when labels are flipped with probability `label_smoothing`."""

    label_smoothing: Smoothing = 0.1

    def loss(self, chosen: Answers, rejected: Answers) -> Losses:
        """Return each pair's DPO loss, corrected for flipped labels."""
        margin, flips = self.reward_margin(chosen, rejected), self.label_smoothing
        return ((1 - flips) * softplus(-margin) - flips * softplus(margin)) / (1 - 2 * flips)


@builtin("udpo")
class Udpo(MarginObjective):
    """The `udpo` loss, a bounded form of DPO for labels that are flipped with probability `label_smoothing`."""

    label_smoothing: Smoothing = 4 / 9

    def loss(self, chosen: Answers, rejected: Answers) -> Losses:
        """Return each pair's DPO loss minus that of a shifted margin, rescaled. Without smoothing, it is DPO's."""
        margin, odds = self.reward_margin(chosen, rejected), self.label_smoothing / (1 - self.label_smoothing)
        if not odds:
            return softplus(-margin)
        scale = (1 + math.sqrt(odds)) / (1 - math.sqrt(odds))
        return scale * (softplus(-margin) - softplus(math.log(odds) - margin))


@builtin("discopop")
class DiscoPop(MarginObjective):
    """The DiscoPOP loss, which blends a logistic and an exponential loss."""

    discopop_tau: Positive = 0.05

    def loss(self, chosen: Answers, rejected: Answers) -> Losses:
        """Return each pair's blend of the two losses, gated by `sigmoid(margin / discopop_tau)`."""
        margin = self.reward_margin(chosen, rejected)
        gate = -margin / self.discopop_tau
        # The exponential's gate goes into its exponent, where it cancels the growth.
        return torch.sigmoid(gate) * softplus(-margin) + torch.exp(-margin - softplus(gate))


@builtin("nca_pair")
class Nca(TailDiscount, PolicyWeighting, PairObjective):
    """The pairwise NCA (noise contrastive alignment) loss."""

    def loss(self, chosen: Answers, rejected: Answers) -> Losses:
        """Return a loss for each pair that raises the chosen reward and penalises high rewards on both sides."""
        good, bad = self.rewards(chosen, rejected)
        return softplus(-good) + (softplus(good) + softplus(bad)) / 2


@builtin("sppo_hard")
class Sppo(TailDiscount, PolicyWeighting, PairObjective):
    """The SPPO loss with hard labels."""

    def loss(self, chosen: Answers, rejected: Answers) -> Losses:
        """Return the squared distances of the chosen and rejected log-ratios from plus and minus `1 / (2 * beta)`."""
        target = 1 / (2 * self.beta)
        return (chosen.logratio - target) ** 2 + (rejected.logratio + target) ** 2


@builtin("apo_zero")
class ApoZero(TailDiscount, PolicyWeighting, PairObjective):
    """The APO-zero loss, for chosen answers that are better than the model's own."""

    def loss(self, chosen: Answers, rejected: Answers) -> Losses:
        """Return a loss for each pair that raises the chosen reward and lowers the rejected one."""
        return torch.sigmoid(-self.reward(chosen)) + torch.sigmoid(self.reward(rejected))


@builtin("apo_down")
class ApoDown(TailDiscount, PolicyWeighting, PairObjective):
    """The APO-down loss, for chosen answers that are worse than the model's own."""

    def loss(self, chosen: Answers, rejected: Answers) -> Losses:
        """Return a loss for each pair that lowers the chosen reward, and lowers the rejected one more."""
        return torch.sigmoid(self.reward(chosen)) + torch.sigmoid(-self.reward_margin(chosen, rejected))


class RewardAware(LengthAverage, PairObjective):
    """The base of the RPO losses, which fit the reward margin to the gap between the data's rewards."""

    needs_rewards = True

    reward_scale: NonNegative = 1.0

    def gap(self, chosen: Answers, rejected: Answers) -> Tensor:
        """Return the target margin: the difference of the data's rewards, times `reward_scale`."""
        return self.reward_scale * (chosen.data_reward - rejected.data_reward)


@builtin("rpo_bwd_kl")
class RpoBackwardKl(RewardAware):
    """RPO with the backward KL divergence as its distance."""

    def loss(self, chosen: Answers, rejected: Answers) -> Losses:
        """Return the KL divergence from the data's preference probability to the model's, for each pair."""
        return bernoulli_kl(self.gap(chosen, rejected), self.reward_margin(chosen, rejected))


@builtin("rpo_fwd_kl")
class RpoForwardKl(RewardAware):
    """RPO with the forward KL divergence as its distance."""

    def loss(self, chosen: Answers, rejected: Answers) -> Losses:
        """Return the KL divergence from the model's preference probability to the data's, for each pair."""
        return bernoulli_kl(self.reward_margin(chosen, rejected), self.gap(chosen, rejected))


@builtin("rpo_sq")
class RpoSquared(RewardAware):
    """RPO with the squared error as its distance."""

    def loss(self, chosen: Answers, rejected: Answers) -> Losses:
        """Return the squared difference between each pair's margin and its target."""
        return (self.reward_margin(chosen, rejected) - self.gap(chosen, rejected)) ** 2

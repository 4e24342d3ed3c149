"""Turns a loss on each pair into the batch's loss, handling ranked lists, weights, the SFT term and the metrics."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from preftune.core.tensors import Tensor, torch
from preftune.core.types import Example, Scores, Totals, Trait
from preftune.objectives.answers import Answers, Pairing, floats, pick_answers
from preftune.objectives.metrics import (
    Losses,
    add_likelihoods,
    add_means,
    add_pair_rewards,
    add_reward_spread,
    split_losses,
)
from preftune.objectives.sft import Reduction, nll_count, nll_sum
from preftune.objectives.term import NonNegative, PackLoss, Positive, Term


@dataclass(frozen=True)
class Pairs:
    """A pack's ordered pairs. An answer is scored once, however many pairs it is in."""

    scores: Scores
    pairing: Pairing
    chosen: Answers
    rejected: Answers


class Pairwise(Term):
    """An objective whose loss is a sum over ordered pairs."""

    accepts: ClassVar[tuple[Trait, ...]] = ("pair", "ranked")

    beta: Positive = 0.1
    sft_weight: NonNegative = 0.0
    sft_reduction: Reduction = "token_mean"

    def reward(self, answers: Answers) -> Tensor:
        """Return each answer's implicit reward, which the `rewards/*` metrics report."""
        return self.beta * (answers.logratio if self.needs_reference else answers.logp)

    def rewards(self, chosen: Answers, rejected: Answers) -> tuple[Tensor, Tensor]:
        """Return the rewards of the chosen and of the rejected answers."""
        return self.reward(chosen), self.reward(rejected)

    def reward_margin(self, chosen: Answers, rejected: Answers) -> Tensor:
        """Return the chosen answer's reward minus the rejected one's, for each pair."""
        return torch.sub(*self.rewards(chosen, rejected))

    def idle(self) -> dict[str, str]:
        """Return the parameters without effect, which include `sft_reduction` if `sft_weight` is 0."""
        unused = {} if self.sft_weight else {"sft_reduction": "it needs sft_weight above 0"}
        return super().idle() | unused

    def _pairs(self, scores: Scores) -> Pairs:
        pairing = Pairing.of(scores.examples)
        chosen = pick_answers(scores, pairing.chosen, rewards=self.needs_rewards)
        rejected = pick_answers(scores, pairing.rejected, rewards=self.needs_rewards)
        return Pairs(scores, pairing, chosen, rejected)

    @abstractmethod
    def _pair_losses(self, probed: Scores | None) -> Callable[[Pairs], Losses]:
        """Return a function that computes each pair's loss, with the batch's statistics taken from `probed`."""

    def _reweighted(self, losses: Tensor, pairs: Pairs, totals: Totals) -> Tensor:
        return losses

    def _shares(self, batch: Sequence[Example]) -> Callable[[Pairs], NDArray[np.float64]]:
        """Return a function that gives each pair's weight as a fraction of an example. They sum to the batch's size."""
        return lambda pairs: pairs.pairing.share

    def begin(self, batch: Sequence[Example], probed: Scores | None) -> PackLoss:
        """Return a function that computes a pack's share of the mean pair loss, plus any SFT term."""
        pair_losses, shares = self._pair_losses(probed), self._shares(batch)
        sft_count = nll_count(batch, self.sft_reduction) if self.sft_weight else 0

        def pack_loss(scores: Scores, totals: Totals) -> Tensor:
            pairs = self._pairs(scores)
            losses, metrics = split_losses(pair_losses(pairs), len(pairs.pairing.share), "pair")
            with torch.no_grad():
                self._add_metrics(pairs, totals)
            add_means(totals, metrics, pairs.pairing.share, scores.logps)
            weights = np.array([example.weight for example in scores.examples])[pairs.pairing.example]
            factors = floats(weights * shares(pairs), scores.logps)
            preference = (factors * self._reweighted(losses, pairs, totals)).sum()
            if not self.sft_weight:
                return preference / len(batch)
            nll = nll_sum(scores, self.sft_reduction)
            totals.add("preference_loss", preference, len(scores.examples))
            totals.add("sft_loss", nll, nll_count(scores.examples, self.sft_reduction))
            return preference / len(batch) + self.sft_weight * nll / sft_count

        return pack_loss

    def _add_metrics(self, pairs: Pairs, totals: Totals) -> None:
        rewards = self.rewards(pairs.chosen, pairs.rejected)
        add_pair_rewards(totals, *rewards, pairs.pairing)
        # An answer counts once in the spread, however many pairs it is in.
        selected = np.concatenate([pairs.pairing.chosen, pairs.pairing.rejected])
        add_reward_spread(totals, torch.cat(rewards), 1 / np.bincount(selected)[selected])
        add_likelihoods(totals, pairs.scores, pairs.pairing)


class PairObjective(Pairwise):
    """The base of an objective on pairs and ranked lists. Annotated attributes are its parameters.

    It has `beta`, `sft_weight` and `sft_reduction` already. Set `needs_reference = False` to run without
    a reference, and `needs_rewards = True` to read the data's rewards.
    """

    @abstractmethod
    def loss(self, chosen: Answers, rejected: Answers) -> Losses:
        """Return one loss for each pair, or a tuple of that and a dict of metrics with one value for each pair."""

    def _pair_losses(self, probed: Scores | None) -> Callable[[Pairs], Losses]:
        return lambda pairs: self.loss(pairs.chosen, pairs.rejected)

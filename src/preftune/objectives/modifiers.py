"""Options that several pair objectives share. An objective takes one by inheriting its class."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from preftune.core.tensors import Tensor
from preftune.core.types import Needs, Scores, Totals
from preftune.objectives.answers import Answers, answer_lengths, token_sums
from preftune.objectives.functional import box_cox, softplus
from preftune.objectives.metrics import add_means
from preftune.objectives.pairwise import PairObjective, Pairs, Pairwise
from preftune.objectives.term import NonNegative


class TailDiscount(Pairwise):
    """The LD-DPO option, which weights an answer's tokens beyond the other answer's length by `ld_alpha`."""

    ld_alpha: Annotated[NonNegative, Field(le=1)] = 1.0

    def needs(self) -> Needs:
        """Ask the scorer for the reference's log-probability at each token too, unless `ld_alpha` is 1."""
        return replace(super().needs(), reference_tokens=self.ld_alpha != 1)

    def settings_objection(self, *, batch_size: int, reference_from_data: bool) -> str | None:
        """Return why the settings do not suit, or None. `ld_alpha` cannot use a reference from the data."""
        if reference_from_data and self.ld_alpha != 1:
            return (
                "with ld_alpha needs the reference for each token, and reference.mode=data has one sum for "
                "each answer. Use reference.mode=auto, or remove ld_alpha"
            )
        return super().settings_objection(batch_size=batch_size, reference_from_data=reference_from_data)

    def _pairs(self, scores: Scores) -> Pairs:
        pairs = super()._pairs(scores)
        if self.ld_alpha == 1:
            return pairs
        lengths = answer_lengths(scores.examples)
        common = np.minimum(lengths[pairs.pairing.chosen], lengths[pairs.pairing.rejected])

        def discounted(answers: Answers, selected: NDArray[np.int64]) -> Answers:
            assert scores.ref_token_logps is not None
            tail = token_sums(scores.token_logps, lengths, selected, common)
            ref_tail = token_sums(scores.ref_token_logps, lengths, selected, common)
            cut = 1 - self.ld_alpha
            return Answers(answers.logp - cut * tail, answers.length, answers.ref_logp - cut * ref_tail)

        return replace(
            pairs,
            chosen=discounted(pairs.chosen, pairs.pairing.chosen),
            rejected=discounted(pairs.rejected, pairs.pairing.rejected),
        )


class PolicyWeighting(Pairwise):
    """The WPO option, which weights a pair by how likely the policy is to write both answers."""

    wpo: bool = False

    def needs(self) -> Needs:
        """Ask the scorer for `log_sum_sq` too, if `wpo` is on."""
        return replace(super().needs(), log_sum_sq=self.wpo)

    def _reweighted(self, losses: Tensor, pairs: Pairs, totals: Totals) -> Tensor:
        if not self.wpo:
            return losses
        scores, pairing = pairs.scores, pairs.pairing
        assert scores.log_sum_sq is not None
        aligned, lengths = (scores.token_logps - scores.log_sum_sq).detach(), answer_lengths(scores.examples)
        chosen = token_sums(aligned, lengths, pairing.chosen) / pairs.chosen.length
        rejected = token_sums(aligned, lengths, pairing.rejected) / pairs.rejected.length
        weights = (chosen + rejected).exp()
        add_means(totals, {"wpo_weight": weights}, pairing.share, weights)
        return weights * losses


class LengthAverage(Pairwise):
    """The option to divide each reward by its answer's length."""

    length_average: bool = False

    def averaged(self, values: Tensor, answers: Answers) -> Tensor:
        """Return `values`, divided by the answers' lengths if `length_average` is on."""
        return values / answers.length if self.length_average else values

    def score(self, answers: Answers) -> Tensor:
        """Return the reward before it is multiplied by beta."""
        return self.averaged(answers.logratio, answers)

    def reward(self, answers: Answers) -> Tensor:
        """Return each answer's implicit reward: beta times its score."""
        return self.beta * self.score(answers)


class MarginObjective(LengthAverage, TailDiscount, PolicyWeighting, PairObjective):
    """A loss on the margin alone, which can therefore take any f-divergence and every other modifier."""

    f_divergence: Literal["reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"] = "reverse_kl"
    f_alpha: float = 0.5

    def idle(self) -> dict[str, str]:
        """Return the parameters without effect, which include `f_alpha` unless the alpha-divergence is used."""
        if self.f_divergence == "alpha_divergence":
            return super().idle()
        return super().idle() | {"f_alpha": "it needs f_divergence=alpha_divergence"}

    def score(self, answers: Answers) -> Tensor:
        """Return the reward before it is multiplied by beta: the log-ratio, transformed for `f_divergence`."""
        if self.f_divergence == "js_divergence":
            return self.averaged(math.log(2) - softplus(-answers.logratio), answers)
        alpha = {"reverse_kl": 1.0, "forward_kl": 0.0, "alpha_divergence": self.f_alpha}[self.f_divergence]
        return self.averaged(box_cox(answers.logratio, alpha - 1), answers)

"""The negative log-likelihood of the best answers, alone or beside a preference loss."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from preftune.core.tensors import Tensor
from preftune.core.types import DataProfile, Example, Scores, Totals
from preftune.objectives.answers import Pairing, answer_lengths, answer_weights, best_answers, floats
from preftune.objectives.metrics import add_likelihoods
from preftune.objectives.term import PackLoss, Term, builtin

Reduction = Literal["token_mean", "sequence_mean", "sequence_sum"]


def nll_count(examples: Sequence[Example], reduction: Reduction) -> int:
    """Return the denominator of the NLL: the number of best answers, or of their tokens for `token_mean`."""
    best = best_answers(examples)
    return int(answer_lengths(examples)[best].sum() if reduction == "token_mean" else best.sum())


def nll_sum(scores: Scores, reduction: Reduction) -> Tensor:
    """Return the numerator of the NLL: the weighted sum of the best answers' negative log-likelihoods."""
    factors = answer_weights(scores.examples) * best_answers(scores.examples)
    if reduction == "sequence_mean":
        factors = np.divide(factors, answer_lengths(scores.examples))
    return -(floats(factors, scores.logps) * scores.logps).sum()


@builtin("sft")
class Sft(Term):
    """The supervised fine-tuning loss: the negative log-likelihood of each example's best answers."""

    accepts = ("single", "pair", "ranked", "labelled")
    needs_reference = False
    logs_rewards = False
    judged_by = "loss"
    default_lrs = 2e-5, 1e-4

    sft_reduction: Reduction = "token_mean"

    def warnings(self, profile: DataProfile) -> list[str]:
        """Return a warning if every answer is undesirable, which leaves nothing to learn from."""
        if profile.counts.get("undesirable") == profile.size:
            return ["learns from desirable answers alone, and the data has none. Its loss will stay 0."]
        return []

    def begin(self, batch: Sequence[Example], probed: Scores | None) -> PackLoss:
        """Return a function that computes a pack's share of the batch's mean negative log-likelihood."""
        count = max(nll_count(batch, self.sft_reduction), 1)

        def pack_loss(scores: Scores, totals: Totals) -> Tensor:
            add_likelihoods(totals, scores, Pairing.of(scores.examples))
            return nll_sum(scores, self.sft_reduction) / count

        return pack_loss

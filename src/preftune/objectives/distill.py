"""Distillation: the divergence between the student's and a teacher's whole distributions, at each scored token."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from pydantic import Field

from preftune.core.tensors import Tensor
from preftune.core.types import Divergence, Example, Needs, Scores, Totals
from preftune.objectives.answers import answer_lengths, answer_weights, floats
from preftune.objectives.metrics import add_means
from preftune.objectives.term import PackLoss, Positive, Term, builtin


@builtin("distill")
class Distill(Term):
    """The distillation loss: the mean divergence from the teacher over the batch's scored tokens.

    The scorer computes the divergences, a chunk of logits at a time.
    """

    accepts = ("single", "pair", "ranked", "labelled")
    needs_reference = False
    logs_rewards = False
    beta_restrains = False
    judged_by = "loss"
    default_lrs = 1e-6, 1e-5  # the first is TRL's. Five times as much harmed SmolLM2-135M

    beta: float = Field(default=1.0, ge=0, le=1)
    temperature: Positive = 1.0
    on_policy: bool = False

    def needs(self) -> Needs:
        """Ask the scorer for the divergence at each token, and for no reference."""
        return Needs(reference=False, divergence=Divergence(self.beta, self.temperature), logp_gradient=False)

    def begin(self, batch: Sequence[Example], probed: Scores | None) -> PackLoss:
        """Return a function that sums a pack's divergences and divides by the batch's number of scored tokens."""
        count = max(int(answer_lengths(batch).sum()), 1)

        def pack_loss(scores: Scores, totals: Totals) -> Tensor:
            divergences = scores.divergences
            assert divergences is not None, "the answers carry no teacher's outputs"
            weights = np.repeat(answer_weights(scores.examples), answer_lengths(scores.examples))
            add_means(totals, {"divergence": divergences}, np.ones(len(weights)), divergences)
            return (floats(weights, divergences) * divergences).sum() / count

        return pack_loss

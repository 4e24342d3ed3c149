"""The listwise objective."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from preftune.core.tensors import Tensor, torch
from preftune.core.types import Example, Scores, Totals
from preftune.objectives.answers import Pairing, answer_weights, floats, indices
from preftune.objectives.metrics import add_likelihoods, add_pair_rewards
from preftune.objectives.term import PackLoss, Positive, Term, builtin


@builtin("plackett_luce")
class PlackettLuce(Term):
    """The Plackett-Luce loss, which trains each answer to beat all those ranked strictly below it."""

    accepts = ("pair", "ranked")

    beta: Positive = 0.1
    length_average: bool = False

    def begin(self, batch: Sequence[Example], probed: Scores | None) -> PackLoss:
        """Return a function that computes a pack's share of the batch's mean listwise loss."""

        def pack_loss(scores: Scores, totals: Totals) -> Tensor:
            assert scores.ref_logps is not None
            rewards = self.beta * (scores.logps - scores.ref_logps)
            if self.length_average:
                rewards = rewards / scores.lengths
            pairing = Pairing.of(scores.examples)
            chosen, rejected = indices(pairing.chosen, rewards), indices(pairing.rejected, rewards)
            add_pair_rewards(totals, rewards[chosen], rewards[rejected], pairing)
            add_likelihoods(totals, scores, pairing)

            # An answer's loss is log(1 + sum of exp(worse reward - its reward)), so one log-sum-exp of its row:
            # a 0, then that difference for each worse answer, then -inf as padding.
            columns = 1 + np.arange(len(pairing.chosen)) - np.searchsorted(pairing.chosen, pairing.chosen)
            leads = rewards.new_full((len(rewards), int(columns.max()) + 1), -torch.inf)
            leads[:, 0] = 0
            leads[chosen, indices(columns, rewards)] = rewards[rejected] - rewards[chosen]
            weights = floats(answer_weights(scores.examples), rewards)
            return (weights * leads.logsumexp(dim=1)).sum() / len(batch)

        return pack_loss

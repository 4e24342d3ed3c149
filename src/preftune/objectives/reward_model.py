"""Training a reward model: the Bradley-Terry loss on the scores of a reward head."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from preftune.core.tensors import Tensor
from preftune.core.types import DataProfile, Example, Needs, Scores, Totals
from preftune.objectives.answers import Pairing, floats, indices
from preftune.objectives.functional import softplus
from preftune.objectives.metrics import add_pair_rewards
from preftune.objectives.term import NonNegative, PackLoss, Term, builtin, rows_with


@builtin("reward_model")
class RewardModel(Term):
    """The Bradley-Terry loss for a reward model. A ranked list counts as one example, averaged over its pairs."""

    accepts = ("pair", "ranked")
    needs_reference = False
    judged_by = "scores"
    default_lrs = 1e-5, 1e-4

    center: NonNegative = 0.0

    def needs(self) -> Needs:
        """Ask the scorer for the reward head's scores, and for no reference."""
        return Needs(reference=False, reward_head=True)

    def objection(self, profile: DataProfile) -> str | None:
        """Return why the data does not suit, or None. A `margin` that is not a number is refused too."""
        if profile.counts.get("bad_margin"):
            return f"needs a number in `margin`, and some rows have something else ({rows_with(profile, 'bad_margin')})"
        return super().objection(profile)

    def begin(self, batch: Sequence[Example], probed: Scores | None) -> PackLoss:
        """Return a function that computes a pack's share of the mean loss, with margins and the `center` penalty."""

        def pack_loss(scores: Scores, totals: Totals) -> Tensor:
            pairing, rewards = Pairing.of(scores.examples), scores.logps
            chosen, rejected = rewards[indices(pairing.chosen, rewards)], rewards[indices(pairing.rejected, rewards)]
            add_pair_rewards(totals, chosen, rejected, pairing)
            weights, margins = np.array([(one.weight, one.margin) for one in scores.examples])[pairing.example].T
            losses = softplus(rejected - chosen + floats(margins, rewards)) + self.center * (chosen + rejected) ** 2
            return (floats(weights * pairing.share, rewards) * losses).sum() / len(batch)

        return pack_loss

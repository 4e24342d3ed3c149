"""Objectives on the one token that follows a prompt."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from preftune.core.tensors import Tensor, torch
from preftune.core.types import DataProfile, Example, Needs, Scores, Totals, Trait
from preftune.objectives.answers import Answers, all_answers, answer_weights, floats, indices
from preftune.objectives.dpo import DpoLoss
from preftune.objectives.functional import softplus
from preftune.objectives.metrics import add_means
from preftune.objectives.term import NonNegative, PackLoss, Positive, Term, builtin, rows_with


@builtin("dpo_final_token")
class DpoFinalToken(DpoLoss):
    """DPO on one chosen and one rejected next token."""

    accepts: ClassVar[tuple[Trait, ...]] = ("final_token",)

    def idle(self) -> dict[str, str]:
        """Return the parameters without effect, which always include `sft_reduction`."""
        return super().idle() | {"sft_reduction": "every reduction is the same on one-token answers"}

    def warnings(self, profile: DataProfile) -> list[str]:
        """Return a warning if some rows have several chosen tokens, since only the first is used."""
        if not profile.counts.get("several_chosen"):
            return []
        rows = rows_with(profile, "several_chosen")
        return [f"trains on a row's first chosen token, and some rows have more ({rows}). ftpo uses them all."]

    def loss(self, chosen: Answers, rejected: Answers) -> tuple[Tensor, dict[str, Tensor]]:
        """Return each pair's DPO loss and metrics, adding whether the chosen token is the likelier."""
        losses, metrics = super().loss(chosen, rejected)
        return losses, metrics | {"chosen_win": chosen.logp > rejected.logp}


@builtin("ftpo")
class Ftpo(Term):
    """The FTPO loss, which raises the chosen tokens' logits above the rejected one's.

    Squared-error terms keep every logit near the reference's.
    """

    accepts = ("final_token",)
    logs_rewards = False

    clip_epsilon_logits: Positive = 2.0
    lambda_mse: NonNegative = 0.4
    lambda_mse_target: NonNegative = 0.05
    tau_mse_target: NonNegative = 0.5

    def needs(self) -> Needs:
        """Ask the scorer for the policy's and the reference's logits after each prompt."""
        return Needs(logits=True)

    def idle(self) -> dict[str, str]:
        """Return `tau_mse_target` as without effect if `lambda_mse_target` is 0."""
        return {} if self.lambda_mse_target else {"tau_mse_target": "it needs lambda_mse_target above 0"}

    def settings_objection(self, *, batch_size: int, reference_from_data: bool) -> str | None:
        """Return an objection if the reference comes from the data, which holds no logits."""
        if reference_from_data:
            return (
                "needs the reference's whole row of logits, which reference.mode=data cannot supply. Use "
                "reference.mode=auto, or dpo_final_token"
            )
        return None

    def begin(self, batch: Sequence[Example], probed: Scores | None) -> PackLoss:
        """Return a function that computes a pack's share of the margin loss and the two squared-error terms."""
        batch_targets = len(all_answers(batch))

        def pack_loss(scores: Scores, totals: Totals) -> Tensor:
            assert scores.logits is not None
            assert scores.ref_logits is not None
            examples, logits, width = scores.examples, scores.logits, scores.logits.shape[1]
            answers, weights = all_answers(examples), answer_weights(examples)
            rows = np.repeat(np.arange(len(examples)), [len(example.answers) for example in examples])
            is_chosen = np.array([answer.rank == 0 for answer in answers])
            targets = indices(rows * width + [int(answer.tokens[0]) for answer in answers], logits)

            target_logits = logits.flatten()[targets]
            chosen, chosen_rows = np.flatnonzero(is_chosen), rows[is_chosen]
            rejected = np.flatnonzero(~is_chosen)[chosen_rows]
            margins = target_logits[indices(chosen, logits)] - target_logits[indices(rejected, logits)]
            shares = 1 / np.bincount(chosen_rows)[chosen_rows]
            losses = self._margin_losses(margins, shares, totals)
            preference = (floats(weights[chosen] * shares, logits) * losses).sum()

            drift = (logits - scores.ref_logits).flatten()
            row_drift = drift.index_fill(0, targets, 0).view_as(logits).square().sum(dim=1)
            other = (floats([example.weight for example in examples], logits) * row_drift).sum()
            excess = torch.relu(drift[targets].abs() - self.tau_mse_target)
            target = (floats(weights, logits) * excess.square()).sum()

            totals.add("preference_loss", preference, len(examples))
            totals.add("ftpo/mse", other, len(examples) * width - len(answers))
            totals.add("ftpo/mse_target", target, len(answers))
            return (
                preference / len(batch)
                + self.lambda_mse * other / max(len(batch) * width - batch_targets, 1)
                + self.lambda_mse_target * target / batch_targets
            )

        return pack_loss

    def _margin_losses(self, margins: Tensor, shares: np.ndarray, totals: Totals) -> Tensor:
        shortfall = self.clip_epsilon_logits - margins
        active = (shortfall / self.clip_epsilon_logits).clamp(0, 1)  # the gradient flows through this too
        add_means(totals, {"chosen_win": margins > 0}, shares, margins)
        per_token = {"ftpo/margin": margins, "ftpo/margin_win": shortfall <= 0, "ftpo/active_weight": active}
        add_means(totals, per_token, np.ones(len(shares)), margins)
        return active * softplus(shortfall)

"""One policy-gradient loss on the model's own answers. GRPO, Dr. GRPO, GSPO, RLOO and CISPO are presets of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from preftune.core.tensors import Tensor, torch
from preftune.core.types import Answer, DataProfile, Example, Needs, Scores, Totals
from preftune.objectives.answers import all_answers, answer_lengths, answer_weights, floats, indices
from preftune.objectives.metrics import add_means
from preftune.objectives.term import PRESETS, NonNegative, PackLoss, Positive, Term, builtin

_STD_FLOOR = 1e-4
_MOST_CORRECTION = 2.0  # the cap on a token's probability under the trainer divided by that under the server

_PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dr_grpo": {"reduction": "constant", "scale_rewards": "none"},
    "gspo": {"ratio": "sequence", "reduction": "sequence_mean", "epsilon": 3e-4, "epsilon_high": 4e-4},
    "rloo": {
        "ratio": "product",
        "reduction": "sequence_mean",
        "baseline": "leave_one_out",
        "scale_rewards": "none",
        "kl_in_reward": True,
    },
    "cispo": {"clip": "weight", "epsilon_high": 5.0},
}
PRESETS.update(_PRESETS)


@builtin(*_PRESETS)
class PolicyGradient(Term):
    """The clipped policy-gradient loss on sampled answers.

    Advantages are computed before the batch is packed, so the loss is a sum over answers and a group may be split
    across packs.
    """

    accepts = ()
    logs_rewards = False
    default_lrs = 1e-6, 1e-5

    beta: NonNegative = 0.0
    num_iterations: int = Field(default=1, gt=0)
    epsilon: Positive = 0.2
    epsilon_high: Positive | None = None
    scale_rewards: Literal["group", "batch", "none"] = "group"
    baseline: Literal["mean", "leave_one_out"] = "mean"
    reduction: Literal["token_mean", "sequence_mean", "constant"] = "token_mean"
    ratio: Literal["token", "sequence", "product"] = "token"
    clip: Literal["ratio", "weight"] = "ratio"
    kl_in_reward: bool = False
    mask_truncated_completions: bool = False

    def needs(self) -> Needs:
        """Ask the scorer for the reference's log-probability at each token, if `beta` is above 0."""
        return Needs(reference=self.beta > 0, reference_tokens=self.beta > 0)

    def objection(self, profile: DataProfile) -> str | None:
        """Return an objection unless the run samples its own answers."""
        if profile.counts.get("sampled"):
            return None
        return "learns from answers that `preftune train` samples at each step, so it needs --judge"

    def advantages(self, rewards: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the advantages for rewards of shape [groups, answers].

        An answer whose reward is NaN is left out of the baseline, and gets 0.
        """
        known = np.ma.masked_invalid(rewards)
        advantages, count = known - known.mean(1, keepdims=True), known.count(1, keepdims=True)
        if self.baseline == "leave_one_out":
            advantages = advantages * count / np.maximum(count - 1, 1)
        if self.scale_rewards != "none":
            spread = known.std(1 if self.scale_rewards == "group" else None, ddof=1, keepdims=True)
            advantages = advantages / (np.ma.filled(spread, 0) + _STD_FLOOR)
        # Rounding in the mean must not give equal rewards an advantage.
        return np.asarray(np.ma.filled(advantages * (known.ptp(1, keepdims=True) > 0), 0.0))

    def has_gradient(self, example: Example) -> bool:
        """Return whether any unmasked answer of the example has a nonzero advantage or a KL term in the loss."""
        has_kl = self.beta > 0 and not self.kl_in_reward
        return any(self._counts(answer) and (answer.advantage or has_kl) for answer in example.answers)

    def _counts(self, answer: Answer) -> bool:
        return answer.ended or not self.mask_truncated_completions

    def begin(self, batch: Sequence[Example], probed: Scores | None) -> PackLoss:
        """Return a function that sums a pack's token losses and divides by the batch's count for `reduction`."""
        every = all_answers(batch)
        divisor = {
            "token_mean": sum(answer.length for answer in every if self._counts(answer)),
            "sequence_mean": len(every),
            "constant": sum(answer.max_tokens for answer in every),
        }[self.reduction]

        def pack_loss(scores: Scores, totals: Totals) -> Tensor:
            lengths = answer_lengths(scores.examples)
            counted = np.array(list(map(self._counts, all_answers(scores.examples))))
            factors = counted * answer_weights(scores.examples) / max(divisor, 1)
            if self.reduction == "sequence_mean":
                factors = factors / lengths
            losses, metrics = self._token_losses(scores, lengths)
            add_means(totals, metrics, np.repeat(counted, lengths), losses)
            return (floats(np.repeat(factors, lengths), losses) * losses).sum()

        return pack_loss

    def _token_losses(self, scores: Scores, lengths: NDArray[np.int64]) -> tuple[Tensor, dict[str, Tensor]]:
        answers, logps, metrics = all_answers(scores.examples), scores.token_logps, {}
        advantages = floats(np.repeat([answer.advantage for answer in answers], lengths), logps)
        old = _per_token([answer.old_logps for answer in answers], logps)
        old = logps.detach() if old is None else old
        log_ratio = logps - old
        if self.ratio != "token":
            owners = indices(np.repeat(np.arange(len(lengths)), lengths), logps)
            sums = logps.new_zeros(len(lengths)).index_add(0, owners, log_ratio)
            log_ratio = (sums / scores.lengths if self.ratio == "sequence" else sums)[owners]
        ratio, high = log_ratio.exp(), self.epsilon_high or self.epsilon
        if self.clip == "weight":
            losses, clipped = -ratio.detach().clamp(max=high) * advantages * logps, ratio > high
        else:
            bounded = ratio.clamp(1 - self.epsilon, 1 + high) * advantages
            losses, clipped = -torch.minimum(ratio * advantages, bounded), bounded < ratio * advantages
        metrics["clip_ratio"] = clipped
        if (served := _per_token([answer.server_logps for answer in answers], logps)) is not None:
            losses = losses * (old - served).exp().clamp(max=_MOST_CORRECTION)
            metrics["sampling/logp_gap"] = (old - served).abs()
        if scores.ref_token_logps is not None:
            gap = scores.ref_token_logps - logps
            # Weighted by the ratio, the estimate has the gradient of the true divergence.
            metrics["kl"] = (gap.exp() - gap - 1) * (logps - old).exp()
            losses = losses if self.kl_in_reward else losses + self.beta * metrics["kl"]
        return losses, metrics


def _per_token(values: Sequence[NDArray[np.float32] | None], like: Tensor) -> Tensor | None:
    given = [one for one in values if one is not None]
    return floats(np.concatenate(given), like) if given else None

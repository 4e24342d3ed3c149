"""The metrics that objectives share, kept as sums and counts."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from preftune.core.errors import InputError
from preftune.core.tensors import Tensor, torch
from preftune.core.types import Scores, Totals
from preftune.objectives.answers import Pairing, all_answers, answer_lengths, best_answers, floats, indices

# What a `loss` method returns: one loss for each pair or answer, alone or with metrics of the same shape.
Losses = Tensor | tuple[Tensor, Mapping[str, Tensor]]

_MEAN_SQUARE = "rewards/mean_square"
# An objective's own metric under one of these names would be averaged into the standard one, or lost.
_RESERVED = {
    *("loss", "tokens", "step", "split", "epoch", "examples", "lr", "grad_norm", "step_time", "tokens_computed"),
    *("token_accuracy", "preference_loss", "sft_loss", _MEAN_SQUARE),
    *(f"rewards/{name}" for name in ("chosen", "rejected", "margins", "accuracies", "mean", "std")),
    *(f"logps/{name}" for name in ("chosen", "rejected", "accuracies")),
}


def add_means(totals: Totals, values: Mapping[str, Tensor], shares: ArrayLike, like: Tensor) -> None:
    """Add each named tensor to its running mean in `totals`, with its elements weighted by `shares`."""
    counted, count = floats(shares, like), float(np.sum(shares))
    for name, value in values.items():
        totals.add(name, (value.detach() * counted).sum(), count)


def add_pair_rewards(totals: Totals, chosen: Tensor, rejected: Tensor, pairing: Pairing) -> None:
    """Add `rewards/chosen`, `rewards/rejected` and `rewards/accuracies` to `totals`."""
    values = {"rewards/chosen": chosen, "rewards/rejected": rejected, "rewards/accuracies": chosen > rejected}
    add_means(totals, values, pairing.share, chosen)


def add_reward_spread(totals: Totals, rewards: Tensor, shares: ArrayLike) -> None:
    """Add the rewards' mean and mean square to `totals`, from which `finished` computes `rewards/std`."""
    add_means(totals, {"rewards/mean": rewards, _MEAN_SQUARE: rewards.detach() ** 2}, shares, rewards)


def add_likelihoods(totals: Totals, scores: Scores, pairing: Pairing) -> None:
    """Add `logps/*` and `token_accuracy` to `totals`, for any kind of example."""
    logps = scores.logps.detach()
    if len(pairing.share):
        chosen, rejected = logps[indices(pairing.chosen, logps)], logps[indices(pairing.rejected, logps)]
        values = {"logps/chosen": chosen, "logps/rejected": rejected, "logps/accuracies": chosen > rejected}
        add_means(totals, values, pairing.share, logps)
    best = best_answers(scores.examples)
    unranked = np.array([answer.rank is None for answer in all_answers(scores.examples)])
    if unranked.any():
        add_means(totals, {"logps/chosen": logps}, unranked & best, logps)
        add_means(totals, {"logps/rejected": logps}, unranked & ~best, logps)
    best_tokens = np.repeat(best, answer_lengths(scores.examples))
    add_means(totals, {"token_accuracy": scores.token_correct}, best_tokens, logps)


def split_losses(returned: Losses, count: int, unit: str) -> tuple[Tensor, Mapping[str, Tensor]]:
    """Split what a `loss` method returned into losses and metrics, and check that each has `count` values.

    A loss that was already averaged would depend on the packing, so it raises `InputError`.
    """
    losses, metrics = returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, {})
    if not isinstance(metrics, Mapping):
        raise InputError("The objective must return its losses, or its losses and a dict of metrics.")
    for name in _RESERVED.intersection(metrics):
        raise InputError(f"The objective's metric `{name}` has a name that preftune logs itself. Give it another.")
    for name, value in {"loss": losses, **metrics}.items():
        if not isinstance(value, torch.Tensor) or value.shape != (count,):
            found = f"shape {list(value.shape)}" if isinstance(value, torch.Tensor) else type(value).__name__
            raise InputError(
                f"The objective's `{name}` must be a tensor with one value for each {unit}: expected shape "
                f"[{count}], got {found}. Do not sum or average; preftune does that over the whole batch."
            )
    assert isinstance(losses, torch.Tensor)
    return losses, metrics


def finished(totals: Totals) -> dict[str, float]:
    """Return the final metrics: the means, plus `rewards/margins` and `rewards/std`, which are derived from them."""
    metrics = totals.means()
    if "rewards/chosen" in metrics and "rewards/rejected" in metrics:
        metrics["rewards/margins"] = metrics["rewards/chosen"] - metrics["rewards/rejected"]
    if _MEAN_SQUARE in metrics:
        mean, count = metrics["rewards/mean"], round(float(totals.entries[_MEAN_SQUARE][1]))
        variance = metrics.pop(_MEAN_SQUARE) - mean * mean
        if count > 1:
            metrics["rewards/std"] = math.sqrt(max(variance, 0.0) * count / (count - 1))
    return metrics

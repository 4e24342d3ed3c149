"""A user's function from a rollout and its log-probabilities to a loss, as the loss of a batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from preftune.core.errors import InputError
from preftune.core.types import Needs, Scores, Totals
from preftune.objectives.answers import answer_lengths
from preftune.sampling.rollout import Rollout
from preftune.trainer.inputs import examples_of
from preftune.training.criterion import BatchLoss

OwnLoss = Callable[[Rollout, Tensor], Tensor]


def own_loss(rollouts: Sequence[Rollout], function: OwnLoss) -> BatchLoss:
    """Return the sum of `function` over the rollouts. Being a sum, it does not depend on packs or processes."""
    if not callable(function):
        raise InputError(
            f"loss: expected a function of (rollout, logps), got {function!r}. For a name, use objective=."
        )
    batch, owners = examples_of(rollouts)

    def pack_loss(scores: Scores, totals: Totals) -> Tensor:
        own = [rollout for position in scores.positions for rollout in owners[position]]
        parts = scores.token_logps.split(answer_lengths(scores.examples).tolist())
        losses = [_scalar(function(rollout, logps), logps) for rollout, logps in zip(own, parts, strict=True)]
        loss = torch.stack(losses).sum()
        totals.add("loss", loss, 0)
        totals.add("tokens", len(scores.token_logps), 0)
        return loss

    def report(totals: Totals) -> dict[str, float]:
        return {"loss": float(totals.entries["loss"][0]), "tokens": round(float(totals.entries["tokens"][0]))}

    return BatchLoss(batch, range(len(batch)), Needs(reference=False), pack_loss, report)


def _scalar(value: object, logps: Tensor) -> Tensor:
    """Check what the function returned. A plain 0 leaves the rollout out."""
    if isinstance(value, Tensor) and value.numel() != 1:
        raise InputError(f"loss: it must return one number, and returned the shape {tuple(value.shape)}. Add .sum().")
    if isinstance(value, Tensor) and value.requires_grad:
        return value.reshape(()).to(logps.dtype)
    if isinstance(value, Tensor | int | float) and value == 0:
        return logps[:0].sum()
    raise InputError(
        f"loss: it returned {value!r}, which has no gradient. Return a tensor that is computed from logps, "
        "without .item() or .detach()."
    )

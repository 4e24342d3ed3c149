"""From logits to a token. Each answer has a random stream of its own, so batching never changes it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from preftune.core.types import Filters
from preftune.scoring.kernels.logits import filtered


def choose_tokens(
    logits: Tensor, streams: Sequence[torch.Generator], filters: Filters
) -> tuple[list[int], list[float]]:
    """Each row's token, and the entropy that it was drawn with.

    The argmax of logits plus Gumbel noise is a sample. Two similar models then mostly choose alike.
    """
    if filters.temperature == 0:
        return logits.argmax(1).tolist(), [0.0] * len(logits)
    logits = filtered(logits, filters)
    noise = logits.softmax(1)
    entropies = logits.logsumexp(1) - noise.mul_(logits).nansum(1)
    for row, stream in zip(noise, streams, strict=True):
        row.uniform_(generator=stream)
    return logits.sub_(noise.log_().neg_().log_()).argmax(1).tolist(), entropies.tolist()

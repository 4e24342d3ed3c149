"""From logits to a token. Each answer has a random stream of its own, so batching never changes it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from preftune.core.types import Filters

_USUAL_NUCLEUS = 256  # tokens. Sorting the whole vocabulary would cost more than the model's step


def choose_tokens(logits: Tensor, streams: Sequence[torch.Generator], filters: Filters) -> list[int]:
    """The argmax of logits plus Gumbel noise is a sample. Two similar models then mostly choose alike."""
    if filters.temperature == 0:
        return logits.argmax(1).tolist()
    logits = filtered(logits, filters)
    noise = torch.empty_like(logits)
    for row, stream in zip(noise, streams, strict=True):
        row.uniform_(generator=stream)
    return logits.sub_(noise.log_().neg_().log_()).argmax(1).tolist()


def filtered(logits: Tensor, filters: Filters) -> Tensor:
    """A new tensor: the logits at that temperature, with -inf for what top-p and then min-p leave out."""
    logits = logits.float() / filters.temperature
    if filters.top_p == 1 and filters.min_p == 0:
        return logits
    chances = logits.softmax(1)
    least = filters.min_p * chances.amax(1, keepdim=True)
    if filters.top_p < 1:
        best = chances.topk(min(_USUAL_NUCLEUS, chances.shape[1])).values
        if bool((best.sum(1) < filters.top_p).any()):
            best = chances.sort(descending=True).values
        last = (best.cumsum(1) < filters.top_p).sum(1, keepdim=True).clamp(max=best.shape[1] - 1)
        least = least.maximum(best.gather(1, last))
    return logits.masked_fill_(chances < least, -torch.inf)

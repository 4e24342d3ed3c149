"""From logits to a token. Each answer has a random stream of its own, so batching never changes it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from preftune.core.tensors import on_device
from preftune.core.types import Filters
from preftune.scoring.kernels.logits import filtered

_BLOCK = 256  # tokens


def choose_tokens(
    logits: Tensor, streams: Sequence[np.random.Generator], filters: Filters
) -> tuple[list[int], list[float]]:
    """Sample a token for each row, and return the tokens with the entropies of their distributions.

    It takes the argmax of the probabilities over exponential noise (the Gumbel trick), so two similar models mostly
    choose alike. It picks a block of tokens first and then one within it, so that the host need draw little noise.
    """
    if filters.temperature == 0:
        return logits.argmax(1).tolist(), [0.0] * len(logits)
    logps = filtered(logits, filters).log_softmax(1)
    chances = logps.exp()
    entropies = -logps.mul_(chances).nansum(1)
    del logps
    blocks = F.pad(chances, (0, -chances.shape[1] % _BLOCK)).unflatten(1, (-1, _BLOCK))
    drawn = np.stack([stream.standard_exponential(blocks.shape[1] + _BLOCK) for stream in streams])
    noise = on_device(drawn.astype(np.float32), logits.device)
    block = (blocks.sum(2) / noise[:, _BLOCK:]).argmax(1)
    within = (blocks[torch.arange(len(block), device=block.device), block] / noise[:, :_BLOCK]).argmax(1)
    return (block * _BLOCK + within).tolist(), entropies.tolist()

"""Tree attention in which an image's tokens also see those after them in the same image."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from preftune.core.tensors import on_device
from preftune.scoring.kernels.attention.segments import attend_with_mask
from preftune.scoring.tree import Indices, Tree


def attend_both_ways(
    attend: Callable[..., Tensor],
    images: Sequence[Indices],
    only_windowed: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    tree: Tree,
    **options: Any,
) -> Tensor:
    """Compute attention with `attend`, and then recompute each image's rows with the whole image visible."""
    output, window = attend(query, key, value, tree, **options), options["window"]
    if only_windowed and window is None:
        return output
    query, key, value, parts = query.to(output.dtype), key.to(output.dtype), value.to(output.dtype), []
    for slots in images:
        path = np.flatnonzero(tree.ends[: slots[-1] + 1] > slots[-1])
        depths, index = torch.arange(len(path), device=query.device), on_device(path, query.device)
        first_seen = 0 * depths[-len(slots) :] if window is None else window.first_seen(depths[-len(slots) :])
        own = query[:, :, slots[0] : slots[-1] + 1], key.index_select(2, index), value.index_select(2, index)
        mask = depths >= first_seen[:, None]
        parts.append(attend_with_mask(*own, mask, options["scale"], options["softcap"], options["sinks"]))
    return output.index_copy(1, on_device(np.concatenate(images), query.device), torch.cat(parts, 1))

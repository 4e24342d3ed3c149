"""Tree attention with one SDPA call for each segment. It serves any device and every attention variant."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from preftune.core.tensors import on_device
from preftune.scoring.kernels.attention.options import AttentionOptions, Window
from preftune.scoring.tree import Tree


def attend_by_segments(query: Tensor, key: Tensor, value: Tensor, tree: Tree, options: AttentionOptions) -> Tensor:
    """Compute tree attention with one call for each segment, on a copy of the keys along its path."""
    scale, window, softcap, sinks = options
    sizes = [segment.stop - segment.start for segment in tree.segments]
    if ("segments", window) not in tree.cache:
        firsts = [
            0 if window is None else int(window.first_seen(tree.positions[segment.start])) for segment in tree.segments
        ]
        paths = [segment.path[first:] for segment, first in zip(tree.segments, firsts, strict=True)]
        tree.cache["segments", window] = on_device(np.concatenate(paths), key.device), [*map(len, paths)]
    index, path_sizes = tree.cache["segments", window]

    # One gather and one split: a slice for each segment would cost a whole row of zeros in backward.
    groups = query.shape[1] // key.shape[1]
    keys = key.index_select(2, index).repeat_interleave(groups, 1).split(path_sizes, 2)
    values = value.index_select(2, index).repeat_interleave(groups, 1).split(path_sizes, 2)
    outputs = []
    for q, k, v in zip(query.split(sizes, 2), keys, values, strict=True):
        if softcap is not None or sinks is not None:
            output = _attend_eagerly(q, k, v, _mask(q, k, window), scale, softcap, sinks)
        elif window is None and q.shape[2] == k.shape[2]:
            output = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
        else:
            output = F.scaled_dot_product_attention(q, k, v, attn_mask=_mask(q, k, window), scale=scale)
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, 1)


def attend_densely(
    query: Tensor, key: Tensor, value: Tensor, tables: list[Tensor], options: AttentionOptions
) -> Tensor:
    """Attend under one dense mask. Compiled blocks use this on a CPU, where FlexAttention has no backward."""
    scale, _, softcap, sinks = options
    queries, keys = (torch.arange(x.shape[2], device=query.device) for x in (query, key))
    firsts, starts, ends, rows = tables[0][queries][:, None], tables[1][keys], tables[2][keys], queries[:, None]
    mask = (firsts <= keys) & (starts <= rows) & (rows < ends)
    return attend_with_mask(query, key, value, mask, scale, softcap, sinks)


def attend_with_mask(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Compute attention under an explicit boolean mask, and return [1, tokens, heads, width]."""
    groups, scale = query.shape[1] // key.shape[1], query.shape[-1] ** -0.5 if scale is None else scale
    key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    if softcap is None and sinks is None:
        return F.scaled_dot_product_attention(query, key, value, attn_mask=mask, scale=scale).transpose(1, 2)
    return _attend_eagerly(query, key, value, mask, scale, softcap, sinks).transpose(1, 2)


def _mask(query: Tensor, key: Tensor, window: Window | None) -> Tensor:
    """Return the causal mask for queries that are the last of the keys. Chunked keys must begin with a chunk."""
    keys = torch.arange(key.shape[2], device=query.device)
    queries = keys[-query.shape[2] :, None]
    return keys <= queries if window is None else (keys <= queries) & (keys >= window.first_seen(queries))


def _attend_eagerly(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    scores = (q @ k.mT).float() * scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~mask, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], -1)
    return scores.softmax(-1)[..., : k.shape[2]].to(v.dtype) @ v

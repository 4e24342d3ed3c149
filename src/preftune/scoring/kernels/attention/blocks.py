"""Tree attention on a CPU, with no copy of keys or values and no work on masked blocks.

In depth-first order a token's descendants are contiguous, so the mask is a few tiles on the diagonal and
some full rectangles below it. Each is one call of the fused kernel; their log-sum-exps merge the results.
"""

from __future__ import annotations

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from preftune.models.private.torch import cpu_attention, cpu_attention_backward
from preftune.scoring.tree import Tree

# Segments this short are cheaper under one explicit mask than in calls of their own.
TILE_TOKENS = 96
# The kernel computes most of a causal tile's masked half, so longer segments are cut up.
CAUSAL_TOKENS = 192


class Block(NamedTuple):
    """One call of the fused kernel: a range of queries, and a range of keys."""

    queries: slice
    keys: slice
    causal: bool = False
    mask: Tensor | None = None
    diagonal: bool = False


def attend_by_blocks(query: Tensor, key: Tensor, value: Tensor, tree: Tree, scale: float) -> Tensor:
    """Compute tree attention with torch's fused CPU kernel, one call for each block of the mask."""
    if ("blocks", query.dtype) not in tree.cache:
        tree.cache["blocks", query.dtype] = split_into_blocks(tree, query.dtype)
    # The kernel reads the last dimension as contiguous without checking.
    query, key, value = (x if x.stride(-1) == 1 else x.contiguous() for x in (query, key, value))
    return _BlockAttention.apply(query, key, value, tree.cache["blocks", query.dtype], scale)


def tile_borders(tree: Tree, longest: int) -> list[int]:
    """Return where to cut the row into tiles: short segments together, and long ones in pieces of at most `longest`."""
    borders = [0]
    for segment in tree.segments:
        if segment.start > borders[-1] and segment.stop - borders[-1] > TILE_TOKENS:
            borders.append(segment.start)
        size = segment.stop - segment.start
        pieces = -(-size // longest)
        borders += [segment.start + size * piece // pieces for piece in range(1, pieces)]
    return [*borders, len(tree)]


def split_into_blocks(tree: Tree, dtype: torch.dtype) -> list[Block]:
    """Return blocks that cover each visible pair once: first the diagonal's tiles, then the rectangles."""
    tiles, rectangles, before = [], [], tree.carried_count
    for start, stop in pairwise(tile_borders(tree, CAUSAL_TOKENS)):
        ends, rows, keys = tree.ends[start:stop], slice(start, stop), slice(before + start, before + stop)
        if ends.min() >= stop:
            tiles.append(Block(rows, keys, causal=True, diagonal=True))
        else:
            mask = torch.from_numpy(np.where(tree.visible(start, stop), 0.0, -np.inf)).to(dtype)
            tiles.append(Block(rows, keys, mask=mask, diagonal=True))
        for first, last in pairwise([0, *(np.flatnonzero(np.diff(ends)) + 1).tolist(), len(ends)]):
            if ends[first] > stop:
                rectangles.append(Block(slice(stop, int(ends[first])), slice(keys.start + first, keys.start + last)))
    changes = np.flatnonzero(np.diff(tree.carried).any(0)) + 1
    for first, last in pairwise([0, *changes.tolist(), before] if before else []):
        start, stop = tree.carried[:, first].tolist()
        if start < stop:
            rectangles.append(Block(slice(start, stop), slice(first, last)))
    return tiles + rectangles


class _BlockAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: list[Block], scale: float) -> Tensor:
        _, heads, tokens, width = query.shape
        wide = torch.promote_types(query.dtype, torch.float32)
        output = query.new_empty((1, tokens, heads, width), dtype=wide)
        lse = query.new_empty((1, tokens, heads), dtype=wide)
        for rows, keys, causal, mask, diagonal in blocks:
            inputs = query[:, :, rows], key[:, :, keys], value[:, :, keys]
            part, part_lse = (
                x.transpose(1, 2) for x in cpu_attention(*inputs, 0.0, causal, attn_mask=mask, scale=scale)
            )
            if diagonal:
                output[:, rows], lse[:, rows] = part, part_lse
            else:
                output[:, rows].lerp_(part.to(wide), torch.sigmoid(part_lse - lse[:, rows])[..., None])
                lse[:, rows] = torch.logaddexp(lse[:, rows], part_lse)
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, lse)
        ctx.blocks, ctx.scale = blocks, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        # Given the merged output and log-sum-exp, a block's backward is its exact share of the gradient.
        query, key, value, output, lse = ctx.saved_tensors
        grad, output, lse = grad.contiguous().transpose(1, 2), output.transpose(1, 2), lse.transpose(1, 2)
        totals = [torch.zeros_like(x, dtype=lse.dtype) for x in (query, key, value)]
        for rows, keys, causal, mask, _ in ctx.blocks:
            inputs = query[:, :, rows], key[:, :, keys], value[:, :, keys]
            merged = output[:, :, rows], lse[:, :, rows]
            parts = cpu_attention_backward(
                grad[:, :, rows], *inputs, *merged, 0.0, causal, attn_mask=mask, scale=ctx.scale
            )
            for total, span, part in zip(totals, (rows, keys, keys), parts, strict=True):
                total[:, :, span] += part
        grad_query, grad_key, grad_value = (total.to(query.dtype) for total in totals)
        return grad_query, grad_key, grad_value, None, None

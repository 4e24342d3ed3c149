"""Tree attention on a CPU from oneDNN's matrix products, for processors on which those beat torch's fused kernel.

The row is cut into chunks of queries. Each takes one softmax over the keys that any of its queries sees.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from preftune.models.private.torch import onednn_linear, softmax_backward_
from preftune.scoring.kernels.attention.blocks import tile_borders
from preftune.scoring.kernels.cpu.matmul import contiguous, onednn_is_faster
from preftune.scoring.tree import Tree

CHUNK_TOKENS = 192  # a longer chunk computes more masked scores, and a shorter one makes slower products
LEAST_SCORES = 20_000  # for one key head. With fewer, a batched product over all heads is faster
LEAST_WIDTH, LEAST_DEPTH = 64, 128  # with narrower heads or shorter sequences, the fused kernel is faster


class Chunk(NamedTuple):
    """Some queries, with the keys that any of them sees."""

    queries: slice
    keys: Tensor
    mask: Tensor  # added to the scores of the last keys. All the queries see the keys before those


def suits_chunks(query: Tensor, tree: Tree) -> bool:
    """Return whether this kernel is the faster one for a pack on this machine."""
    is_large = query.shape[-1] >= LEAST_WIDTH and tree.positions.max() >= LEAST_DEPTH
    return is_large and query.dtype == torch.float32 and onednn_is_faster()


def attend_by_chunks(query: Tensor, key: Tensor, value: Tensor, tree: Tree, scale: float) -> Tensor:
    """Compute tree attention in fp32. Scores exist for one chunk at a time, and are computed again in backward."""
    if "chunks" not in tree.cache:
        tree.cache["chunks"] = split_into_chunks(tree)
    return _ChunkAttention.apply(query, key, value, tree.cache["chunks"], scale)


def split_into_chunks(tree: Tree) -> list[Chunk]:
    """Cut the row into chunks, at the borders of its segments where those are long."""
    starts, ends = np.concatenate([tree.carried, [np.arange(len(tree)), tree.ends]], 1)
    chunks = []
    for start, stop in pairwise(tile_borders(tree, CHUNK_TOKENS)):
        keys, queries = np.flatnonzero((starts < stop) & (start < ends)), np.arange(start, stop)[:, None]
        hidden = (start < starts[keys]) | (ends[keys] < stop)
        masked = keys[hidden.argmax() :] if hidden.any() else keys[:0]
        mask = np.where((starts[masked] <= queries) & (queries < ends[masked]), 0, -np.inf).astype(np.float32)
        chunks.append(Chunk(slice(start, stop), torch.from_numpy(keys), torch.from_numpy(mask)))
    return chunks


Product = Callable[[Tensor, Tensor], Tensor]  # left @ right.mT


def _batches(queries: Tensor, keys: Tensor) -> Iterator[tuple[Any, Product]]:
    """Yield the index of the key heads to compute together, with the product to use on them."""
    if queries.shape[1] * keys.shape[1] < LEAST_SCORES:
        yield slice(None), lambda left, right: left @ right.mT
    else:
        yield from ((head, lambda left, right: onednn_linear(contiguous(left), right)) for head in range(len(keys)))


def _by_key_head(rows: Tensor, key_heads: int) -> Tensor:
    """Turn [heads, tokens, width] into [key heads, the tokens of all its query heads, width]."""
    return rows.reshape(key_heads, -1, rows.shape[-1]).contiguous()


def _transposed(matrices: Tensor) -> Tensor:
    return contiguous(matrices.T) if matrices.ndim == 2 else matrices.mT


def _probabilities(product: Product, queries: Tensor, keys: Tensor, mask: Tensor) -> Tensor:
    scores = product(queries, keys)
    scores.view(-1, len(mask), scores.shape[-1])[..., scores.shape[-1] - mask.shape[1] :] += mask
    return torch.softmax(scores, -1, out=scores)


class _ChunkAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, chunks: list[Chunk], scale: float) -> Tensor:
        _, heads, tokens, width = query.shape
        output = query.new_empty(1, tokens, heads, width)
        by_head = output[0].transpose(0, 1).unflatten(0, (key.shape[1], -1))
        for rows, index, mask in chunks:
            q = _by_key_head(query[0, :, rows] * scale, key.shape[1])
            k, v = key[0].index_select(1, index), value[0].index_select(1, index)
            for own, product in _batches(q, k):
                part = product(_probabilities(product, q[own], k[own], mask), v[own].mT)
                by_head[own, :, rows] = part.unflatten(-2, (-1, len(mask)))
        ctx.save_for_backward(query, key, value)
        ctx.chunks, ctx.scale = chunks, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        query, key, value = ctx.saved_tensors
        key_heads, grad = key.shape[1], grad[0].transpose(0, 1)
        grad_query, grad_key, grad_value = torch.empty_like(query), key.new_zeros(key.shape), key.new_zeros(key.shape)
        by_head = grad_query[0].unflatten(0, (key_heads, -1))
        for rows, index, mask in ctx.chunks:
            q, of_output = (
                _by_key_head(query[0, :, rows] * ctx.scale, key_heads),
                _by_key_head(grad[:, rows], key_heads),
            )
            k, v = key[0].index_select(1, index), value[0].index_select(1, index)
            of_k, of_v = torch.empty_like(k), torch.empty_like(v)
            for own, product in _batches(q, k):
                probabilities = _probabilities(product, q[own], k[own], mask)
                of_scores = softmax_backward_(product(of_output[own], v[own]), probabilities)
                by_head[own, :, rows] = product(of_scores, k[own].mT).unflatten(-2, (-1, len(mask)))
                # Transposed, so that the small side is the one that is copied.
                of_v[own] = _transposed(product(of_output[own].mT, probabilities.mT))
                of_k[own] = _transposed(product(q[own].mT, of_scores.mT))
            grad_key[0].index_add_(1, index, of_k)
            grad_value[0].index_add_(1, index, of_v)
        return grad_query.mul_(ctx.scale), grad_key, grad_value, None, None

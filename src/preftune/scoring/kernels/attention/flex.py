"""Tree attention as one FlexAttention call for a whole pack, which is what CUDA takes."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from preftune.core.tensors import on_device
from preftune.models.private.torch import mark_dynamic
from preftune.scoring.kernels.attention.options import AttentionOptions, Window
from preftune.scoring.kernels.compiling import compiled
from preftune.scoring.tree import Tree

BLOCK = 128
Table = NDArray[np.int32]


def attend_by_flex(query: Tensor, key: Tensor, value: Tensor, tree: Tree, options: AttentionOptions) -> Tensor:
    """Compute tree attention with one compiled FlexAttention call, on inputs padded to whole blocks."""
    tables = tables_on_device(tree, options.window, query.device)
    # All three get the same strides and `requires_grad`, since each other combination would compile a new graph.
    grad = torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value))
    length, before = len(tables[0]), padded_carried(tree.carried_count)
    padded = []
    for given, start in ((query, 0), (key, before), (value, before)):
        padded.append(whole := given.new_zeros((*given.shape[:2], start + length, given.shape[3])))
        whole[:, :, start + len(tree) - given.shape[2] : start + len(tree)] = given
        mark_dynamic(whole.requires_grad_() if grad else whole, 2)
    with torch.set_grad_enabled(grad):
        return flex_with_tables(padded[0], padded[1], padded[2], tables, options, compiled(_flex))[:, : len(tree)]


def flex_with_tables(
    query: Tensor, key: Tensor, value: Tensor, tables: list[Tensor], options: AttentionOptions, kernel: Any = None
) -> Tensor:
    """Run FlexAttention on inputs that are as long as their tables. A compiled block calls this inside its graph."""
    scale, _, softcap, sinks = options
    with torch.autocast(query.device.type, enabled=False):
        output, lse = (kernel or _flex)(query, key, value, tables, scale, softcap, sinks is not None)
    if sinks is not None and lse is not None:
        # A sink is one more key with no value: it only takes its share of the softmax.
        output = (output * torch.sigmoid(lse - sinks.float()[:, None])[..., None]).to(output.dtype)
    return output.transpose(1, 2)


def padded_carried(tokens: int) -> int:
    """Return the number of keys that lie before the row's own: padding, and then so many carried tokens."""
    return (tokens // BLOCK + 1) * BLOCK  # never 0, which the compiler would treat as a case of its own


def padded_length(tokens: int) -> int:
    """Return the length of a row of so many tokens, in whole blocks."""
    return max(-(-tokens // BLOCK), 2) * BLOCK  # the compiler would treat a single block as a case of its own


def tables_on_device(tree: Tree, window: Window | None, device: torch.device) -> list[Tensor]:
    """Return the tree's `mask_tables` on the device. They are built once for each tree and window."""
    if ("flex", window) not in tree.cache:
        tree.cache["flex", window] = tables = [on_device(table, device) for table in mask_tables(tree, window)]
        for table in tables:
            mark_dynamic(table, [0] if table.ndim == 1 else list(range(2, table.ndim)))
    return list(tree.cache["flex", window])


def mask_tables(tree: Tree, window: Window | None) -> list[Table]:
    """Return `firsts`, `starts` and `ends`, and then the eight tables of a `BlockMask`.

    Query q sees key k where firsts[q] <= k and starts[k] <= q < ends[k]. The tables are built on the host, without a
    dense mask. Tokens that fill the last block see only themselves, and nothing sees the padding before the keys.
    """
    length, before = padded_length(len(tree)), padded_carried(tree.carried_count)
    padding, rows = before - tree.carried_count, np.arange(length, dtype=np.int32)
    firsts, (starts, ends) = before + rows, np.zeros((2, before + length), np.int32)
    starts[padding:], ends[padding:] = np.concatenate([tree.carried, [rows, rows + 1]], 1)
    ends[before : before + len(tree)] = tree.ends
    for segment in tree.segments:
        depths = np.arange(len(segment.path))[segment.start - segment.stop :]
        firsts[segment.start : segment.stop] = (
            padding + segment.path[0 if window is None else window.first_seen(depths)]
        )

    queries, keys = np.arange(0, length, BLOCK)[:, None], np.arange(0, before + length, BLOCK)[None, :]
    block_firsts = firsts.reshape(-1, 1, BLOCK)
    block_starts, block_ends = starts.reshape(1, -1, BLOCK), ends.reshape(1, -1, BLOCK)
    earliest = np.where(block_starts < block_ends, block_starts, length).min(2)
    some = (earliest < queries + BLOCK) & (queries < block_ends.max(2)) & (block_firsts.min(2) < keys + BLOCK)
    full = (block_starts.max(2) <= queries) & (queries + BLOCK <= block_ends.min(2)) & (block_firsts.max(2) <= keys)
    masked = some & ~full
    return [firsts, starts, ends, *_listed(masked), *_listed(full), *_listed(masked.T), *_listed(full.T)]


def _listed(blocks: NDArray[np.bool_]) -> tuple[Table, Table]:
    """Return how many blocks each row has, and for each row their columns followed by the others."""
    columns = np.argsort(~blocks, axis=1, kind="stable")
    return blocks.sum(1).astype(np.int32)[None, None], columns.astype(np.int32)[None, None]


def _flex(
    query: Tensor, key: Tensor, value: Tensor, tables: list[Tensor], scale: float, softcap: float | None, lse: bool
) -> tuple[Tensor, Tensor | None]:
    firsts, starts, ends, *blocks = tables

    def visible(row: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (firsts[q] <= k) & (starts[k] <= q) & (q < ends[k])

    def capped(score: Tensor, row: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        assert softcap is not None
        return softcap * torch.tanh(score / softcap)

    mask = BlockMask((query.shape[2], key.shape[2]), *blocks, BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=visible)  # type: ignore[misc, arg-type]
    arguments = query, key, value, None if softcap is None else capped, mask, scale, query.shape[1] != key.shape[1]
    options: Any = {"IS_DIVISIBLE": True}  # the compiler cannot tell that a symbolic length is whole blocks
    if not lse:
        return flex_attention(*arguments, kernel_options=options), None
    output, extras = flex_attention(*arguments, kernel_options=options, return_aux=AuxRequest(lse=True))
    return output, extras.lse

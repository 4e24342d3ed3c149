"""Tree attention, in which a token sees its ancestors only, behind transformers' attention interface."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

from preftune.scoring.attention.blocks import attend_by_blocks
from preftune.scoring.attention.segments import attend_by_segments
from preftune.scoring.tree import Tree

TREE_ATTENTION = "preftune_tree"
BLOCK_DEVICES = {"cpu"}


@dataclass(frozen=True)
class Reach:
    """Stands where a layer's mask would: all that a tree needs of that mask is its window."""

    window: int | None


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    tree: Tree,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """[1, heads, tokens, width] in, [1, tokens, heads, width] out. A window counts along the path."""
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else query.dtype
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    if window is not None and window >= max(len(segment.path) for segment in tree.segments):
        window = None
    ordinary = window is None and softcap is None and sinks is None and value.shape[-1] == query.shape[-1]
    if device in BLOCK_DEVICES and ordinary:
        return attend_by_blocks(query, key, value, tree, scale)
    arguments = query, key, value, tree, scale, window, softcap, sinks
    if torch.is_grad_enabled() and sum(len(segment.path) for segment in tree.segments) > 2 * len(tree):
        # Each segment copies its path's keys. Many on one prefix must not all wait for backward, in every layer.
        return checkpoint(attend_by_segments, *arguments, use_reentrant=False)
    return attend_by_segments(*arguments)


# Compiled blocks break here, so that they depend on a pack's length and never on its shape as a tree.
@torch.compiler.disable
def _attention_interface(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    preftune_tree: Tree | None = None,
    preftune_attend: Any = attend,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if preftune_tree is None or not isinstance(attention_mask, Reach):
        raise NotImplementedError("its layers do not pass the tree on to their attention")
    options = {"scale": scaling, "window": attention_mask.window, "softcap": softcap, "sinks": s_aux}
    return preftune_attend(query, key, value, preftune_tree, **options), None


def _mask_interface(*, config: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> Reach:
    # A short probe would not reach a chunk's border or a custom rule, so these are refused outright.
    if use_vmap or (local_size is not None and local_size == getattr(config, "attention_chunk_size", None)):
        raise NotImplementedError("its attention mask is chunked or follows a rule of its own")
    return Reach(local_size)


AttentionInterface.register(TREE_ATTENTION, _attention_interface)
AttentionMaskInterface.register(TREE_ATTENTION, _mask_interface)

"""Tree attention, in which a token sees its ancestors only, behind transformers' attention interface."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

from preftune.models.precision import compute_dtype
from preftune.scoring.kernels.attention.blocks import attend_by_blocks
from preftune.scoring.kernels.attention.flex import attend_by_flex
from preftune.scoring.kernels.attention.options import AttentionOptions
from preftune.scoring.kernels.attention.segments import attend_by_segments
from preftune.scoring.tree import Tree

TREE_ATTENTION = "preftune_tree"

Kernel = Literal["sdpa", "blocks", "flex"]


@dataclass(frozen=True)
class WindowMask:
    """Passed to a layer in place of its attention mask. The tree gives all of the mask but the sliding window."""

    window: int | None


class AttentionSpec(NamedTuple):
    """What a layer asks of a kernel."""

    heads: int
    key_heads: int
    width: int
    value_width: int
    scale: float
    window: int | None
    softcap: float | None
    sinks: bool


class TreeAttention:
    """One model's attention. It notes the variants that it meets, so that a fast kernel can be checked on them."""

    def __init__(self) -> None:
        self.kernel: Kernel = "sdpa"
        self.variants: set[AttentionSpec] = set()

    def __call__(
        self,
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
        dtype = compute_dtype(query)
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        shapes = query.shape[1], key.shape[1], query.shape[3], value.shape[3]
        self.variants.add(AttentionSpec(*shapes, scale, window, softcap, sinks is not None))
        if window is not None and window >= max(len(segment.path) for segment in tree.segments):
            window = None
        options = AttentionOptions(scale, window, softcap, sinks)
        return attend_with(self.kernel, query.to(dtype), key.to(dtype), value.to(dtype), tree, options)


def attend_with(
    kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, tree: Tree, options: AttentionOptions
) -> Tensor:
    arguments = query, key, value, tree, options
    if kernel == "flex":
        return attend_by_flex(*arguments)
    ordinary = (
        all(rule is None for rule in (options.window, options.softcap, options.sinks))
        and value.shape[-1] == query.shape[-1]
    )
    if kernel == "blocks" and ordinary:
        return attend_by_blocks(query, key, value, tree, options.scale)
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
    preftune_attend: Any = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if preftune_tree is None or not isinstance(attention_mask, WindowMask):
        raise NotImplementedError("its layers do not pass the tree on to their attention")
    options = {"scale": scaling, "window": attention_mask.window, "softcap": softcap, "sinks": s_aux}
    return preftune_attend(query, key, value, preftune_tree, **options), None


def _mask_interface(*, config: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> WindowMask:
    # A short probe would not reach a chunk's border or a custom rule, so these are refused outright.
    if use_vmap or (local_size is not None and local_size == getattr(config, "attention_chunk_size", None)):
        raise NotImplementedError("its attention mask is chunked or follows a rule of its own")
    return WindowMask(local_size)


AttentionInterface.register(TREE_ATTENTION, _attention_interface)
AttentionMaskInterface.register(TREE_ATTENTION, _mask_interface)

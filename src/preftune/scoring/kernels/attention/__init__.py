"""Tree attention, in which a token sees its ancestors only, behind transformers' attention interface."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

from preftune.models.precision import compute_dtype
from preftune.models.private.torch import mark_dynamic
from preftune.scoring.kernels.attention.blocks import attend_by_blocks
from preftune.scoring.kernels.attention.chunks import attend_by_chunks, suits_chunks
from preftune.scoring.kernels.attention.flex import attend_by_flex, flex_with_tables, padded_carried, tables_on_device
from preftune.scoring.kernels.attention.options import AttentionOptions, Window
from preftune.scoring.kernels.attention.segments import attend_by_segments, attend_densely
from preftune.scoring.prefix_cache import PrefixCache
from preftune.scoring.tree import Tree

TREE_ATTENTION = "preftune_tree"

Kernel = Literal["sdpa", "blocks", "flex"]


@dataclass(frozen=True)
class WindowMask:
    """Stands in for a layer's attention mask. It holds only the layer's window, since the tree gives the rest."""

    window: Window | None

    def __getitem__(self, index: tuple[slice, ...]) -> WindowMask:
        """Return the mask unchanged. Models whose later layers reuse keys slice it, but here they need all of it."""
        if any(part.start or part.stop for part in index):
            raise NotImplementedError("it cuts its attention mask")
        return self


class GraphMasks(NamedTuple):
    """A tree's mask as tensors, so that a compiled block depends on a pack's length and never on its shape."""

    flex: bool
    tables: dict[Window | None, list[Tensor]]


class AttentionSpec(NamedTuple):
    """The shapes and options of one kind of attention layer."""

    heads: int
    key_heads: int
    width: int
    value_width: int
    scale: float
    window: Window | None
    softcap: float | None
    sinks: bool


class TreeAttention:
    """Computes a model's attention over trees. It records each kind of layer, so that fast kernels can be checked."""

    def __init__(self) -> None:
        self.kernel: Kernel = "sdpa"
        self.variants: set[AttentionSpec] = set()
        self.in_graph = False  # whether compiled blocks compute attention themselves

    def graph_masks(self, tree: Tree, device: torch.device) -> GraphMasks | None:
        """Return the tree's mask tables for compiled blocks, or None if attention runs outside their graph."""
        if not self.in_graph:
            return None
        tables = {variant.window: tables_on_device(tree, variant.window, device) for variant in self.variants}
        return GraphMasks(self.kernel == "flex", tables)

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        tree: Tree,
        *,
        scale: float | None = None,
        window: Window | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Compute attention from [1, heads, tokens, width] inputs, and return [1, tokens, heads, width].

        A window counts tokens along the path from the root, and not along the row.
        """
        dtype = compute_dtype(query)
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        shapes = query.shape[1], key.shape[1], query.shape[3], value.shape[3]
        self.variants.add(AttentionSpec(*shapes, scale, window, softcap, sinks is not None))
        if window is not None and window.size >= max(len(segment.path) for segment in tree.segments):
            window = None
        options = AttentionOptions(scale, window, softcap, sinks)
        return attend_with(self.kernel, query.to(dtype), key.to(dtype), value.to(dtype), tree, options)


def attend_with(
    kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, tree: Tree, options: AttentionOptions
) -> Tensor:
    """Compute tree attention with the named kernel, or with SDPA if that kernel lacks one of the options."""
    arguments = query, key, value, tree, options
    if kernel == "flex":
        return attend_by_flex(*arguments)
    ordinary = (
        all(rule is None for rule in (options.window, options.softcap, options.sinks))
        and value.shape[-1] == query.shape[-1]
    )
    if kernel == "blocks" and ordinary:
        attend = attend_by_chunks if suits_chunks(query, tree) else attend_by_blocks
        return attend(query, key, value, tree, options.scale)
    if torch.is_grad_enabled() and sum(len(segment.path) for segment in tree.segments) > 2 * len(tree):
        # Each segment copies its path's keys. Many on one prefix must not all wait for backward, in every layer.
        return checkpoint(attend_by_segments, *arguments, use_reentrant=False)
    return attend_by_segments(*arguments)


def _attention_interface(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    preftune_tree: Tree | None = None,
    preftune_attend: Any = None,
    preftune_masks: GraphMasks | None = None,
    preftune_depths: Any = None,
    preftune_cache: PrefixCache | None = None,
    preftune_carried: Any = None,
    preftune_kept: Any = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if preftune_attend is None or not isinstance(attention_mask, WindowMask):
        raise NotImplementedError("its layers do not pass the tree on to their attention")
    window = attention_mask.window
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        query = _tempered_by_depth(module, query, preftune_depths)
    if preftune_masks is None or not torch.compiler.is_compiling():
        named = {"scale": scaling, "window": window, "softcap": softcap, "sinks": s_aux}
        return _outside_the_graph(
            preftune_attend, preftune_cache, module, query, key, value, preftune_tree, **named
        ), None
    options = AttentionOptions(query.shape[-1] ** -0.5 if scaling is None else scaling, window, softcap, s_aux)
    attend, dtype = flex_with_tables if preftune_masks.flex else attend_densely, compute_dtype(query)
    key, value = key.to(dtype), value.to(dtype)
    carried_key, carried_value = preftune_carried[len(preftune_kept)]
    preftune_kept.append((key, value))
    key, value = torch.cat([carried_key, key], 2), torch.cat([carried_value, value], 2)
    return attend(query.to(dtype), key, value, preftune_masks.tables[window], options), None


def with_carried_keys(block: nn.Module, trains: bool, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a compiled block with the carried keys and values as inputs of its graph, and keep those that it computes.

    A pack that carries nothing is given padding in their place, so that one graph serves every pass.
    """
    if (masks := kwargs.get("preftune_masks")) is None:
        return forward(*args, **kwargs)
    cache: PrefixCache = kwargs["preftune_cache"]
    modules = [module for module in block.modules() if module in cache.empty_keys]
    device = next(iter(masks.tables.values()))[0].device

    def carried(module: nn.Module, which: int) -> Tensor:
        parts, empty = cache.carried((module, which)), cache.empty_keys[module][which].to(device)
        tokens = sum(part.shape[2] for part in parts)
        shape = 1, empty.shape[1], padded_carried(tokens) - tokens, empty.shape[3]
        whole = torch.cat([empty.new_zeros(shape, dtype=compute_dtype(empty)), *parts], 2)
        mark_dynamic(whole, 2)
        return whole.requires_grad_() if trains else whole

    kept: list[tuple[Tensor, Tensor]] = []
    inputs = [(carried(module, 0), carried(module, 1)) for module in modules]
    output = forward(*args, **kwargs, preftune_carried=inputs, preftune_kept=kept)
    for module, pair in zip(modules, kept, strict=False):  # a graph that the compiler skipped has used the cache itself
        for which, tensor in enumerate(pair):
            cache.keep((module, which), tensor)
    return output


def _tempered_by_depth(module: Any, query: Tensor, depths: Tensor) -> Tensor:
    """Correct Llama 4's scaling of each query, which used its index in the row in place of its depth."""
    both = torch.stack([depths[0], torch.arange(query.shape[2], device=query.device)])
    meant, applied = 1 + module.attn_scale * ((both + 1) // module.floor_scale).log1p()
    return (query * (meant / applied)[:, None]).to(query.dtype)


@torch.compiler.disable
def _outside_the_graph(
    attend: Any,
    cache: PrefixCache | None,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    tree: Tree | None,
    **options: Any,
) -> Tensor:
    if cache is not None:
        key, value = cache.keys_and_values(module, key.to(compute_dtype(query)), value.to(compute_dtype(query)))
    return attend(query, key, value, tree, **options)


def _mask_interface(*, config: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> WindowMask:
    chunked = local_size == getattr(config, "attention_chunk_size", 0) and local_size is not None
    # A short probe would not show a custom rule, nor which of two windows of one size this is.
    if use_vmap or (chunked and local_size == getattr(config, "sliding_window", None)):
        raise NotImplementedError("its attention mask follows a rule of its own")
    return WindowMask(None if local_size is None else Window(local_size, chunked))


AttentionInterface.register(TREE_ATTENTION, _attention_interface)
AttentionMaskInterface.register(TREE_ATTENTION, _mask_interface)

"""Recomputing and compiling a model block by block, without renaming its weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from preftune.models import architecture


def wrap_blocks(model: nn.Module, *, recompute: bool, compile: bool) -> Callable[[], None]:
    """Return the function that undoes it. transformers' own switch would need training mode, and dropout."""
    forwards = {}
    for block in architecture.blocks(model) if recompute or compile else []:
        forward = torch.compile(block.forward, dynamic=True) if compile else block.forward
        forwards[block] = partial(_recomputed, forward) if recompute else forward
    return replace_forwards(forwards)


def replace_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Callable[[], None]:
    """Return the function that undoes it, which may be called more than once."""
    modules = list(forwards)
    for module in modules:
        module.forward = forwards[module]

    def undo() -> None:
        while modules:
            del modules.pop().forward

    return undo


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)

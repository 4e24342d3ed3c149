"""Recomputing and compiling a model block by block, without renaming its weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from preftune.core.errors import first_line
from preftune.models import architecture
from preftune.models.private.torch import compile_error, mark_dynamic, pytree
from preftune.scoring.kernels.attention import with_carried_keys
from preftune.scoring.kernels.compiling import compile_function

Forward = Callable[..., Any]


class Blocks:
    """Wraps the forward of each transformer block, to recompute its activations or to compile it.

    transformers' own gradient checkpointing is not used, because it needs training mode, which turns dropout on.
    """

    def __init__(self, model: nn.Module, *, recompute: bool, may_compile: bool) -> None:
        self._recompute, self._trains = recompute, False
        self._eager = {
            block: block.forward for block in (architecture.blocks(model) if recompute or may_compile else ())
        }
        self._compiled: dict[nn.Module, Forward] = {}
        self.activations: torch.dtype | None = None  # between compiled blocks; None leaves them as the model has them
        self.paused = False  # for generating, which runs the model as transformers has it
        self.on_failure: Callable[[str], object] = lambda reason: None
        self.undo = replace_forwards({block: partial(self._run, block) for block in self._eager})

    @property
    def compiled(self) -> bool:
        """Return whether the blocks run compiled."""
        return bool(self._compiled)

    def compile(self, activations: torch.dtype | None, *, trains: bool, **options: Any) -> None:
        """Compile the blocks. All blocks of one kind share a graph, which is built at the first call.

        In a model that trains, passes without gradient run that graph too. A graph of their own would round
        differently, and the reference would then differ from the starting policy.
        """
        self._compiled = {block: compile_function(forward, **options) for block, forward in self._eager.items()}
        self._trains = trains
        self.activations = activations

    def stop_compiling(self) -> None:
        """Run the blocks uncompiled from now on."""
        self._compiled, self.activations = {}, None

    def _run(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if block in self._compiled and not self.paused:
            try:
                forward = partial(_with_any_length, self._compiled[block], self.activations, self._trains)
                return self._call(partial(with_carried_keys, block, self._trains, forward), args, kwargs)
            except compile_error() as error:
                self.stop_compiling()
                self.on_failure(first_line(getattr(error, "inner_exception", error)))
        return self._call(self._eager[block], args, kwargs)

    def _call(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._recompute and torch.is_grad_enabled():
            return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
        return forward(*args, **kwargs)


def _with_any_length(
    forward: Forward, activations: torch.dtype | None, trains: bool, /, *args: Any, **kwargs: Any
) -> Any:
    states = args[0] if args else kwargs["hidden_states"]
    states = states.to(activations or states.dtype)
    if trains and not states.requires_grad:
        states = states.detach().requires_grad_()  # or the first block under LoRA would need a graph of its own
    if args:
        args = states, *args[1:]
    else:
        kwargs["hidden_states"] = states
    for value in pytree.tree_leaves((args, kwargs | {"preftune_carried": None})):
        for dim, size in enumerate(value.shape[:2] if isinstance(value, Tensor) else ()):
            if size == states.shape[1] > 1:
                mark_dynamic(value, dim)
    if torch.is_grad_enabled() or not trains:
        return forward(*args, **kwargs)
    with torch.enable_grad():
        return pytree.tree_map_only(
            Tensor, Tensor.detach, forward(*args, **kwargs)
        )  # which frees what it kept for backward


def replace_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Callable[[], None]:
    """Give each module a new forward, and return a function that undoes it and may be called twice."""
    modules = list(forwards)
    for module in modules:
        module.forward = forwards[module]

    def undo() -> None:
        while modules:
            del modules.pop().forward

    return undo


def replace_inner_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Callable[[], None]:
    """Replace the forwards of modules inside compiled blocks, and return a function that undoes it.

    It changes each module's class, because a `forward` set on the instance would cost one graph for each block.
    """
    classes: dict[nn.Module, Any] = {module: type(module) for module in forwards}
    for module, forward in forwards.items():
        module.__class__ = _redirected(classes[module])
        module.__dict__["preftune_forward"] = forward

    def undo() -> None:
        while classes:
            module, original = classes.popitem()
            if type(module) is _redirected(original):  # FSDP2 may have put a class of its own on top
                module.__class__ = original
            del module.__dict__["preftune_forward"]

    return undo


@cache
def _redirected(original: Any) -> type:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self.preftune_forward(*args, **kwargs)

    own = {"forward": forward, "preftune_forward": original.forward, "__module__": original.__module__}
    return type(original.__name__, (original,), own)

"""Convolutions and scans over a tree, computed by the model's own functions.

transformers has no registry for these, as it has for attention. Each family's module holds functions of the same
names, to which its layers pass their keyword arguments. A scorer wraps those functions until it is released, and a
call without a tree goes straight through, unless the package's kernel has been turned off.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import wraps
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from preftune.core.tensors import on_device
from preftune.models.private.torch import pytree
from preftune.scoring.kernels.recurrent.pieces import scan_calls, with_ancestors
from preftune.scoring.tree import Tree

Function = Callable[..., Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class ScanKind(NamedTuple):
    """How to call one family's scan function."""

    start: str  # the argument for the starting state
    wants_state: str  # the one that asks for the final state
    package: str  # whose CUDA kernel transformers takes where it is installed
    pairs: bool  # whether it returns a pair even when not asked for the state
    end_to_end: bool  # whether that kernel takes sequences of any lengths in one row, each with its own state


CONVOLUTION = "causal_conv1d_fn"
SCANS = {
    "torch_chunk_gated_delta_rule": ScanKind("initial_state", "output_final_state", "fla", True, True),
    "mamba2_chunk_scan": ScanKind("initial_states", "return_final_states", "mamba_ssm", False, False),
}
_USUAL_CHUNK = 64


class Scan(NamedTuple):
    """A scan function, in the version that may use a fast kernel and in plain torch."""

    kind: ScanKind
    function: Function  # which takes the package's kernel if it can
    plain: Function


class TreeScans:
    """Runs a model's scans over trees. It keeps one call of each, to check a fast kernel on real values."""

    def __init__(self) -> None:
        self.fast = False
        self.used = False  # whether the model has a scan or a convolution
        self.chunk: int | None = None  # the self-check sets a small one, so that its short probe hands states on
        self.seen: dict[Scan, tuple[Arguments, int]] = {}  # with the length of the row

    def __call__(self, scan: Scan, arguments: Arguments, tree: Tree) -> Tensor:
        if scan not in self.seen:
            self.seen[scan] = pytree.tree_map_only(Tensor, lambda x: x.detach().clone(), arguments), len(tree)
        return scan_tree(scan, arguments, tree, self.chunk, fast=self.fast)


class RowScan:
    """The state of a scan function for calls without a tree. It keeps one row of inputs, to check its kernel on."""

    def __init__(self, scan: Scan) -> None:
        self.scan, self.fast = scan, True
        self.seen: tuple[Arguments, int] | None = None

    def keep(self, arguments: Arguments) -> None:
        """Keep a copy of the first row of a call's arguments."""
        shape = pytree.tree_leaves(arguments)[0].shape[:2]

        def first_row(x: Tensor) -> Tensor:
            return (x[:1] if x.ndim > 2 and x.shape[:2] == shape else x).detach().clone()

        self.seen = pytree.tree_map_only(Tensor, first_row, arguments), shape[1]


def row_scans(model: nn.Module) -> list[RowScan]:
    """Return the `RowScan` of each scan function that a scorer has wrapped, in the same order on every process."""
    functions = (getattr(module, name) for module, name in _scan_functions(model))
    return [rows for function in functions if (rows := getattr(function, "rows", None))]


def is_by_token(value: Any, length: int) -> bool:
    """Return whether `value` is a tensor with an entry for each token of a row of this length."""
    return isinstance(value, Tensor) and value.ndim > 2 and value.shape[:2] == (1, length)


def scan_tree(scan: Scan, arguments: Arguments, tree: Tree, chunk: int | None = None, *, fast: bool) -> Tensor:
    """Run a scan over a tree. Each branch starts from its parent's state, so autograd sums their gradients there."""
    leaves, structure = pytree.tree_flatten(arguments)
    device, end_to_end = leaves[0].device, fast and scan.kind.end_to_end
    chunk = chunk or arguments[1].get("chunk_size", _USUAL_CHUNK)
    if (key := ("scan", chunk, end_to_end)) not in tree.cache:
        calls, read, outputs = scan_calls(tree, chunk, end_to_end=end_to_end)
        borders = [on_device(np.array([0, *accumulate(call.lengths)]), device) for call in calls if end_to_end]
        tree.cache[key] = calls, on_device(read, device), on_device(outputs, device), borders
    calls, read, outputs, borders = tree.cache[key]

    # One gather and one split: a gather for each call would cost a whole row of zeros in backward.
    sizes = [sum(call.lengths) for call in calls]
    parts = {i: x[0].index_select(0, read).split(sizes) for i, x in enumerate(leaves) if is_by_token(x, len(tree))}
    states: dict[int | None, Tensor] = {}
    results = []
    for number, (pieces, _) in enumerate(calls):
        rows = 1 if end_to_end else len(pieces)
        given = [parts[i][number].unflatten(0, (rows, -1)) if i in parts else x for i, x in enumerate(leaves)]
        args, kwargs = pytree.tree_unflatten(given, structure)
        start = None if pieces[0].after is None else torch.stack([states[piece.after] for piece in pieces])
        kwargs |= {scan.kind.start: start, scan.kind.wants_state: True}
        if end_to_end:
            kwargs["cu_seqlens"] = borders[number]
        output, finals = (scan.function if fast else scan.plain)(*args, **kwargs)
        states.update(zip((int(piece.indices[-1]) for piece in pieces), finals.unbind(), strict=True))
        results.append(output.flatten(0, 1))
    return torch.cat(results).index_select(0, outputs)[None]


def convolve_tree(convolve: Function, arguments: Arguments, tree: Tree) -> Tensor:
    """Run a causal convolution along each path of a tree, on states of shape [1, channels, tokens]."""
    (states, weight, *args), kwargs = arguments
    reach = (weight.shape[-1] - 1) * kwargs.get("dilation", 1)
    if (key := ("convolution", reach)) not in tree.cache:
        tree.cache[key] = [on_device(index, states.device) for index in with_ancestors(tree, reach)]
    read, outputs = tree.cache[key]
    longer = F.pad(states.mT, (0, 0, 0, 1)).index_select(1, read)
    return convolve(longer.mT, weight, *args, **kwargs).mT.index_select(1, outputs).mT


def wrap_scans(model: nn.Module) -> Callable[[], None]:
    """Wrap the functions that the model's layers call, and return the function that undoes it.

    A layer that keeps the tree from them fails the self-check. Scorers of one family share the wrappers.
    """
    wrapped = []
    for module, name in _scan_functions(model):
        with suppress(TypeError, ValueError, KeyError):  # something else under that name
            if not hasattr(function := getattr(module, name), "scorers"):
                setattr(module, name, function := _reading_trees(function, SCANS.get(name)))
            function.scorers += 1
            wrapped.append((module, name, function))

    def undo() -> None:
        while wrapped:
            module, name, function = wrapped.pop()
            function.scorers -= 1
            if not function.scorers and getattr(module, name) is function:
                setattr(module, name, function.original)

    return undo


def _scan_functions(model: nn.Module) -> Iterator[tuple[Any, str]]:
    for module in map(sys.modules.get, sorted({type(layer).__module__ for layer in model.modules()})):
        yield from ((module, name) for name in (CONVOLUTION, *SCANS) if getattr(module, name, None) is not None)


def _in_torch(function: Function) -> Function:
    """Return the plain torch function, without the wrappers that replace it by a kernel."""
    if isinstance(function, nn.Module):
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    return inspect.unwrap(function)


def _reading_trees(function: Function, kind: ScanKind | None) -> Any:
    plain = _in_torch(function)
    accepted = set(inspect.signature(plain).parameters)
    rows = kind and RowScan(Scan(kind, function, plain))

    def known(kwargs: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in kwargs.items() if name in accepted}

    @torch.compiler.disable
    def on_tree(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | tuple[Tensor, None]:
        tree, own = kwargs["preftune_tree"], known(kwargs)
        kwargs["preftune_scans"].used = True
        if kind is None:
            return convolve_tree(function, (args, own), tree)
        output = kwargs["preftune_scans"](Scan(kind, function, plain), (args, own), tree)
        return (output, None) if kind.pairs else output

    @wraps(plain)
    def either(*args: Any, **kwargs: Any) -> Any:
        if "preftune_tree" in kwargs:
            return on_tree(args, kwargs)
        if rows is not None and rows.seen is None:
            rows.keep((args, known(kwargs)))
        return function(*args, **kwargs) if rows is None or rows.fast else plain(*args, **known(kwargs))

    either.original, either.scorers, either.rows = function, 0, rows  # type: ignore[attr-defined]
    return either

"""A package's scan kernel against transformers' plain one, on values and gradients, with the model's own inputs."""

from __future__ import annotations

import importlib.util

import numpy as np
import torch
from torch import Tensor

from preftune.models.private.torch import pytree
from preftune.scoring.kernels.recurrent import Arguments, RowScan, Scan, is_by_token, scan_tree
from preftune.scoring.tree import Tree

_PROMPT, _ANSWERS = 300, (130, 30, 1)  # the answers start from a state, at any usual chunk size
_TOLERANCE = 5e-2  # these kernels multiply in bf16 or TF32 whatever they are given


def is_installed(scan: Scan) -> bool:
    """Return whether the package with this scan's CUDA kernel is installed."""
    return importlib.util.find_spec(scan.kind.package) is not None


def row_scan_fault(rows: RowScan, dtype: torch.dtype) -> str | None:
    """Return how a scan's kernel is wrong on a plain row, or None.

    A kernel may run forward and refuse its backward pass, as fla's does on Hopper with some versions of Triton.
    """
    return rows.seen and scan_fault(rows.scan, *rows.seen, dtype, as_row=True)


def scan_fault(scan: Scan, seen: Arguments, length: int, dtype: torch.dtype, as_row: bool = False) -> str | None:
    """Return how a scan's kernel differs from the plain function, in output or gradient, or None if they agree.

    `seen` is a real call on a row of `length` tokens. Its tokens are resampled to fill a larger tree or row.
    """
    tree = Tree([np.repeat([0, 1 + number], [_PROMPT, size]) for number, size in enumerate(_ANSWERS)])
    drawn = np.random.default_rng(0).integers(0, length, len(tree))
    leaves, structure = pytree.tree_flatten(seen)

    results = []
    for fast in (False, True):
        given = [x[:, drawn] if is_by_token(x, length) else x for x in leaves]
        # Gates have one number a head, and stay in fp32.
        given = [x.to(dtype).to(dtype if fast else torch.float32) if _is_wide(x) else x for x in given]
        inputs = [x.requires_grad_() for x in given if is_by_token(x, len(tree))]
        with torch.enable_grad():
            arguments = pytree.tree_unflatten(given, structure)
            output = (
                _scan_row(scan, arguments, fast) if as_row else scan_tree(scan, arguments, tree, fast=fast)
            ).float()
            direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output.device)
            results.append([output.detach(), *torch.autograd.grad(output, inputs, direction)])
    for number, (expected, found) in enumerate(zip(*results, strict=True)):
        error = float((found - expected).norm() / expected.norm())
        if not error <= _TOLERANCE:
            return f"its {'gradient' if number else 'output'} is off by {error:.2g}"
    return None


def _scan_row(scan: Scan, arguments: Arguments, fast: bool) -> Tensor:
    args, kwargs = arguments
    return (scan.function if fast else scan.plain)(*args, **kwargs | {scan.kind.wants_state: True})[0]


def _is_wide(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 4

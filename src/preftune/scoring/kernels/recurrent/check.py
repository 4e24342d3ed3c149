"""A package's scan kernel against transformers' plain one, on values and gradients, with the model's own inputs."""

from __future__ import annotations

import importlib.util

import numpy as np
import torch
from torch import Tensor

from preftune.models.private.torch import pytree
from preftune.scoring.kernels.recurrent import Arguments, Scan, is_by_token, scan_tree
from preftune.scoring.tree import Tree

_PROMPT, _ANSWERS = 300, (130, 30, 1)  # the answers start from a state, at any usual chunk size
_TOLERANCE = 5e-2  # these kernels multiply in bf16 or TF32 whatever they are given


def is_installed(scan: Scan) -> bool:
    return importlib.util.find_spec(scan.kind.package) is not None


def scan_fault(scan: Scan, seen: Arguments, length: int, dtype: torch.dtype) -> str | None:
    """`seen` is a call on a row of `length` tokens. They are drawn from again, to fill a larger tree."""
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
            output = scan_tree(scan, pytree.tree_unflatten(given, structure), tree, fast=fast).float()
            direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output.device)
            results.append([output.detach(), *torch.autograd.grad(output, inputs, direction)])
    for number, (expected, found) in enumerate(zip(*results, strict=True)):
        error = float((found - expected).norm() / expected.norm())
        if not error <= _TOLERANCE:
            return f"its {'gradient' if number else 'output'} is off by {error:.2g}"
    return None


def _is_wide(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 4

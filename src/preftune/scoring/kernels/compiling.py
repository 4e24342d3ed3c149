"""Compiling a function once for every length."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from preftune.models.private.torch import compiling_backward_too

_MOST_GRAPHS = 64  # for one function; past its limit, torch runs it uncompiled


def compile_function(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compile a function and its backward pass together, so that a compiler's error shows at the first call."""
    compiled_function = torch.compile(function, **options)

    def run(*args: Any, **kwargs: Any) -> Any:
        with compiling_backward_too(_MOST_GRAPHS):
            return compiled_function(*args, **kwargs)

    return run


@cache
def compiled(kernel: Callable[..., Any]) -> Any:
    """Return a kernel compiled as one graph. Only lengths that are marked as dynamic may vary without a new graph."""
    return compile_function(kernel, dynamic=False, fullgraph=True)

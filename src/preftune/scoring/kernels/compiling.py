"""Compiling a function once for every length."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from preftune.models.private.torch import compiling_backward_too

_MOST_GRAPHS = 64  # for one function; past its limit, torch runs it uncompiled


def compile_function(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Its backward is compiled with its forward, so that a compiler's error shows where it can be handled."""
    compiled_function = torch.compile(function, **options)

    def run(*args: Any, **kwargs: Any) -> Any:
        with compiling_backward_too(_MOST_GRAPHS):
            return compiled_function(*args, **kwargs)

    return run


@cache
def compiled(kernel: Callable[..., Any]) -> Any:
    """Only lengths marked as dynamic are symbols. It raises where torch would quietly run the kernel unfused."""
    return compile_function(kernel, dynamic=False, fullgraph=True)

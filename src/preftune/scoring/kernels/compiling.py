"""Compiling a kernel once for every length."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch


@cache
def compiled(kernel: Callable[..., Any]) -> Any:
    """Only lengths marked as dynamic are symbols. It raises where torch would quietly run the kernel unfused."""
    return torch.compile(kernel, dynamic=False, fullgraph=True, recompile_limit=64)  # type: ignore[call-overload]

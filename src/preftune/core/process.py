"""Process-wide settings. Only the `preftune` command changes them: a library must leave them to its caller."""

from __future__ import annotations

import atexit
import gc
import os
from pathlib import Path

_tuned = False


def is_tuned() -> bool:
    """Return whether `tune_process` has run, which means that the process belongs to the command."""
    return _tuned


def tune_process() -> None:
    """Set up the garbage collector and torch's caches for a run. Call it before torch is imported."""
    global _tuned
    _tuned = True
    # Imports make millions of lasting objects, which the collector would walk again and again, and once more at exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # Each pack has new shapes, and oneDNN and torch would each keep the code for the last 1,024.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")
    # A CPU step otherwise spends a tenth of its time on first touches of small pages.
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

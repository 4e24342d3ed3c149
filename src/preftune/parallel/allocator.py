"""Keep the C allocator from holding on to the memory that splitting a model on CPUs was meant to save."""

from __future__ import annotations

import ctypes
import platform

_M_MMAP_THRESHOLD = -3  # from glibc's malloc.h
_LARGE_BYTES = 2**20


def return_large_blocks() -> None:
    """Left alone, glibc serves blocks of up to 32 MiB from heaps, which gathers leave full of holes."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)

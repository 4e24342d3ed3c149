"""Tell glibc's allocator what to do with the memory that tensors on a CPU free. Elsewhere this does nothing."""

from __future__ import annotations

import ctypes
import platform

from preftune.core.process import is_tuned

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h
_LARGE_BYTES = 2**20
_changed: set[int] = set()  # the parameters that have been set


def return_large_blocks() -> None:
    """Give large blocks back to the system as soon as they are freed, so that a split model really saves memory.

    Left alone, glibc serves blocks of up to 32 MiB from heaps, which gathers leave full of holes.
    """
    _set(_M_MMAP_THRESHOLD, _LARGE_BYTES)


def keep_freed_memory() -> None:
    """Make glibc keep freed memory for later tensors, if the `preftune` command owns this process.

    Every pack needs the same memory again, and the system would fault in and clear each of its pages anew. It does
    nothing once `return_large_blocks` has asked for the opposite.
    """
    if is_tuned() and _M_MMAP_THRESHOLD not in _changed:
        _set(_M_MMAP_MAX, 0)
        _set(_M_TRIM_THRESHOLD, -1)


def _set(parameter: int, value: int) -> None:
    _changed.add(parameter)
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(parameter, value)

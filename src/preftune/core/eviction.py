"""Keeps a cache's folder within its size limit, by removing what was used longest ago."""

from __future__ import annotations

import math
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from preftune.core.console import log
from preftune.core.errors import InputError

_DEFAULT_GB = 20.0
_IN_USE_SECONDS = 60  # another process may be about to open an entry that it has just asked for


def use_and_evict(entry: Path, pattern: str) -> None:
    """Mark `entry` as used, and delete the least recently used siblings that match `pattern` until the cache fits."""
    limit = _limit_bytes()
    with suppress(OSError):  # a cache that is only readable still serves
        os.utime(entry)
    found = []
    for path in entry.parent.glob(pattern):
        if len(path.name) != len(entry.name):  # entries are named by a hash, and the folder may hold a user's files
            continue
        with suppress(OSError):  # another process removed it
            files = list(path.iterdir()) if path.is_dir() else [path]
            found.append((path.stat().st_mtime, sum(file.stat().st_size for file in files), path))
    total, removed = sum(size for _, size, _ in found), 0
    for used, size, path in sorted(found):
        if total - removed > limit and path != entry and time.time() - used > _IN_USE_SECONDS:
            with suppress(OSError):
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
                removed += size
    if removed:
        log.info(f"Removed {removed / 1e6:,.1f} MB of old entries from {entry.parent}, to keep to PREFTUNE_CACHE_GB.")


def _limit_bytes() -> float:
    given = os.environ.get("PREFTUNE_CACHE_GB")
    try:
        gigabytes = float(given or _DEFAULT_GB)
    except ValueError:
        gigabytes = math.nan
    if not gigabytes >= 0:
        raise InputError(f"PREFTUNE_CACHE_GB: expected a number of gigabytes, such as 50, got {given!r}.")
    return gigabytes * 1e9

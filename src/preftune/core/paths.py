"""The cache folder, atomic writes, and other file helpers."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterable
from itertools import count
from pathlib import Path

import xxhash


def cache_root() -> Path:
    """Return the cache folder: `$PREFTUNE_CACHE`, or else `preftune` in the user's cache folder."""
    if chosen := os.environ.get("PREFTUNE_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "preftune"


def write_atomically(path: Path, text: str | Iterable[str]) -> None:
    """Replace `path`, so that a crash or a full disk leaves either the old content or the new."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("w", encoding="utf-8", newline="\n") as file:
            file.writelines([text] if isinstance(text, str) else text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def file_digest(path: Path) -> str:
    """Return a hash of the file's content, in hex."""
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(2**22):
            digest.update(block)
    return digest.hexdigest()


def sync_folder(folder: Path) -> None:
    """Flush a folder to disk, so that new and renamed entries survive a loss of power."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def unused_name(path: Path) -> Path:
    """Return the first of `path`, `path-2`, `path-3` and so on that does not exist."""
    candidates = (path.with_name(f"{path.name}-{number}") if number > 1 else path for number in count(1))
    return next(candidate for candidate in candidates if not candidate.exists())

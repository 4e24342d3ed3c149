"""Creates a new file or folder at `--out`, from a draft, without replacing anything that appeared there meanwhile."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from preftune.core.errors import InputError
from preftune.core.paths import sync_folder

_DRAFT = ".preftune-draft"


def followed(path: Path) -> Path:
    """Return `path` with `~` and symlinks resolved, so that writing to it does not replace a link."""
    return Path(os.path.realpath(path.expanduser()))


def check_new_folder(out: Path) -> None:
    """Raise `InputError` unless `out` is absent or an empty folder."""
    target = followed(out)
    if os.path.lexists(target) and (not target.is_dir() or set(os.listdir(target)) - {_DRAFT}):
        raise InputError(f"{out} is not empty. Name a new or empty folder with --out.")


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """Yield a draft path at which to build a folder, and move the result to `out` on success.

    A draft that a killed command left behind is deleted first.
    """
    target = followed(out)
    # An empty folder stays the same folder: it may be a mount point, or where the user's shell is.
    scratch = target / _DRAFT if target.is_dir() else target.with_name(f".{target.name}{_DRAFT}")
    lock, draft = FileLock(scratch / "lock"), scratch / "folder"
    try:
        scratch.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another command is writing {out}. Wait for it, or name another --out.") from None
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Name another folder with --out.") from None
    try:
        shutil.rmtree(draft, ignore_errors=True)
        check_new_folder(out)
        yield draft
        check_new_folder(out)
        if target.is_dir():
            # Config files go last, since loaders take them as the sign of a complete model.
            for path in sorted(draft.iterdir(), key=lambda path: path.name.endswith("config.json")):
                path.rename(target / path.name)
        else:
            draft.rename(target)
        sync_folder(target.parent)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        lock.release()


def place_new_file(draft: Path, target: Path) -> bool:
    """Move `draft` to `target` unless that exists, and return whether it was moved."""
    try:
        os.link(draft, target)
    except FileExistsError:
        return False
    except OSError:  # a file system without hard links
        if os.path.lexists(target):
            return False
        draft.rename(target)
    draft.unlink(missing_ok=True)
    return True

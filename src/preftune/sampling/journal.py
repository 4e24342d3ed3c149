"""Answers and verdicts on disk as they come, so that a killed job pays for none of them twice."""

from __future__ import annotations

import glob
import json
import os
import threading
from functools import partial
from pathlib import Path
from typing import IO, Any, Self

import xxhash
from filelock import FileLock, Timeout

from preftune.core import world
from preftune.core.errors import InputError, RunError

FORMAT_VERSION = 1
_KIND, _PART = "preftune journal", ".process-"
_HEADER = {"kind": _KIND, "version": FORMAT_VERSION}


def key_of(*parts: Any) -> str:
    """Hash all that decides an entry, so that other settings never find a stale one."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())


class Journal:
    """A store of JSON values by key, appended to a file, or in memory if it has no path. Any thread may add.

    Every process enters and leaves it. All but the first write to a part beside the file, since appends from several
    machines can overwrite each other. The first takes the parts in at the end or, after a failure, at the next start.
    """

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self.entries: dict[str, Any] = {}
        self._file: IO[bytes] | None = None
        self._adding = threading.Lock()

    def __enter__(self) -> Self:
        if self.path is None:
            return self
        self._lock = FileLock(f"{self.path}.lock")
        try:
            self.entries = world.on_main(partial(self._claim, self.path))
            if world.rank():
                self._open(Path(f"{self.path}{_PART}{world.rank()}"))
        except BaseException as error:
            self._close()
            if isinstance(error, OSError):
                raise InputError(
                    f"Cannot write {self.path}: {error.strerror}. Use a folder that can be written."
                ) from None
            raise
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            if self.path is not None and failure is None and world.size() > 1:
                if world.rank():
                    self._close()
                world.all_gather(None)
                world.on_main(partial(self._take_parts, self.path))
        finally:
            self._close()

    def discard(self) -> None:
        """Delete what this process has written."""
        if self._file is not None:
            Path(self._file.name).unlink()

    def _claim(self, path: Path) -> dict[str, Any]:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            raise InputError(f"Another job is writing {path}. Wait for it, or stop it.") from None
        self._open(path)
        self._take_parts(path)
        return self.entries

    def _open(self, path: Path) -> None:
        self._file = path.open("a+b", buffering=0)
        self.entries |= _read(self._file)
        if not self._file.seek(0, os.SEEK_END):
            self._write(_HEADER)

    def _take_parts(self, path: Path) -> None:
        for part in sorted(path.parent.glob(f"{glob.escape(path.name)}{_PART}*")):
            with part.open("r+b") as file:
                for key, value in _read(file).items():
                    self.add(key, value)
            part.unlink()

    def _close(self) -> None:
        if self._file is not None:
            self._file.close()
        if self.path is not None and self._lock.is_locked:
            self._lock.release()
            Path(self._lock.lock_file).unlink(missing_ok=True)

    def add(self, key: str, value: Any) -> None:
        """Store a value, and write it to the file at once."""
        with self._adding:
            self._write([key, value])
            self.entries[key] = value

    def _write(self, content: Any) -> None:
        line = json.dumps(content).encode() + b"\n"
        try:
            while line and self._file is not None:
                line = line[self._file.write(line) :]
        except OSError as error:
            raise RunError(f"Cannot write {self.path}: {error.strerror}. Make room, and go on.") from None


def _read(file: IO[bytes]) -> dict[str, Any]:
    file.seek(0)
    *lines, torn = (content := file.read()).split(b"\n")
    if not json.dumps(_HEADER).encode().startswith(content[: len(_KIND) + 10]):
        raise InputError(f"{file.name} is in the way, and preftune did not write it. Move it.")
    entries: dict[str, Any] = {}
    for number, line in enumerate(lines, 1):
        try:
            if number == 1:
                version = int(json.loads(line)["version"])
            else:
                key, entries[key] = json.loads(line)
        except (ValueError, LookupError, TypeError):
            raise InputError(f"{file.name}, line {number} is damaged. Delete that line.") from None
        if version > FORMAT_VERSION:
            raise InputError(f"{file.name} has format version {version}. Upgrade preftune to read it.")
    file.truncate(len(content) - len(torn))  # a line that a crash cut short
    return entries

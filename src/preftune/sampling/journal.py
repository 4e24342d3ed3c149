"""Answers and verdicts on disk as they come, so that a killed job pays for none of them twice."""

from __future__ import annotations

import json
import threading
from pathlib import Path
from typing import IO, Any, Self

import xxhash
from filelock import FileLock, Timeout

from preftune.core.errors import InputError, RunError

FORMAT_VERSION = 1
_KIND = "preftune journal"


def key_of(*parts: Any) -> str:
    """From everything that decides an entry. Other settings then find nothing, and never something stale."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())


class Journal:
    """JSON values by key, one a line after a header. Without a path they stay in memory. Any thread may add."""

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
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(timeout=0)
            self._file = self.path.open("a+b", buffering=0)
            self._read(self._file)
        except Timeout:
            raise InputError(f"Another job is writing {self.path}. Wait for it, or stop it.") from None
        except BaseException as error:
            self.__exit__()
            if isinstance(error, OSError):
                raise InputError(
                    f"Cannot write {self.path}: {error.strerror}. Use a folder that can be written."
                ) from None
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._file is not None:
            self._file.close()
        if self.path is not None and self._lock.is_locked:
            self._lock.release()
            Path(self._lock.lock_file).unlink(missing_ok=True)

    def add(self, key: str, value: Any) -> None:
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

    def _read(self, file: IO[bytes]) -> None:
        file.seek(0)
        *lines, torn = (content := file.read()).split(b"\n")
        header = {"kind": _KIND, "version": FORMAT_VERSION}
        if not json.dumps(header).encode().startswith(content[: len(_KIND) + 10]):
            raise InputError(f"{self.path} is in the way, and preftune did not write it. Move it.")
        for number, line in enumerate(lines, 1):
            try:
                if number == 1:
                    version = int(json.loads(line)["version"])
                else:
                    key, self.entries[key] = json.loads(line)
            except (ValueError, LookupError, TypeError):
                raise InputError(f"{self.path}, line {number} is damaged. Delete that line.") from None
            if version > FORMAT_VERSION:
                raise InputError(f"{self.path} has format version {version}. Upgrade preftune to read it.")
        file.truncate(len(content) - len(torn))  # a line that a crash cut short
        if not lines:
            self._write(header)

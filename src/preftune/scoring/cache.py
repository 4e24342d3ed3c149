"""Reference scores on disk, keyed by content: one database for a model, one row for a sequence."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from preftune.core.console import log
from preftune.core.errors import RunError
from preftune.core.eviction import use_and_evict
from preftune.core.paths import cache_root
from preftune.core.types import Answer, Tokens

_FORMAT_VERSION = 2
_CHECKSUM_BYTES = 8
_TABLE = "scores (key BLOB PRIMARY KEY, value BLOB)"


def cache_folder(setting: str | bool) -> Path | None:
    """Return the folder that `reference.cache` names, or None if caching is off."""
    if not setting:
        return None
    return Path(setting).expanduser() if isinstance(setting, str) else cache_root() / "reference"


def content_key(prompt: Tokens, answer: Answer | None) -> bytes:
    """Return the cache key of an answer's log-probabilities or, without an answer, of the prompt's last state."""
    digest = xxhash.xxh3_128(len(prompt).to_bytes(8, "little") + prompt.astype("<i4").tobytes())
    if answer is not None:
        digest.update(len(answer.tokens).to_bytes(8, "little") + answer.tokens.astype("<i4").tobytes())
        if answer.scored is not None:
            digest.update(answer.scored.tobytes())
        digest.update(np.array(answer.branches, "<i4").tobytes())
    return digest.digest()


class ScoreCache:
    """An SQLite file of reference scores. Each `put` is one transaction, so an interrupted pass keeps its work.

    A damaged file starts empty, and a damaged row counts as absent, so the reference pass computes them again.
    """

    def __init__(self, folder: Path | None, model_key: str) -> None:
        """Open the model's cache in `folder`. Without a folder, use a temporary file that SQLite deletes."""
        self._path = "" if folder is None else str(folder / f"v{_FORMAT_VERSION}-{model_key}.sqlite")
        self._warned = False
        with self._explained():
            if folder is not None:
                folder.mkdir(parents=True, exist_ok=True)
                if _is_damaged(self._path):
                    self._warn_of_damage()
                    for suffix in ("-journal", ""):
                        Path(self._path + suffix).unlink(missing_ok=True)
            self._database = sqlite3.connect(self._path, timeout=120)
            self._database.execute(f"CREATE TABLE IF NOT EXISTS {_TABLE}")
        if folder is not None:
            use_and_evict(Path(self._path), "v[0-9]*-*.sqlite")

    def get(self, keys: Iterable[bytes]) -> dict[bytes, NDArray[np.float32]]:
        """Return the values of those keys that are stored and undamaged."""
        query = "SELECT key, CAST(value AS BLOB) FROM scores WHERE key = ?"
        with self._explained():
            rows = dict(row for key in keys for row in self._database.execute(query, (key,)))
            if damaged := [key for key, row in rows.items() if not row or row != _sealed(key, row[_CHECKSUM_BYTES:])]:
                self._warn_of_damage()
                with self._database:
                    self._database.executemany("DELETE FROM scores WHERE key = ?", [(key,) for key in damaged])
        return {
            key: np.frombuffer(row, "<f4", offset=_CHECKSUM_BYTES) for key, row in rows.items() if key not in damaged
        }

    def put(self, values: dict[bytes, NDArray[np.float32]]) -> None:
        """Store the values, and leave keys that are already stored as they are."""
        rows = [(key, _sealed(key, value.astype("<f4").tobytes())) for key, value in values.items()]
        with self._explained(), self._database:
            self._database.executemany("INSERT OR IGNORE INTO scores VALUES (?, ?)", rows)

    def close(self) -> None:
        """Close the database."""
        self._database.close()

    def _warn_of_damage(self) -> None:
        if not self._warned:
            self._warned = True
            log.warning(f"The reference cache {self._path} is damaged. What it lost is computed again.")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise RunError(
                f"Cannot use the reference cache {self._path or 'in the temporary folder'}: {error}. "
                "Free some space, delete that file, or set reference.cache to another folder or to false."
            ) from error


def _sealed(key: bytes, value: bytes) -> bytes:
    """Return the value with a checksum in front. SQLite checks a file's structure, but not what its rows hold."""
    return xxhash.xxh3_64_digest(key + value) + value


def _is_damaged(path: str) -> bool:
    with closing(sqlite3.connect(path, timeout=120)) as database:
        try:
            tables = database.execute("SELECT sql FROM sqlite_master WHERE type = 'table'").fetchall()
            (verdict,) = database.execute("PRAGMA integrity_check(1)").fetchone()
        except UnicodeDecodeError:
            return True
        except sqlite3.DatabaseError as error:
            # A lock or a full disk is no reason to delete the file. An error without a code is undecodable text.
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
                return True
            raise
    return verdict != "ok" or tables not in ([], [(f"CREATE TABLE {_TABLE}",)])

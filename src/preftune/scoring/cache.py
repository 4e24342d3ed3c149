"""Reference scores on disk, keyed by content: one database for a model, one row for a sequence."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from preftune.core.errors import RunError
from preftune.core.paths import cache_root
from preftune.core.types import Answer, Tokens

_FORMAT_VERSION = 1


def cache_folder(setting: str | bool) -> Path | None:
    """The folder that `reference.cache` names, if any."""
    if not setting:
        return None
    return Path(setting).expanduser() if isinstance(setting, str) else cache_root() / "reference"


def content_key(prompt: Tokens, answer: Answer | None) -> bytes:
    """The key of an answer's token log-probabilities or, with no answer, of the prompt's last state."""
    digest = xxhash.xxh3_128(len(prompt).to_bytes(8, "little") + prompt.astype("<i4").tobytes())
    if answer is not None:
        digest.update(len(answer.tokens).to_bytes(8, "little") + answer.tokens.astype("<i4").tobytes())
        if answer.scored is not None:
            digest.update(answer.scored.tobytes())
    return digest.digest()


class ScoreCache:
    """Each `put` is one transaction, so an interrupted pass keeps all that it had finished."""

    def __init__(self, folder: Path | None, model_key: str) -> None:
        """With no folder, SQLite uses a temporary file that it deletes."""
        self._path = "" if folder is None else str(folder / f"v{_FORMAT_VERSION}-{model_key}.sqlite")
        with self._explained():
            if folder is not None:
                folder.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(self._path, timeout=120)
            self._database.execute("CREATE TABLE IF NOT EXISTS scores (key BLOB PRIMARY KEY, value BLOB)")

    def get(self, keys: Iterable[bytes]) -> dict[bytes, NDArray[np.float32]]:
        query = "SELECT key, value FROM scores WHERE key = ?"
        with self._explained():
            rows = [row for key in keys for row in self._database.execute(query, (key,))]
        return {key: np.frombuffer(value, "<f4") for key, value in rows}

    def put(self, values: dict[bytes, NDArray[np.float32]]) -> None:
        rows = [(key, value.astype("<f4").tobytes()) for key, value in values.items()]
        with self._explained(), self._database:
            self._database.executemany("INSERT OR IGNORE INTO scores VALUES (?, ?)", rows)

    def close(self) -> None:
        self._database.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise RunError(
                f"Cannot use the reference cache {self._path or 'in the temporary folder'}: {error}. "
                "Free some space, delete that file, or set reference.cache to another folder or to false."
            ) from error

"""What a starting model gave in earlier comparisons, kept on disk by its weights and by what it was asked."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from preftune.core import world
from preftune.core.console import log
from preftune.core.eviction import use_and_evict
from preftune.core.paths import write_atomically
from preftune.sampling.journal import Journal, key_of

_FORMAT_VERSION, _PATTERN = 3, "v[0-9]*-*.json"


class CachedJournal(Journal):
    """A journal in memory that begins with a cache file's entries. It takes no lock, so runs may share the file."""

    def __init__(self, folder: Path, *key: Any) -> None:
        super().__init__()
        self._cache_file = folder / f"v{_FORMAT_VERSION}-{key_of(*key)}.json"
        self.entries = world.on_main(self._read)
        self._saved = len(self.entries)

    def save(self) -> None:
        """Write the entries, if there are new ones. Only the first process does so, and the others do not wait."""
        if world.rank() or len(self.entries) == self._saved:
            return
        file, self._saved = self._cache_file, len(self.entries)
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(file, json.dumps([key_of(self.entries), self.entries]))
        except OSError as error:
            log.warning(f"The starting model's answers are not cached in {file.parent}: {error.strerror}.")
        else:
            use_and_evict(file, _PATTERN)

    def _read(self) -> dict[str, Any]:
        with suppress(OSError, ValueError, TypeError):  # a damaged file counts as absent
            digest, entries = json.loads(self._cache_file.read_bytes())
            use_and_evict(self._cache_file, _PATTERN)
            return dict(entries) if digest == key_of(entries) else {}
        return {}

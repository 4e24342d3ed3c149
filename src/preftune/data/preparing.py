"""Prepares data once, and loads it from the cache afterwards."""

from __future__ import annotations

import json
import shutil
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock

from preftune.core.errors import InputError
from preftune.core.eviction import use_and_evict
from preftune.core.paths import cache_root
from preftune.data.audit.findings import Audit
from preftune.data.audit.report import blocking_errors
from preftune.data.audit.summary import log_audit
from preftune.data.building import BuildSettings, build
from preftune.data.config import DataConfig
from preftune.data.corpus import Corpus
from preftune.data.io.sources import find_sources
from preftune.data.tokenization.encoder import TokenEncoder
from preftune.data.tokenization.images import file_stamp, image_roots
from preftune.data.tokenization.store import TokenStore, read_manifest

_PACKAGE = Path(__file__).parent
_READING_KEYS = {
    "sheet",
    "encoding",
    "format",
    "columns",
    "verdicts",
    "labels",
    "limit",
    "max_pixels",
    "attempts",
    "min_reward",
    "turns",
    "system",
    "version",
}


def prepare(
    config: DataConfig,
    tokenizer: Any,
    *,
    context: int | None,
    vocab_size: int | None = None,
    stop_tokens: Sequence[int] = (),
    rows: Any = None,
    processor: Any = None,
    rewards: bool = False,
    cache: Path | None = None,
) -> Corpus:
    """Return the examples of `config.path`, or of `rows`. Several processes may ask at once; one does the work.

    `cache` is a folder to keep the tokens in, in place of the user's cache.
    """
    sources = find_sources(config.path, config.split, config.subset, rows)
    encoder = TokenEncoder(tokenizer, config, stop_tokens, processor, rewards)
    settings = BuildSettings(sources, config, encoder, context, vocab_size, stop_early=True)
    corpus = load_or_build(settings, cache or cache_root())
    if errors := blocking_errors(corpus.audit, config):
        raise InputError(errors[0])
    return corpus


def announce(corpus: Corpus, name: str) -> None:
    """Log a summary of the corpus's audit under `name`."""
    log_audit(corpus.audit, name)


def load_or_build(settings: BuildSettings, root: Path) -> Corpus:
    """Return the corpus from the cache under `root`, building it first if it is missing or out of date."""
    config, sources = settings.config, settings.sources
    # `error` and `drop` keep the same rows and share a key, so `check` fills the cache that `train` reads.
    key = [
        _code_digest(_PACKAGE),
        [(item.digest, item.split, item.split_named, item.columns, item.tags) for item in sources],
        config.model_dump(mode="json", include=_READING_KEYS),
        settings.encoder.digest(),
        (settings.max_tokens, settings.vocab_size, config.overlong == "truncate"),
    ]
    folder = root / "data-v1" / xxhash.xxh3_128_hexdigest(json.dumps(key, sort_keys=True).encode())
    try:
        if not _is_current(folder, settings):
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                if not _is_current(folder, settings):
                    _build_atomically(settings, folder)
        use_and_evict(folder, "?" * len(folder.name))  # drafts and locks have longer names
        if (stored := read_manifest(folder)) is None:
            raise OSError("it was removed while in use")
        audit = Audit.restored(stored, [source.name for source in sources])
        return Corpus(TokenStore.open(folder), audit, settings.max_tokens)
    except OSError as error:
        raise InputError(
            f"The token cache in {folder.parent} cannot be written: {error.strerror or error}. "
            "Make room there, or set PREFTUNE_CACHE to another folder."
        ) from None


def _is_current(folder: Path, settings: BuildSettings) -> bool:
    """Return whether the cache entry exists and its image files are unchanged. The cache key does not cover those."""
    stored = read_manifest(folder)
    if stored is None or not stored["image_stamps"]:
        return stored is not None
    same_roots = stored["image_roots"] == image_roots(settings.sources, settings.config)
    return same_roots and all(file_stamp(path) == stamp for path, stamp in stored["image_stamps"].items())


def _build_atomically(settings: BuildSettings, folder: Path) -> None:
    draft = folder.with_suffix(".draft")
    # We hold the lock, so anything here was left by a process that died.
    for leftover in (draft, folder):
        shutil.rmtree(leftover, ignore_errors=True)
    draft.mkdir()
    try:
        build(settings, draft)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@cache
def _code_digest(package: Path) -> str:
    """Return a hash of this package's source, so that a release never reuses tokens that other code produced."""
    modules = sorted(package.rglob("*.py"))
    return xxhash.xxh3_64_hexdigest(b"".join(module.read_bytes() for module in modules))

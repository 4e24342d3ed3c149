"""Prepare data once, and find it in the cache afterwards."""

from __future__ import annotations

import json
import shutil
from functools import cache
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock

from preftune.core.errors import InputError
from preftune.core.paths import cache_root
from preftune.data.audit.findings import FINDINGS, Audit, n_rows
from preftune.data.audit.summary import log_audit
from preftune.data.building import BuildSettings, build, refusal
from preftune.data.config import DataConfig
from preftune.data.corpus import Corpus
from preftune.data.io.sources import Source, find_sources
from preftune.data.tokenization.encoder import TokenEncoder
from preftune.data.tokenization.store import FORMAT, TokenStore, read_manifest


def prepare(
    config: DataConfig,
    tokenizer: Any,
    *,
    context: int | None,
    vocab_size: int | None = None,
    rows: Any = None,
) -> Corpus:
    """The examples of `config.path`, or of `rows`. Several processes may ask at once; one does the work."""
    max_tokens = token_limit(config, context)
    corpus = cached(
        find_sources(config.path, config.split, config.subset, rows),
        config,
        tokenizer,
        max_tokens,
        vocab_size,
        stop_early=True,
    )
    if errors := refusals(corpus, config):
        raise errors[0]
    return corpus


def announce(corpus: Corpus, name: str) -> None:
    log_audit(corpus.audit, name)


def token_limit(config: DataConfig, context: int | None) -> int | None:
    if config.max_tokens and context and config.max_tokens > context:
        raise InputError(
            f"data.max_tokens: {config.max_tokens:,} is more than the model's context of {context:,} tokens. "
            "Lower it, or leave it out."
        )
    return config.max_tokens or context


def refusals(corpus: Corpus, config: DataConfig) -> list[InputError]:
    """Why training would not start on this corpus: the first row of each kind, or that none is left."""
    audit = corpus.audit
    firsts = sorted((*rows[0], kind) for kind, rows in audit.listed.items())
    found = (refusal(kind, config, audit.where(source, row), detail) for source, row, detail, kind in firsts)
    errors = [error for error in found if error]
    if errors or len(corpus):
        return errors
    reasons = [
        f"{n_rows(audit.totals[kind])} {FINDINGS[kind].about}, the first at {audit.where(source, row)}"
        + (f" ({detail})" if detail else "")
        for source, row, detail, kind in firsts
        if FINDINGS[kind].effect == "dropped"
    ]
    return [InputError(f"{', '.join(audit.names[:5])}: no usable rows. Found {'; '.join(reasons) or 'no rows'}.")]


def cached(
    sources: list[Source],
    config: DataConfig,
    tokenizer: Any,
    max_tokens: int | None,
    vocab_size: int | None,
    stop_early: bool,
) -> Corpus:
    encoder = TokenEncoder(tokenizer, config)
    job = BuildSettings(sources, config, encoder, max_tokens, vocab_size, stop_early)
    # Stopping and dropping leave the same rows, so `check` fills the cache that `train` reads.
    key = [
        _code_digest(),
        [(item.digest, item.split, item.split_named, item.columns, item.tags) for item in sources],
        config.model_dump(mode="json", include={"format", "columns", "verdicts", "limit"}),
        encoder.digest(),
        (max_tokens, vocab_size, config.overlong == "truncate"),
    ]
    name = xxhash.xxh3_128_hexdigest(json.dumps(key, sort_keys=True).encode())
    folder = cache_root() / f"data-v{FORMAT}" / name
    try:
        if read_manifest(folder) is None:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                if read_manifest(folder) is None:
                    _build_atomically(job, folder)
        return opened(job, folder)
    except OSError as error:
        raise InputError(
            f"The token cache in {folder.parent} cannot be written: {error.strerror or error}. "
            "Make room there, or set PREFTUNE_CACHE to another folder."
        ) from None


def opened(job: BuildSettings, folder: Path) -> Corpus:
    stored = read_manifest(folder)
    if stored is None:
        raise OSError("it was removed while in use")
    audit = Audit.restored(stored, [source.name for source in job.sources])
    return Corpus(TokenStore.open(folder), audit, job.max_tokens)


def _build_atomically(job: BuildSettings, folder: Path) -> None:
    draft = folder.with_suffix(".draft")
    # Under the lock, whatever lies here was left by a process that died.
    for leftover in (draft, folder):
        shutil.rmtree(leftover, ignore_errors=True)
    draft.mkdir()
    try:
        build(job, draft)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@cache
def _code_digest() -> str:
    """A release that reads or encodes rows differently must not reuse an older one's tokens."""
    modules = sorted(Path(__file__).parent.rglob("*.py"))
    return xxhash.xxh3_64_hexdigest(b"".join(module.read_bytes() for module in modules))

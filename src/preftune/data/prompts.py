"""Prompts to answer, each with its tokens and its row's columns."""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from preftune.core.console import log
from preftune.core.errors import InputError
from preftune.core.paths import cache_root
from preftune.core.types import Example
from preftune.data.audit.findings import Audit
from preftune.data.audit.report import blocking_errors
from preftune.data.audit.summary import log_audit
from preftune.data.building import BuildSettings
from preftune.data.config import DataConfig
from preftune.data.corpus import Corpus
from preftune.data.formats.layouts import LAYOUTS
from preftune.data.io.rows import Row, field_name
from preftune.data.io.sources import find_sources
from preftune.data.preparing import load_or_build
from preftune.data.prompt_rows import IMAGE_FIELDS, PromptReader
from preftune.data.tokenization.chat_template import ChatTemplate, custom_template
from preftune.data.tokenization.encoder import CharacterEncoder, TokenEncoder

_FEW_KINDS = 10
# What would change the reading of a written row.
_RESERVED = LAYOUTS["canonical"].fields.union(IMAGE_FIELDS)


@dataclass(frozen=True, eq=False)
class Prompt:
    """A prompt as the sampler, the judges and a written row need it."""

    example: Example  # with no answers
    key: int  # equal for equal prompts
    form: dict[str, Any]  # a canonical row, without answers
    columns: dict[str, Any]  # the row as the file has it
    templated: bool = False  # its file's prompts have already been through a chat template

    @property
    def written(self) -> str | list[dict[str, Any]]:
        """Return the prompt as text or messages, without the chat template."""
        return self.form["prompt"]

    @property
    def messages(self) -> list[dict[str, Any]]:
        """Return the prompt as messages, in which plain text is one user turn."""
        return [{"role": "user", "content": self.written}] if isinstance(self.written, str) else self.written

    def with_answers(self, answers: list[dict[str, Any]]) -> dict[str, Any]:
        """Return a canonical row of this prompt and `answers`, ready to train on, with the user's other columns."""
        own = {key: value for key, value in self.columns.items() if field_name(key) not in _RESERVED}
        return self.form | {"answers": answers} | own


class Prompts(Sequence[Prompt]):
    """Distinct prompts. `corpus` holds them in the same order, each with an answer that only ends the turn."""

    def __init__(self, corpus: Corpus, columns: dict[str, Row], tokenizer: Any) -> None:
        self.corpus, self.columns, self._tokenizer = corpus, columns, tokenizer
        self._keys = corpus.prompt_keys

    def __len__(self) -> int:
        return len(self.corpus)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.within(self.corpus[index])
        example, form = self.corpus[index], self.corpus.canonical(index)
        columns = self.columns.get(example.source, {})
        dropped = ("answers",) if "prompt" not in form or columns.get("prompt_ids") else ("answers", "prompt_ids")
        if "prompt" not in form:
            form["prompt"] = self._tokenizer.decode(example.prompt.tolist())
        form = {key: value for key, value in form.items() if key not in dropped}
        return Prompt(
            replace(example, answers=()), int(self._keys[index]), form, columns, self.corpus.is_templated(index)
        )

    def by_key(self, key: int) -> Prompt:
        """Return the prompt whose `Prompt.key` this is."""
        return self[self._indices[key]]

    @cached_property
    def _indices(self) -> dict[int, int]:
        return {key: index for index, key in enumerate(self._keys.tolist())}

    @property
    def columns_digest(self) -> str:
        """Return a hash of the rows' columns, which a judge may read beside the prompts."""
        return xxhash.xxh3_128_hexdigest(b"".join(_as_bytes(self.columns.get(one.source, {})) for one in self.corpus))

    def within(self, view: Corpus) -> Prompts:
        """Return the prompts in a view of `corpus`, such as one side of `split_holdout`."""
        return Prompts(view, self.columns, self._tokenizer)


def _as_bytes(row: Row) -> bytes:
    """Serialize a row without its images for hashing. Memory addresses are removed, so every process agrees."""
    own = sorted((str(key), value) for key, value in row.items() if field_name(str(key)) not in IMAGE_FIELDS)
    return re.sub(r" at 0x\w+", "", json.dumps(own, default=str)).encode()


def end_of_turn(config: DataConfig, tokenizer: Any, processor: Any = None) -> int | None:
    """Return the id of the control token with which the chat template ends an answer, or None."""
    source = custom_template(config) or getattr(processor, "chat_template", None)
    token = (source or tokenizer.chat_template) and ChatTemplate(tokenizer, source).stop_token
    return tokenizer.convert_tokens_to_ids(token) if token else None


def read_prompts(
    config: DataConfig,
    tokenizer: Any,
    *,
    context: int | None,
    vocab_size: int | None = None,
    stop_tokens: Sequence[int] = (),
    rows: Any = None,
    name: str = "prompts",
    processor: Any = None,
    rewards: bool = False,
    tasks: bool = False,
) -> Prompts:
    """Read the distinct prompts of `config.path`, or of `rows`. Without a tokenizer, their tokens are characters.

    With `tasks`, an environment starts from each row: it needs no prompt, and its other columns tell it apart.
    """
    reader = PromptReader(find_sources(config.path, config.split, config.subset, rows), config, tokenizer, tasks)
    encoder = (
        CharacterEncoder() if tokenizer is None else TokenEncoder(tokenizer, config, stop_tokens, processor, rewards)
    )
    settings = BuildSettings(reader.sources, reader.config, encoder, context, vocab_size, stop_early=True)
    corpus = load_or_build(settings, cache_root())
    if errors := blocking_errors(corpus.audit, config):
        raise InputError(errors[0])
    if "ids" in corpus.audit.readings and tokenizer is None:
        raise InputError("The prompts are token ids, which need their tokenizer. Pass --model.")
    log_audit(about_prompts(corpus.audit), name)
    columns = reader.columns(corpus)
    if tasks:
        keys = [xxhash.xxh3_64_intdigest(_as_bytes(columns[example.source])) for example in corpus]
        if len(set(keys)) < _FEW_KINDS:  # the rows are placeholders, and the environment draws the tasks
            keys = [xxhash.xxh3_64_intdigest(f"{key} {index}".encode()) for index, key in enumerate(keys)]
        corpus = corpus.with_keys(keys, by_prompt=len(np.unique(corpus.prompt_keys)) >= _FEW_KINDS)
    firsts = np.sort(np.unique(corpus.prompt_keys, return_index=True)[1])
    if repeats := np.setdiff1d(np.arange(len(corpus)), firsts).tolist():
        first = corpus[repeats[0]].source
        log.warning(f"{name}: left out {len(repeats):,} that repeat an earlier prompt, the first at {first}")
    return Prompts(corpus.select(firsts), columns, tokenizer)


def prepare_each(
    config: DataConfig,
    tokenizer: Any,
    *,
    rows: Any,
    context: int | None,
    vocab_size: int | None = None,
    stop_tokens: Sequence[int] = (),
    processor: Any = None,
    rewards: bool = False,
) -> Corpus:
    """Tokenise the prompt of each row, in order and with any repeats. Nothing is cached, logged or dropped."""
    config = config.with_values(invalid="error", overlong="error")
    reader = PromptReader(find_sources(None, None, None, rows), config, tokenizer)
    encoder = TokenEncoder(tokenizer, config, stop_tokens, processor, rewards)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:  # the corpus keeps its files mapped
        settings = BuildSettings(reader.sources, reader.config, encoder, context, vocab_size, stop_early=True)
        corpus = load_or_build(settings, Path(scratch))
    if errors := blocking_errors(corpus.audit, config):
        raise InputError(errors[0])
    return corpus


def about_prompts(audit: Audit) -> Audit:
    """Return an audit without the findings that are about answers."""
    about_answers = ("blank", "duplicate", "stop_added", "lost_text", "edited")
    totals = {kind: count for kind, count in audit.totals.items() if kind not in about_answers}
    sources = [replace(info, layout="") for info in audit.sources]
    return replace(audit, totals=totals, sources=sources)

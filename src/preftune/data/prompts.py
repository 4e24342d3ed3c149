"""Prompts to answer: from a file of prompts alone, or from any layout, whose answers are then not read.

Each row is given one empty answer and prepared as training data is, so a prompt has the tokens that it trains with.
"""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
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
from preftune.data.formats.columns import ColumnMapper
from preftune.data.formats.fields import MEDIA_FIELDS, PROMPT_FIELDS, prompt_field, prompt_of
from preftune.data.formats.layouts import FIELDS, LAYOUTS, Layout
from preftune.data.formats.marks import without_mark
from preftune.data.formats.pictures import OTHER_PICTURE_FIELDS, refuse_unread_pictures
from preftune.data.formats.records import Record
from preftune.data.io.files import inner_suffix
from preftune.data.io.lines import text_lines
from preftune.data.io.rows import Row, RowError, Rows, field_name
from preftune.data.io.sources import Source, find_sources
from preftune.data.io.text_encoding import as_utf8
from preftune.data.io.values import as_json, as_token_ids
from preftune.data.preparing import load_or_build
from preftune.data.tokenization.chat_template import ChatTemplate, custom_template
from preftune.data.tokenization.encoder import CharacterEncoder, TokenEncoder

NO_PROMPT = "(from the environment)"  # stands in a row that has none, and the model never reads it
_SAMPLE_ROWS, _FEW_KINDS = 200, 10
_PICTURE_FIELDS = *MEDIA_FIELDS, *OTHER_PICTURE_FIELDS
_BESIDE_A_PROMPT = ("system", "tools", "chat_template_kwargs", "weight", "split", *_PICTURE_FIELDS)
# What would change the reading of a written row.
_RESERVED = LAYOUTS["canonical"].fields.union(_PICTURE_FIELDS)
# Their readers need an answer or a verdict that a prompt can do without.
_NEED_MORE = ("single", "labelled", "verdict", "token-ids")


@dataclass(frozen=True, eq=False)
class Prompt:
    example: Example  # with no answers
    key: int  # equal for equal prompts
    form: dict[str, Any]  # a canonical row, without answers
    columns: dict[str, Any]  # the row as the file has it
    templated: bool = False  # its file's prompts have already been through a chat template

    @property
    def written(self) -> str | list[dict[str, Any]]:
        """Text or messages, without the chat template."""
        return self.form["prompt"]

    @property
    def messages(self) -> list[dict[str, Any]]:
        return [{"role": "user", "content": self.written}] if isinstance(self.written, str) else self.written

    def with_answers(self, answers: list[dict[str, Any]]) -> dict[str, Any]:
        """A row that trains as it is, and keeps the user's own columns."""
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
        return self[self._places[key]]

    @cached_property
    def _places(self) -> dict[int, int]:
        return {key: place for place, key in enumerate(self._keys.tolist())}

    @property
    def columns_digest(self) -> str:
        """Of what a judge may read beside the prompts."""
        return xxhash.xxh3_128_hexdigest(b"".join(_as_bytes(self.columns.get(one.source, {})) for one in self.corpus))

    def within(self, view: Corpus) -> Prompts:
        """Those in a view of `corpus`, such as a side of `split_holdout`."""
        return Prompts(view, self.columns, self._tokenizer)


def _as_bytes(row: Row) -> bytes:
    """The same in every process: an object's address is left out."""
    own = sorted((str(key), value) for key, value in row.items() if field_name(str(key)) not in _PICTURE_FIELDS)
    return re.sub(r" at 0x\w+", "", json.dumps(own, default=str)).encode()


def end_of_turn(config: DataConfig, tokenizer: Any, processor: Any = None) -> int | None:
    """The control token with which the chat template ends an answer, if any."""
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
    """The prompts of `config.path`, or of `rows`. Without a tokenizer, their tokens are characters.

    With `tasks`, an environment starts from each row: it needs no prompt, and its other columns tell it apart.
    """
    sources = find_sources(config.path, config.split, config.subset, rows)
    encoder = (
        CharacterEncoder() if tokenizer is None else TokenEncoder(tokenizer, config, stop_tokens, processor, rewards)
    )
    settings = BuildSettings(
        *as_answered(sources, config, tokenizer, tasks), encoder, context, vocab_size, stop_early=True
    )
    corpus = load_or_build(settings, cache_root())
    if errors := blocking_errors(corpus.audit, config):
        raise InputError(errors[0])
    if "ids" in corpus.audit.readings and tokenizer is None:
        raise InputError("The prompts are token ids, which need their tokenizer. Pass --model.")
    log_audit(about_prompts(corpus.audit), name)
    columns = _columns(corpus, config, sources)
    if tasks:
        keys = [xxhash.xxh3_64_intdigest(_as_bytes(columns[example.source])) for example in corpus]
        if len(set(keys)) < _FEW_KINDS:  # the rows are placeholders, and the environment draws the tasks
            keys = [xxhash.xxh3_64_intdigest(f"{key} {place}".encode()) for place, key in enumerate(keys)]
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
    sources, plain = as_answered(find_sources(None, None, None, rows), config, tokenizer)
    encoder = TokenEncoder(tokenizer, config, stop_tokens, processor, rewards)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:  # the corpus keeps its files mapped
        corpus = load_or_build(BuildSettings(sources, plain, encoder, context, vocab_size, True), Path(scratch))
    if errors := blocking_errors(corpus.audit, config):
        raise InputError(errors[0])
    return corpus


def as_answered(
    sources: Sequence[Source], config: DataConfig, tokenizer: Any, tasks: bool = False
) -> tuple[list[Source], DataConfig]:
    """The sources with an empty answer to each prompt, and the settings to read them by."""
    plain = config.model_copy(update={"columns": {}, "format": "canonical", "verdicts": None, "labels": None})
    end = getattr(tokenizer, "eos_token_id", None) or 0
    return [_with_empty_answers(source, config, end, tasks) for source in sources], plain


def columns_of(corpus: Corpus, config: DataConfig, rows: Any = None) -> dict[str, Row]:
    """The rows as the files have them, by `Example.source`. `corpus` was read from `config` or `rows`."""
    return _columns(corpus, config, find_sources(config.path, config.split, config.subset, rows))


def _columns(corpus: Corpus, config: DataConfig, sources: Sequence[Source]) -> dict[str, Row]:
    found, most = {}, config.limit and config.limit + corpus.audit.other_split
    for index, source in enumerate(sources[: len(corpus.audit.sources)]):
        with _opened(source, config) as rows:
            for number, raw in islice(rows.items, most):
                found[corpus.audit.where(index, number)] = raw if isinstance(raw, dict) else {"prompt": raw}
    return found


def holds_prompts_alone(config: DataConfig, rows: Any = None) -> bool:
    """Whether the first rows have prompts, and nothing that training would read as an answer."""
    source, has_prompts = find_sources(config.path, config.split, config.subset, rows)[0], False
    with _opened(source, config) as opened:
        rename = _mapper(source, config, opened)
        for _, raw in islice(opened.items, _SAMPLE_ROWS):
            with suppress(RowError):
                row = _renamed(rename, raw)
                has_prompts |= bool(prompt_field(row) or row.get("prompt_ids"))
                layout = _layout(row)
                if "chosen" in row or (layout and (layout.name == "verdict" or layout.read(row))):
                    return False
    return has_prompts and not config.format


def raw_rows(config: DataConfig, rows: Any = None) -> Iterator[Row]:
    """Yield the rows of every source as the files have them, without those that are no objects."""
    for source in find_sources(config.path, config.split, config.subset, rows):
        with _opened(source, config) as opened:
            yield from (raw for _, raw in islice(opened.items, config.limit) if isinstance(raw, dict))


def _renamed(rename: ColumnMapper, raw: Any) -> Row:
    return {"prompt": raw} if isinstance(raw, str) else rename(raw)


def _layout(row: Row) -> Layout | None:
    return next((layout for layout in LAYOUTS.values() if layout.fits(row)), None)


def about_prompts(audit: Audit) -> Audit:
    about_answers = ("blank", "duplicate", "stop_added", "lost_text", "edited")
    totals = {kind: count for kind, count in audit.totals.items() if kind not in about_answers}
    sources = [replace(info, layout="") for info in audit.sources]
    return replace(audit, totals=totals, sources=sources)


def _mapper(source: Source, config: DataConfig, rows: Rows) -> ColumnMapper:
    columns = {field: column for field, column in source.columns.items() if field in FIELDS} | config.columns
    return ColumnMapper(columns, source.tags, rows.all_text, config.version)


def _with_empty_answers(source: Source, config: DataConfig, end: int, tasks: bool) -> Source:
    """`end` is the token that each answer consists of."""
    forced = LAYOUTS[config.format] if config.format else None

    def rewritten(rename: ColumnMapper, raw: Any, is_text: bool) -> Row | RowError:
        try:
            if is_text and isinstance(raw, dict):  # a judge reads the other columns
                as_utf8(json.dumps(as_json(raw, ""), ensure_ascii=False))
            row = _renamed(rename, raw)
            if tasks and not prompt_field(row) and not row.get("prompt_ids"):
                row = {field: row[field] for field in _BESIDE_A_PROMPT if field in row} | {"prompt": NO_PROMPT}
            return _answered(row, forced, end, config.version)
        except RowError as error:
            return error.copy()

    @contextmanager
    def opened(*_: Any) -> Iterator[Rows]:
        with _opened(source, config) as rows:
            rename = _mapper(source, config, rows)
            items = ((number, rewritten(rename, raw, rows.encoding is not None)) for number, raw in rows.items)
            yield replace(rows, items=items, all_text=False)

    digest = json.dumps(
        ["tasks" if tasks else "prompts", source.digest, source.columns, source.tags, config.columns, config.format]
    )
    return replace(source, digest=digest, open=opened, columns={}, tags={})


def _answered(row: Row, forced: Layout | None, end: int, version: int) -> Row:
    record = _record(row, forced, prefills=version > 1)
    if not record.pictures and row.keys().isdisjoint(_PICTURE_FIELDS):
        refuse_unread_pictures(record, row)
    kept = {field: row[field] for field in _BESIDE_A_PROMPT if field in row} | record.canonical()
    kept.pop("final_token", None)
    if isinstance(record.prompt, list):
        kept["prompt"] = list(map(without_mark, kept["prompt"]))
    as_sampled = version > 1 or record.prompt_ids is not None  # which then follows the whole generation prompt
    return kept | {"answers": [{"text": ""} | ({"token_ids": [end]} if as_sampled else {})]}


def _record(row: Row, forced: Layout | None, prefills: bool) -> Record:
    layout = forced or _layout(row)
    if layout is not None and layout.name not in _NEED_MORE:
        try:
            return layout.read(row)
        except RowError:
            if prompt_field(row) is None:  # else the fault is in an answer, or in a column that only looks like one
                raise
    if row.get("prompt_ids") is not None:
        return Record(None, [], as_token_ids(row["prompt_ids"], "prompt_ids"))
    if row.keys().isdisjoint(PROMPT_FIELDS):
        columns = ", ".join(f"`{key[:60]}`" for key in list(row)[:20]) or "none"
        raise RowError(f"it has no `prompt` or `messages`. Name the column in data.columns.prompt; it has {columns}")
    prompt = prompt_of(row)
    # As in TRL, an assistant's turn that ends a `prompt` is to be continued. One that ends `messages` is the answer.
    is_prefill = prefills and prompt_field(row) == "prompt" and len(prompt) > 1
    if isinstance(prompt, list) and prompt[-1]["role"] == "assistant" and not is_prefill:
        prompt = prompt[:-1]
        if not prompt:
            raise RowError("it holds an answer but no prompt before it", prompt_field(row) or "")
    return Record(prompt, [])


@contextmanager
def _opened(source: Source, config: DataConfig) -> Iterator[Rows]:
    if source.path and inner_suffix(source.path) in (".txt", ""):
        with text_lines(source.path, config.encoding) as lines:
            if lines is not None:
                yield lines
                return
    fields = FIELDS.union(map(field_name, config.columns.values()))
    with source.open(fields, config.sheet, config.encoding, config.version) as rows:
        yield rows

"""Reads a file's rows as prompts, from a file of prompts alone or from any layout, ignoring its answers.

The token cache holds each prompt as an example whose answer only ends the turn. That gives a prompt the tokens that it
trains with and leaves it at least one to answer in, and the fingerprints of stored runs include that answer.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from preftune.data.config import DataConfig
from preftune.data.corpus import Corpus
from preftune.data.formats.columns import ColumnMapper
from preftune.data.formats.fields import MEDIA_FIELDS, PROMPT_FIELDS, prompt_field, prompt_of
from preftune.data.formats.images import OTHER_IMAGE_FIELDS, refuse_unread_images
from preftune.data.formats.layouts import FIELDS, LAYOUTS, Layout
from preftune.data.formats.marks import without_mark
from preftune.data.formats.records import Record
from preftune.data.io.files import inner_suffix
from preftune.data.io.lines import text_lines
from preftune.data.io.rows import Row, RowError, Rows, field_name
from preftune.data.io.sources import Source, find_sources
from preftune.data.io.text_encoding import as_utf8
from preftune.data.io.values import as_json, as_token_ids

IMAGE_FIELDS = *MEDIA_FIELDS, *OTHER_IMAGE_FIELDS
NO_PROMPT = "(from the environment)"  # the placeholder for a row without a prompt, which the model never reads
_SAMPLE_ROWS = 200
_BESIDE_A_PROMPT = ("system", "tools", "chat_template_kwargs", "weight", "split", *IMAGE_FIELDS)
# These layouts require an answer or a verdict, which a prompt does not need.
_NEED_MORE = ("single", "labelled", "verdict", "token-ids")


class PromptReader:
    """A wrapper that presents sources as prompts to tokenize, and keeps their raw rows from the same pass."""

    def __init__(self, sources: Sequence[Source], config: DataConfig, tokenizer: Any, tasks: bool = False) -> None:
        """Wrap the sources. With `tasks`, an environment starts from each row, so a row needs no prompt."""
        self._given, self._config, self._tasks = sources, config, tasks
        self._end = getattr(tokenizer, "eos_token_id", None) or 0
        self._read: dict[int, list[tuple[int, Any]]] = {}  # each source's numbered rows, once it has been opened
        # The sources and the config to build a corpus from.
        self.sources = [self._as_prompts(index, source) for index, source in enumerate(sources)]
        self.config = config.with_values(columns={}, format="canonical", verdicts=None, labels=None)

    def columns(self, corpus: Corpus) -> dict[str, Row]:
        """Return the rows as the files have them, by `Example.source`. A file is read now if its tokens were cached."""
        return _columns(corpus, self._config, self._given, self._read)

    def _as_prompts(self, index: int, source: Source) -> Source:
        config = self._config

        def items(rows: Rows) -> Iterator[tuple[int, Row | RowError]]:
            rename, read = _mapper(source, config, rows), self._read.setdefault(index, [])
            for number, raw in rows.items:
                read.append((number, raw))
                yield number, self._canonical(rename, raw, is_text=rows.encoding is not None)

        @contextmanager
        def opened(*_: Any) -> Iterator[Rows]:
            with _opened(source, config) as rows:
                yield replace(rows, items=items(rows), all_text=False)

        kind = "tasks" if self._tasks else "prompts"
        digest = json.dumps([kind, source.digest, source.columns, source.tags, config.columns, config.format])
        return replace(source, digest=digest, open=opened, columns={}, tags={})

    def _canonical(self, rename: ColumnMapper, raw: Any, is_text: bool) -> Row | RowError:
        config = self._config
        try:
            if is_text and isinstance(raw, dict):  # a judge reads the other columns
                as_utf8(json.dumps(as_json(raw, ""), ensure_ascii=False))
            row = _renamed(rename, raw)
            if self._tasks and not prompt_field(row) and not row.get("prompt_ids"):
                row = {field: row[field] for field in _BESIDE_A_PROMPT if field in row} | {"prompt": NO_PROMPT}
            return _answered(row, LAYOUTS[config.format] if config.format else None, self._end, config.version)
        except RowError as error:
            return error.copy()


def columns_of(corpus: Corpus, config: DataConfig, rows: Any = None) -> dict[str, Row]:
    """Read the rows as the files have them, by `Example.source`. `corpus` was read from `config` or `rows`."""
    return _columns(corpus, config, find_sources(config.path, config.split, config.subset, rows), {})


def _columns(
    corpus: Corpus, config: DataConfig, sources: Sequence[Source], read: dict[int, list[tuple[int, Any]]]
) -> dict[str, Row]:
    found, most = {}, config.limit and config.limit + corpus.audit.other_split
    for index, source in enumerate(sources[: len(corpus.audit.sources)]):
        if index not in read:
            with _opened(source, config) as rows:
                read[index] = list(islice(rows.items, most))
        for number, raw in read[index][:most]:
            found[corpus.audit.where(index, number)] = raw if isinstance(raw, dict) else {"prompt": raw}
    return found


def holds_prompts_alone(config: DataConfig, rows: Any = None) -> bool:
    """Return whether the first rows have prompts, and nothing that training would read as an answer."""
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


def _mapper(source: Source, config: DataConfig, rows: Rows) -> ColumnMapper:
    columns = {field: column for field, column in source.columns.items() if field in FIELDS} | config.columns
    return ColumnMapper(columns, source.tags, rows.all_text, config.version)


def _answered(row: Row, forced: Layout | None, end: int, version: int) -> Row:
    record = _record(row, forced, prefills=version > 1)
    if not record.images and row.keys().isdisjoint(IMAGE_FIELDS):
        refuse_unread_images(record, row)
    kept = {field: row[field] for field in _BESIDE_A_PROMPT if field in row} | record.canonical()
    kept.pop("final_token", None)
    if isinstance(record.prompt, list):
        kept["prompt"] = list(map(without_mark, kept["prompt"]))
    as_sampled = version > 1 or record.prompt_ids is not None  # such an answer follows the whole generation prompt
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

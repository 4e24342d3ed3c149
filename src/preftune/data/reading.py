"""From sources to records, in order."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from preftune.core.errors import InputError, did_you_mean
from preftune.data.audit.findings import Audit, Location, SourceInfo
from preftune.data.config import DataConfig
from preftune.data.formats.columns import ColumnMapper, has_column
from preftune.data.formats.detect import detect_layout, with_verdicts
from preftune.data.formats.fields import PROMPT_FIELDS, add_common_fields, prompt_field
from preftune.data.formats.layouts import FIELDS, LAYOUTS, Layout
from preftune.data.formats.records import MAX_ANSWERS, Record, rank_by_reward
from preftune.data.io.rows import MAX_RECORD_SIZE, TOO_LARGE, Row, RowError, Rows, field_name
from preftune.data.io.sources import Source
from preftune.data.io.values import describe

_SAMPLE_ROWS = 200
_to_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


@dataclass(slots=True)
class ParsedRow:
    """A record with its place and its canonical JSON."""

    place: Location
    record: Record
    written: bytes


@dataclass(slots=True)
class BadRow:
    place: Location
    problem: str


def read_rows(sources: Sequence[Source], config: DataConfig, audit: Audit) -> Iterator[ParsedRow | BadRow]:
    """Every record or fault. `audit` learns each source's layout and how many rows were read."""
    for index, source in enumerate(sources):
        if audit.read == config.limit:
            return
        columns = {**source.columns, **config.columns}
        named = (field_name(part) for column in columns.values() for part in (column, column.split(".")[0]))
        with source.open(FIELDS.union(named)) as rows:
            info = SourceInfo(rows.unit, notes=[rows.note] if rows.note else [])
            audit.sources.append(info)
            for number, result in _records(source, rows, config, audit, info):
                yield _entry((index, number), result)


def _entry(place: Location, record: Record | RowError) -> ParsedRow | BadRow:
    if isinstance(record, RowError):
        return BadRow(place, str(record))
    written = _to_json(record.canonical())
    if len(written) > MAX_RECORD_SIZE:
        return BadRow(place, TOO_LARGE)
    try:
        return ParsedRow(place, record, written.encode())
    except UnicodeEncodeError as error:
        near = written[max(error.start - 20, 0) : error.start].rpartition('"')[2]
        return BadRow(place, f"the text after {near!r} is not valid Unicode. Save the file as UTF-8")


def _records(
    source: Source, rows: Rows, config: DataConfig, audit: Audit, info: SourceInfo
) -> Iterator[tuple[int, Record | RowError]]:
    sample = list(islice(rows.items, _SAMPLE_ROWS))
    if not sample:
        info.warnings.append("it holds no rows")
        return
    raws = [raw for _, raw in sample if isinstance(raw, dict)]
    described = {field: column for field, column in source.columns.items() if field in FIELDS}
    if described:
        info.notes.append("column names come from dataset_info.json")
    rename = ColumnMapper({**described, **config.columns}, source.tags, rows.all_text)
    layout = _layout(source, sample, raws, rename, config, info)
    spelling = {field_name(key): str(key) for raw in raws for key in raw} | dict(rename.columns)

    splits: set[str] = set()
    merged: dict[str, tuple[int, Record]] = {}
    for number, raw in chain(sample, rows.items):
        result: Record | RowError
        try:
            row = _row(raw, rename)
            if isinstance(split := row.get("split"), str):
                if len(splits) < 20:
                    splits.add(split)
                if source.split not in (None, split):
                    audit.other_split += 1
                    continue
            result = add_common_fields(layout.read(row), row)
            if layout.merges_rows:
                audit.merged += _merge(merged, number, result)
        except RowError as error:
            result = RowError(
                error.problem + _other_layout(raw, rename, layout), spelling.get(error.field, error.field)
            )
        audit.read += 1
        if isinstance(result, RowError) or not layout.merges_rows:
            yield number, result
        if audit.read == config.limit:
            break
    for number, record in merged.values():
        rank_by_reward(record.answers, [answer.reward or 0.0 for answer in record.answers])
        yield number, record
    _note_splits(source, sorted(splits), info)


def _row(raw: Any, rename: ColumnMapper) -> Row:
    if isinstance(raw, dict):
        return rename(raw)
    if isinstance(raw, RowError):
        raise raw
    raise RowError(f"a row must be an object with named fields, got {describe(raw)}")


def _layout(
    source: Source,
    sample: list[tuple[int, Any]],
    raws: list[dict[Any, Any]],
    rename: ColumnMapper,
    config: DataConfig,
    info: SourceInfo,
) -> Layout:
    keys = list(dict.fromkeys(str(key) for raw in raws for key in raw))
    for field, column in config.columns.items():
        if raws and not any(has_column(raw, column) for raw in raws):
            raise InputError(
                f"{source.name}: data.columns.{field} names the column `{column}`, which the rows lack. "
                f"{did_you_mean(column, keys[:100])}"
            )
    rows, first_fault = [], ""
    for number, raw in sample:
        try:
            rows.append(_row(raw, rename))
        except RowError as error:
            first_fault = first_fault or f"{source.name}, {info.unit} {number}: {error}."
    if not rows:
        raise InputError(first_fault)
    layout = detect_layout(source.name, rows, keys, f"{info.unit} {sample[0][0]}", config.columns, config.format)
    meanings = config.verdicts.meanings() if config.verdicts else None
    layout = with_verdicts(source.name, layout, rows, config.columns.get("verdict"), meanings)
    named = {field_name(column.split(".")[0]) for column in rename.columns.values()}
    info.layout, info.about = layout.name, layout.about
    info.unused = [key for key in keys[:100] if field_name(key) not in layout.fields | named]
    for column in _left_out_of_prompts(rows, layout):
        info.warnings.append(f"the text in `{column}` is not part of the prompt. If it should be, join the two columns")
    if layout.note:
        info.warnings.append(layout.note)
    return layout


def _left_out_of_prompts(rows: list[Row], layout: Layout) -> list[str]:
    """Columns that sound like a prompt, lost to one that comes before them, and are no copy of it."""
    found: dict[str, None] = {}
    for row in rows:
        taken = prompt_field(row)
        synonyms = [key for key in PROMPT_FIELDS if key != taken and isinstance(row.get(key), str)]
        try:
            prompt = layout.read(row).prompt if synonyms else None
        except RowError:
            continue
        if prompt is not None:
            said = prompt if isinstance(prompt, str) else "\n".join(turn["content"] for turn in prompt)
            found |= dict.fromkeys(key for key in synonyms if row[key].strip() not in said)
    return list(found)


def _other_layout(raw: Any, rename: ColumnMapper, layout: Layout) -> str:
    """A hint for a row that is sound in itself, but unlike the rest of its file."""
    try:
        row = _row(raw, rename)
        other = next((option for option in LAYOUTS.values() if option.fits(row)), layout)
        if other.name in (layout.name, "implicit-text", "single"):
            return ""
        other.read(row)
    except RowError:
        return ""
    return f". This row has the layout {other.name} and the file {layout.name}: keep one layout in a file"


def _merge(merged: dict[str, tuple[int, Record]], number: int, record: Record) -> bool:
    """Whether `record` joined an earlier one with the same prompt."""
    key = _to_json(replace(record, answers=[]).canonical())
    _, first = merged.setdefault(key, (number, record))
    if first is not record:
        if len(first.answers) == MAX_ANSWERS:
            raise RowError(f"its prompt has more than {MAX_ANSWERS} answers, which is the limit")
        first.answers += record.answers
    return first is not record


def _note_splits(source: Source, splits: list[str], info: SourceInfo) -> None:
    if source.split is None:
        if len(splits) > 1:
            listing = ", ".join(splits)
            info.warnings.append(f"rows of the splits {listing} are all used. To keep one, set data.split")
    elif splits:
        if source.split not in splits and len(splits) < 20:
            raise InputError(f"{source.name} has no split {source.split!r}. {did_you_mean(source.split, splits)}")
        info.notes.append(f"only rows of the split {source.split} are read")
    elif source.split_named:
        raise InputError(f"{source.name} has no splits and no `split` column. Remove `:{source.split}`.")
    else:
        info.notes.append(f"it has no splits, so data.split={source.split} does not apply")

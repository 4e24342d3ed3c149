"""Turns sources into records, in order: opens each source, detects its layout and reads its rows."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from preftune.core.errors import InputError, did_you_mean
from preftune.data.audit.findings import Audit, Location, SourceInfo
from preftune.data.config import DataConfig
from preftune.data.formats.advice import attempt_columns, attempts_advice, has_failures
from preftune.data.formats.attempts import Extent, read_attempt, with_outcome
from preftune.data.formats.canonical import NEEDS_RANKS
from preftune.data.formats.columns import ColumnMapper, has_column
from preftune.data.formats.decimal_commas import DecimalCommas
from preftune.data.formats.detect import detect_layout, with_verdicts
from preftune.data.formats.fields import (
    ANSWER_FIELDS,
    PROMPT_FIELDS,
    TEACHER_CONTEXT,
    add_common_fields,
    first_field,
    prompt_field,
)
from preftune.data.formats.images import OTHER_IMAGE_FIELDS, gather_images
from preftune.data.formats.labels import LabelReader, looks_like_labels
from preftune.data.formats.layouts import FIELDS, LAYOUTS, Layout
from preftune.data.formats.messages import holds_user_turn, parse_messages
from preftune.data.formats.records import MAX_ANSWERS, Record, rank_by_reward
from preftune.data.formats.turns import with_every_turn
from preftune.data.io.rows import (
    PASS_A_JUDGE,
    TOO_DEEP,
    FailedCall,
    PromptsAlone,
    Row,
    RowError,
    Rows,
    Unscored,
    Unvoted,
    field_name,
)
from preftune.data.io.sources import Source

_SAMPLE_ROWS = 200
_MAX_SPLITS = 20  # a `split` column with more values than this is not listed or checked
_HELD_OUT = ("test", "val", "dev", "eval")


def read_records(
    sources: Sequence[Source], config: DataConfig, audit: Audit, finds_images: bool = False
) -> Iterator[tuple[Location, Record | RowError]]:
    """Yield each row's location with its record or its error, and add layouts and row counts to `audit`.

    With `finds_images`, images are also taken from rarer columns, which for a text-only model are just metadata.
    """
    for index, source in enumerate(sources):
        if audit.read == config.limit:
            return
        columns = {field: column for field, column in source.columns.items() if field in FIELDS} | config.columns
        named = (field_name(part) for column in columns.values() for part in (column, column.split(".")[0]))
        with source.open(FIELDS.union(named), config.sheet, config.encoding, config.version) as rows:
            info = SourceInfo(rows.unit, rows.encoding, notes=rows.notes, warnings=rows.warnings)
            audit.sources.append(info)
            if rows.doubt and config.version > 1:
                raise InputError(f"{source.name}, {rows.doubt}.")
            if not FIELDS.isdisjoint(source.columns):
                info.notes.append("column names come from dataset_info.json")
            rename = ColumnMapper(columns, source.tags, rows.all_text, config.version)
            for number, record in _records(source, rows, rename, config, audit, finds_images):
                yield (index, number), record


def _records(
    source: Source, rows: Rows, rename: ColumnMapper, config: DataConfig, audit: Audit, finds_images: bool
) -> Iterator[tuple[int, Record | RowError]]:
    info, sample = audit.sources[-1], list(islice(rows.items, _SAMPLE_ROWS))
    if not sample:
        info.warnings.append("it holds no rows")
        return
    keys = list(dict.fromkeys(str(key) for _, raw in sample if isinstance(raw, dict) for key in raw))
    layout = _layout(source.name, dict(sample), keys, rename, config, audit)
    grouped = "group" in config.columns or "group" in map(field_name, keys)
    spelling = {field_name(key): key for key in keys} | dict(rename.columns)

    listed = config.labels.meanings() if config.labels else {}
    labels = LabelReader(source.name, listed)
    with_points = DecimalCommas(source.name)
    splits: set[str] = set()
    merged: dict[str, tuple[int, Record]] = {}
    for number, raw in chain(sample, rows.items):
        row: Row = {}
        try:
            row = rename(raw)
            if isinstance(split := row.get("split"), str):
                if len(splits) < _MAX_SPLITS:
                    splits.add(split)
                if source.split not in (None, split):
                    audit.other_split += 1
                    continue
            if finds_images:
                given, row = row, gather_images(row)
                if "images" in row and "images" not in given:
                    info.unused = [key for key in info.unused if field_name(key) not in OTHER_IMAGE_FIELDS]
            if rows.decimal_commas:
                row = with_points(row, number)
            if layout.has_label(row):
                row = labels(row)
            if layout.name == "attempts":
                row = {"system": row.get("instructions")} | row  # as OpenAI's Responses call it
                extent: Extent = "all" if config.version > 2 else "first"
                record = with_outcome(read_attempt(row, extent), row, grouped, listed)
            else:
                record = _read(layout, row, config)
            record = add_common_fields(record, row, config.version)
            if layout.merges_rows:
                audit.merged += _merge(merged, number, record)
            elif len(record.answers) > 1 and record.answers[0].rank is None:
                if config.version < 3:
                    raise RowError(NEEDS_RANKS, "answers")
                audit.further_answers += len(record.answers) - 1
                for answer in record.answers:  # they have no ranks, so each is an example for SFT
                    yield number, replace(record, answers=[answer], images=list(map(replace, record.images)))
            else:
                yield number, record
        except Unvoted:
            # A row of another layout has no vote either.
            hint = _other_layout(row, layout)
            yield number, RowError(f"it has no vote{hint}") if hint else Unvoted()
        except RecursionError:
            yield number, RowError(TOO_DEEP)
        except (Unscored, FailedCall) as error:
            yield number, type(error)()
        except RowError as error:
            yield number, RowError(error.problem + _other_layout(row, layout), spelling.get(error.field, error.field))
        audit.read += 1
        if audit.read == config.limit:
            break
    for number, record in merged.values():
        rank_by_reward(record.answers, [answer.reward or 0.0 for answer in record.answers])
        yield number, record
    info.notes += rename.notes
    _note_splits(source, sorted(splits), info, strict=config.version > 1)
    info.labels, info.unknown_labels = dict(labels.tally), dict(labels.unknown)


def _read(layout: Layout, row: Row, config: DataConfig) -> Record:
    """Read a row in its layout, with extra handling for whole conversations.

    Trailing tool results and system messages are dropped, and earlier assistant turns may be learnt too.
    """
    if layout.name not in ("single", "labelled") or config.version == 1:
        return layout.read(row)
    field = None if first_field(row, ANSWER_FIELDS) else first_field(row, ("conversations", "messages"))
    turns = parse_messages(row[field], field) if field else []
    unanswered = ("tool", "system") if config.version > 2 else ("tool",)
    while len(turns) > 1 and turns[-1]["role"] in unanswered:
        turns.pop()
    record = layout.read(row | {field: turns} if field else row)
    if layout.name == "single":
        return with_every_turn(record, row) if config.turns == "all" else record
    if not any(turn["role"] == "tool" for turn in turns):
        return record
    attempt = read_attempt(row)
    (last,) = record.answers
    return replace(attempt, answers=[replace(attempt.answers[0], label=last.label, ref_logp=last.ref_logp)])


def _layout(
    name: str, sample: dict[int, Any], keys: list[str], rename: ColumnMapper, config: DataConfig, audit: Audit
) -> Layout:
    info, is_first = audit.sources[-1], len(audit.sources) == 1
    for field, column in config.columns.items():
        may_lack = config.format == "attempts" and len(sample) == 1  # one file of many, whose row is then malformed
        may_lack |= field == TEACHER_CONTEXT  # a row needs none, and `check_context_column` looks at all of them
        if keys and not may_lack and not any(has_column(raw, column) for raw in sample.values()):
            raise InputError(
                f"{name}: data.columns.{field} names the column `{column}`, which the rows lack. "
                f"{did_you_mean(column, keys[:100])}"
            )
    rows, errors, first = [], [], f"{info.unit} {min(sample)}"
    for raw in sample.values():
        try:
            rows.append(rename(raw))
        except RowError as error:
            errors.append(error)
    if all(isinstance(raw, str) for raw in sample.values()):
        raise PromptsAlone(f"{name}, {first}: {errors[0]}. {PASS_A_JUDGE}")
    if not rows:
        raise InputError(f"{name}, {first}: {errors[0]}.")
    layout = detect_layout(name, rows, keys, first, config.columns, config.format)
    attempts = attempt_columns(rows) if layout.name == "single" and not config.format else {}
    if layout.name == "single" and is_first and not config.format and config.version > 1 and all(map(_only_asks, rows)):
        problem = f"{name}, {first}: it ends with a user turn, so there is no answer to learn from."
        if attempts:
            raise InputError(f"{problem} {PASS_A_JUDGE} {attempts_advice(attempts)}")
        raise PromptsAlone(f"{problem} {PASS_A_JUDGE}")
    meanings = config.verdicts.meanings() if config.verdicts else None
    layout = with_verdicts(name, layout, rows, config.columns.get("verdict"), meanings)
    named = {field_name(column.split(".")[0]) for column in rename.columns.values()} | rename.also_read
    info.layout, info.about = layout.name, layout.about
    info.unused = [key for key in keys[:100] if field_name(key) not in layout.fields | named]
    for column in _left_out_of_prompts(rows, layout):
        info.warnings.append(f"the text in `{column}` is not part of the prompt. If it should be, join the two columns")
    if config.labels and layout.fields.isdisjoint(("label", "reward")):
        info.warnings.append(f"the layout {layout.name} has no label column, so data.labels does not apply")
    if attempts:
        if config.version > 1 and has_failures(rows, attempts["reward"]):
            raise InputError(
                f"{name}: `{attempts['reward']}` marks some rows as failed, and they would be learnt too. "
                f"To learn every answer, set data.format=single. {attempts_advice(attempts)}"
            )
        info.warnings.append(f"`{attempts['reward']}` is not read. {attempts_advice(attempts)}")
    for column in info.unused if layout.name == "single" else ():
        if field_name(column) not in attempts.values() and looks_like_labels(
            [row.get(field_name(column)) for row in rows]
        ):
            setting = shlex.quote(f"data.columns.label={column}")
            if config.version > 1 and not config.format:
                raise InputError(
                    f"{name}: `{column}` looks like votes, and the answers voted down would be learnt too. "
                    f"To learn every answer, set data.format=single. To use the votes, set {setting}"
                )
    if layout.warning:
        info.warnings.append(layout.warning)
    return layout


def _only_asks(row: Row) -> bool:
    turns = row.get(prompt_field(row) or "")
    return not first_field(row, ANSWER_FIELDS) and isinstance(turns, list) and holds_user_turn(turns[-1:])


def _left_out_of_prompts(rows: list[Row], layout: Layout) -> list[str]:
    """Return the columns with a prompt-like name whose text is not in the prompt, because another took priority."""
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


def _other_layout(row: Row, layout: Layout) -> str:
    """Return a hint if the row is valid in a different layout from its file's, or else an empty string."""
    other = next((option for option in LAYOUTS.values() if option.fits(row)), layout)
    if other.name in (layout.name, "implicit-text", "single") or (layout.name, other.name) == ("single", "labelled"):
        return ""
    if layout.name == "attempts":
        return ""
    try:
        other.read(row)
    except RowError:
        return ""
    return f". This row has the layout {other.name} and the file {layout.name}. Keep one layout in a file"


def _merge(merged: dict[str, tuple[int, Record]], number: int, record: Record) -> bool:
    """Add the record's answers to an earlier record with the same prompt, and return whether there was one."""
    key = repr(replace(record, answers=[]))
    _, first = merged.setdefault(key, (number, record))
    if first is not record:
        if len(first.answers) == MAX_ANSWERS:
            raise RowError(f"its prompt has more than {MAX_ANSWERS} answers, which is the limit")
        first.answers += record.answers
    return first is not record


def _note_splits(source: Source, splits: list[str], info: SourceInfo, strict: bool) -> None:
    if source.split is None:
        if strict and len(splits) > 1 and any(split.lower().startswith(_HELD_OUT) for split in splits):
            raise InputError(
                f"{source.name} holds rows of the splits {', '.join(splits)}. "
                f"Choose one in data.split, or list those to use, each as {source.name}:SPLIT."
            )
        if len(splits) > 1:
            info.warnings.append(f"rows of the splits {', '.join(splits)} are all used. To keep one, set data.split")
    elif splits:
        if source.split not in splits and len(splits) < _MAX_SPLITS:
            raise InputError(f"{source.name} has no split {source.split!r}. {did_you_mean(source.split, splits)}")
        info.notes.append(f"only rows of the split {source.split} are read")
    elif source.split_named:
        raise InputError(f"{source.name} has no splits and no `split` column. Remove `:{source.split}`.")
    else:
        info.notes.append(f"it has no splits, so data.split={source.split} does not apply")

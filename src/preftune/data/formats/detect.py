"""Detects a file's layout from its first rows."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from preftune.core.errors import InputError
from preftune.data.formats.advice import NAME_THE_COLUMNS, PROMPT_LIKE, layout_advice
from preftune.data.formats.fields import TEACHER_CONTEXT, prompt_field
from preftune.data.formats.layouts import FIELDS, LAYOUTS, Layout
from preftune.data.formats.text_layouts import VerdictReader
from preftune.data.io.rows import PASS_A_JUDGE, PromptsAlone, Row
from preftune.data.io.values import common_prefix_length, describe


def detect_layout(
    name: str, rows: Sequence[Row], keys: Sequence[str], first: str, columns: Mapping[str, str], forced: str | None
) -> Layout:
    """Return the layout of `rows`, or the one that `data.format` forces.

    `name`, `keys` and `first` are for error messages.
    """
    named = set(columns) - {TEACHER_CONTEXT}
    if forced:
        layout = LAYOUTS[forced]
        rows = [_with_verdict(layout, row, named) for row in rows]
        if missing := [field for field in layout.required if not any(field in row for row in rows)]:
            raise InputError(
                f"{name}: data.format={layout.name} needs the field `{missing[0]}`, and the rows have "
                f"{_listing(keys)}. Name its column in data.columns.{missing[0]}."
            )
    else:
        layout = _best(name, rows, keys, named, first)
    if unused := sorted(named - layout.fields):
        raise InputError(
            f"{name}: the rows read as the layout {layout.name}, which has no field `{unused[0]}`. "
            f"Remove data.columns.{unused[0]}, or name the other fields of the layout that you mean."
        )
    return layout


def _with_verdict(layout: Layout, row: Row, named: set[str]) -> Row:
    if "verdict" in named and "verdict" in row and isinstance(layout.read, VerdictReader):
        return {**row, layout.read.fields[2]: row["verdict"]}
    return row


def _best(name: str, rows: Sequence[Row], keys: Sequence[str], named: set[str], first: str) -> Layout:
    # Layouts that use all of the user's columns come first.
    ordered = sorted(LAYOUTS.values(), key=lambda layout: not named <= layout.fields)
    votes: Counter[str] = Counter()
    for row in rows:
        for layout in ordered:
            if layout.fits(_with_verdict(layout, row, named)):
                votes[layout.name] += 1
                break
    # A row that lacks its prompt or label is malformed, so it votes for the layout that needs one.
    for lesser, fuller in (("implicit-text", "pairs"), ("single", "labelled")):
        if votes[fuller] and votes[lesser]:
            votes[fuller] += votes.pop(lesser)
    if not votes:
        problem, advice = f"{name}, {first}: no known layout fits rows with {_listing(keys)}.", layout_advice(rows)
        if advice == NAME_THE_COLUMNS and prompt_field(rows[0]):
            # A judge may need one text beside the prompt. Two are more likely answers in columns of other names.
            texts = sum(isinstance(value, str) and " " in value for key, value in rows[0].items() if key not in FIELDS)
            raise (PromptsAlone if texts < 2 else InputError)(f"{problem} {PASS_A_JUDGE} {advice}")
        raise InputError(f"{problem} {advice}")
    layout = max(ordered, key=lambda layout: votes[layout.name])
    if layout.name == "implicit-text" and (column := _possible_prompt(rows)):
        raise InputError(
            f"{name} can be read in two ways: `{column}` is the prompt (set data.columns.prompt={column}), "
            "or the prompt is the common start of `chosen` and `rejected` (set data.format=implicit-text)."
        )
    if layout.name == "implicit-text" and 2 * sum(map(_shares_a_word, rows)) < len(rows):
        raise InputError(
            f"{name}, {first}: field `prompt`: it is missing from rows with {_listing(keys)}, and most "
            "answers share no beginning that could be one. Add it, or name its column in data.columns.prompt."
        )
    return layout


def _shares_a_word(row: Row) -> bool:
    one, other = str(row.get("chosen")), str(row.get("rejected"))
    common = one[: common_prefix_length(one, other)].lstrip()
    return len(common) > 3 or " " in common


def _possible_prompt(rows: Sequence[Row]) -> str | None:
    for row in rows:
        for field, value in row.items():
            if field in ("chosen", "rejected", "system") or not isinstance(value, str | list | None):
                continue
            is_sentence = isinstance(value, str) and len(value.split(maxsplit=3)) > 2
            if is_sentence or difflib.get_close_matches(field, PROMPT_LIKE, cutoff=0.8):
                return field
    return None


def with_verdicts(
    name: str, layout: Layout, rows: Sequence[Row], column: str | None, meanings: Mapping[str, int] | None
) -> Layout:
    """Return `layout` with the verdict column and the verdict values that the user named."""
    verdict = layout.read
    if not isinstance(verdict, VerdictReader):
        if meanings is not None:
            raise InputError(
                f"{name}: data.verdicts is set, but the rows read as the layout {layout.name}, which has no "
                "verdict. Name your columns in data.columns.first, .second and .verdict."
            )
        return layout
    if column:
        verdict = replace(verdict, fields=(*verdict.fields[:2], "verdict"))
        layout = replace(layout, about=f"two answers judged by `{column}`", warning="")
    if meanings is not None:
        verdict = replace(verdict, meanings=meanings)
    if verdict.meanings == {}:
        seen = ", ".join(list(dict.fromkeys(describe(row.get("verdict")) for row in rows))[:8])
        raise InputError(
            f"{name}: say what the verdicts mean ({seen}), as in "
            "data.verdicts.first=A data.verdicts.second=B data.verdicts.tie=same."
        )
    return replace(layout, read=verdict)


def _listing(keys: Sequence[str]) -> str:
    shown = ", ".join(f"`{key[:60]}`" for key in keys[:40])
    return f"the columns {shown}{' and more' if len(keys) > 40 else ''}" if keys else "no columns"

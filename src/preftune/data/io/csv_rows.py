"""Rows from CSV and TSV files as spreadsheets save them. Every cell is text."""

from __future__ import annotations

import csv
import io
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, TextIO

from preftune.core.errors import InputError
from preftune.data.io.rows import MAX_RECORD_SIZE, TOO_LARGE, RowError, field_name

_DELIMITERS = ",\t;|"
_HEADER_WITHIN = 30  # lines


@dataclass(frozen=True)
class Header:
    delimiter: str
    line: int  # from 0
    known: int  # how many of its column names are known fields
    width: int
    padded: bool  # a space follows each delimiter


def find_header(start: str, fields: Collection[str]) -> Header:
    """The first line, with its delimiter, that has two known column names. Failing that one, then none."""
    options = []
    for delimiter in _DELIMITERS:
        for above, line in enumerate(islice(io.StringIO(start, newline=None), _HEADER_WITHIN)):
            line = line[:65_536]
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            known = len({field_name(cell) for cell in cells}.intersection(fields))
            padded = 0 < line.count(f"{delimiter} ") == line.count(delimiter)
            options.append(Header(delimiter, above, known, sum(bool(cell.strip()) for cell in cells), padded))
    tables = [option for option in options if option.width > 1 or option.known]
    return min(
        tables or options or [Header(",", 0, 0, 0, False)],
        key=lambda option: (-min(option.known, 2), option.width < 2, option.line, -option.width),
    )


def csv_rows(name: str, file: TextIO, header: Header) -> Iterator[tuple[int, Any]]:
    """The line on which each row starts, and its cells by column or its RowError."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_SIZE))
    lines = islice(_bounded_lines(name, file), header.line, None)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.padded, strict=True)
    names: list[str] = []
    while True:
        line = header.line + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise InputError(f"{name}, line {line}: {TOO_LARGE}. Is a quote left open?") from None
            # Where the next row starts is unknown, so this cannot be dropped as one bad row.
            raise InputError(
                f"{name}, line {line}: a quote is left open or stands inside a cell ({error}). "
                'Put quotes around the whole cell, and write each quote inside it as "".'
            ) from None
        if cells is None:
            return
        if not any(map(str.strip, cells)):
            continue
        if names:
            yield line, _row(names, cells, header.delimiter)
            continue
        names = [cell.strip() for cell in cells]
        while not names[-1]:
            names.pop()
        if twice := next((column for column in names if column and names.count(column) > 1), None):
            raise InputError(f"{name}, line {line}: two columns are called `{twice}`. Rename one.")


def _row(names: list[str], cells: list[str], delimiter: str) -> dict[str, str] | RowError:
    if len(cells) < len(names):
        return RowError(
            f"it has {len(cells)} of the header's {len(names)} cells, so `{names[len(cells)]}` is missing. "
            "Put quotes around any cell that holds a line break"
        )
    if any(map(str.strip, cells[len(names) :])):
        return RowError(
            f"it has {len(cells)} cells and the header has {len(names)}. "
            f"Put quotes around any cell that holds {delimiter!r}"
        )
    row = {column: cell for column, cell in zip(names, cells, strict=False) if column}
    if all(column == cell.strip().lstrip("\ufeff") for column, cell in row.items()):
        return RowError("it repeats the header. Remove this line")
    return row


def _bounded_lines(name: str, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_SIZE + 1), ""), 1):
        if len(line) > MAX_RECORD_SIZE:
            raise InputError(f"{name}, line {number}: {TOO_LARGE}. Remove that row.")
        yield line

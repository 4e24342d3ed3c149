"""Rows from CSV and TSV files as spreadsheets save them. Every cell is text."""

from __future__ import annotations

import csv
import io
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, TextIO

from preftune.core.errors import InputError
from preftune.data.io.rows import MAX_RECORD_SIZE, TOO_LARGE, bounded_lines
from preftune.data.io.tables import HEADER_WITHIN, known_columns, table_rows

_DELIMITERS = ",\t;|"
_ENOUGH_CELLS = 5  # with this many commas in quoted cells and none in bare ones, a spreadsheet wrote the file


@dataclass(frozen=True)
class Header:
    """A candidate header line of a CSV or TSV file, with its delimiter."""

    delimiter: str
    line: int  # from 0
    known: int  # how many of its column names are known fields
    width: int
    padded: bool  # a space follows each delimiter


def find_header(start: str, fields: Collection[str]) -> Header:
    """Return the first line, with its delimiter, that has two known column names, or failing that one, or none."""
    options = []
    for delimiter in _DELIMITERS:
        for above, line in enumerate(islice(io.StringIO(start, newline=None), HEADER_WITHIN)):
            line = line[:65_536]
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            known = known_columns(cells, fields)
            padded = 0 < line.count(f"{delimiter} ") == line.count(delimiter)
            options.append(Header(delimiter, above, known, sum(bool(cell.strip()) for cell in cells), padded))
    tables = [option for option in options if option.width > 1 or option.known]
    return min(
        tables or options or [Header(",", 0, 0, 0, False)],
        key=lambda option: (-min(option.known, 2), option.width < 2, option.line, -option.width),
    )


def tsv_quoting(name: str, file: TextIO, header: Header) -> tuple[bool, str]:
    """Return whether a TSV file's quotes wrap cells or are text, and a message if that is only a guess.

    Leaves `file` at its start.
    """
    signs: dict[str, int] = {}  # each with the first line that has it
    width = commas = bare_commas = 0
    for number, line in islice(enumerate(bounded_lines(name, file), 1), header.line, None):
        width = width or line.count("\t") + 1
        if '"' not in line:
            bare_commas += "," in line
            continue
        cells = [cell.lstrip(" ") if header.padded else cell for cell in line.rstrip("\r\n").split("\t")]
        if len(cells) != width or (number == header.line + 1 and line.startswith('"')):
            signs = {"escaped": number}  # a cell that spans lines or holds a tab, or a quoted header
            break
        for cell in cells:
            if '"' in cell:
                signs.setdefault(_quote_sign(cell), number)
            commas += "," in cell
            bare_commas += "," in cell and '"' not in cell
    file.seek(0)
    if "unwrapped" in signs or ("escaped" not in signs and "inside" in signs):
        return False, ""
    if "escaped" in signs or not signs:
        return True, ""
    # Excel quotes every cell that has a comma, and no writer quotes a cell without a reason.
    if "comma" not in signs:
        return False, ""
    if commas >= _ENOUGH_CELLS and not bare_commas and "wrapped" not in signs:
        return True, ""
    return True, (
        f"line {signs['comma']}: the quotes around a cell could be part of its text, or only wrap it. Save the file "
        "as CSV or JSON Lines. If they only wrap it, quotes around the header's first name say so too"
    )


def _quote_sign(cell: str) -> str:
    if not cell.startswith('"'):
        return "inside"
    if len(cell) < 2 or not cell.endswith('"') or '"' in cell[1:-1].replace('""', ""):
        return "unwrapped"
    return "escaped" if '""' in cell else "comma" if "," in cell else "wrapped"


def csv_rows(name: str, file: TextIO, header: Header, quotes_wrap: bool) -> Iterator[tuple[int, Any]]:
    """Yield the line on which each row starts, with its cells by column name or its RowError."""
    return table_rows(f"{name}, line", _numbered_cells(name, file, header, quotes_wrap), header.delimiter)


def _numbered_cells(name: str, file: TextIO, header: Header, quotes_wrap: bool) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_SIZE))
    reader = csv.reader(
        islice(bounded_lines(name, file), header.line, None),
        delimiter=header.delimiter,
        skipinitialspace=header.padded,
        quoting=csv.QUOTE_MINIMAL if quotes_wrap else csv.QUOTE_NONE,
        strict=True,
    )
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
        yield line, cells

"""Rows from a sheet of an Excel or OpenDocument workbook. Every cell is text, as in a CSV file."""

from __future__ import annotations

import datetime
import zipfile
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import IO, Any
from xml.etree.ElementTree import ParseError

import python_calamine
from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from preftune.core.errors import InputError, did_you_mean, first_line
from preftune.data.io.merged_cells import Range, is_open_document, open_document_ranges
from preftune.data.io.rows import Rows
from preftune.data.io.tables import HEADER_WITHIN, known_columns, table_rows

MAX_UNPACKED_BYTES = 2**30
# python-calamine 0.12 loads merged cells on request, and 0.11 has no such argument.
_LOADS_ON_REQUEST = hasattr(python_calamine, "MergedCellsNotLoaded")
_UNKNOWN_MERGES = (
    "merged cells cannot be found in this kind of workbook, so each counts only in its first row. "
    "If it has any, save it as .xlsx"
)


def workbook_rows(name: str, stream: IO[bytes], fields: Collection[str], wanted: str | None, version: int) -> Rows:
    """Return the rows of the sheet `wanted`, or else of the only one that holds a table of `fields`."""
    try:
        _check_size(name, stream)
        book = CalamineWorkbook.from_filelike(stream)
        title = _pick_sheet(name, book, fields, wanted)
        is_ods = is_open_document(stream)
        sheet = _sheet(book, title, with_merges=not is_ods)
        merged = [] if is_ods else sheet.merged_cell_ranges
        if is_ods and version > 2:
            merged = open_document_ranges(stream, title)
    except (CalamineError, zipfile.BadZipFile, ParseError) as error:
        raise InputError(
            f"{name} cannot be read as a workbook ({first_line(error)}). If it is a zip archive, unpack it. "
            "Otherwise copy the table alone into a new workbook with no password."
        ) from None
    header, _ = _find_header(sheet, fields, merged or ())
    notes = [f"the header is in row {header}; the rows above it are not read"] if header > 1 else []
    if len(book.sheet_names) > 1:
        notes.insert(0, f"of its {len(book.sheet_names)} sheets, only {title!r} is read (data.sheet)")
    below = (line for line in _numbered_cells(sheet, merged or ()) if line[0] >= header)
    warnings = [_UNKNOWN_MERGES] if merged is None else []
    return Rows(table_rows(f"{name}, row", below, None), "row", all_text=True, notes=notes, warnings=warnings)


def _sheet(book: Any, title: str, with_merges: bool) -> Any:
    return book.get_sheet_by_name(title, **({"load_merged_cells": with_merges} if _LOADS_ON_REQUEST else {}))


def _check_size(name: str, stream: IO[bytes]) -> None:
    if zipfile.is_zipfile(stream):
        with zipfile.ZipFile(stream) as archive:
            if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise InputError(f"{name} unpacks to more than the limit of 1 GiB. Save the sheet as CSV.")
    stream.seek(0)


def _pick_sheet(name: str, book: Any, fields: Collection[str], wanted: str | None) -> str:
    sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    titles = [sheet.name for sheet in sheets]
    if wanted is not None:
        for title in titles:
            if title.strip().casefold() == wanted.strip().casefold():
                return str(title)
        raise InputError(f"data.sheet: {name} has no sheet {wanted!r}. {did_you_mean(wanted, titles)}")
    visible = [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
    if len(visible) == 1:
        return str(visible[0])
    headers = {title: _find_header(_sheet(book, title, with_merges=False), fields, ()) for title in visible}
    filled = [title for title, (row, _) in headers.items() if row]
    tables = [title for title in filled if headers[title][1] > 1] or filled
    if not tables:
        raise InputError(f"{name} has no visible sheet with anything on it. Name a hidden one in data.sheet.")
    if len(tables) > 1:
        raise InputError(f"{name} has the sheets {', '.join(map(repr, tables))}. Name one in data.sheet.")
    return str(tables[0])


def _find_header(sheet: Any, fields: Collection[str], ranges: Sequence[Range]) -> tuple[int, int]:
    """Return the header's row number (0 if there is none), and how many known column names it has.

    The header is the first row with two known names, or else the widest.
    """
    best = (0, 0, 0)
    for number, cells in islice((line for line in _numbered_cells(sheet, ranges) if any(line[1])), HEADER_WITHIN):
        if (known := known_columns(cells, fields)) > 1:
            return number, known
        best = max(best, (sum(map(bool, cells)), -number, known))
    return -best[1], best[2]


def _numbered_cells(sheet: Any, ranges: Sequence[Range]) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's cells with the number that the spreadsheet shows.

    A cell merged downwards repeats in each row.
    """
    if sheet.start is None:
        return
    merged: dict[int, list[tuple[int, int]]] = {}
    for (top, column), (bottom, _) in ranges:
        merged.setdefault(top, []).append((column - sheet.start[1], bottom))
    carried: dict[int, tuple[str, int]] = {}
    for index, values in enumerate(sheet.iter_rows()):
        cells = list(map(_text, values))
        if any(cells):
            for column, (text, bottom) in carried.items():
                if index <= bottom:
                    cells[column] = text
        for column, bottom in merged.get(index, ()):
            if 0 <= column < len(cells):
                carried[column] = cells[column], bottom
        yield index + 1, cells


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value.replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return format(value, ".15g")  # the digits that a spreadsheet keeps, and 4 for 4.0
    return value.isoformat() if isinstance(value, datetime.time) else str(value)

"""The merged cells of an OpenDocument sheet, which python-calamine does not report."""

from __future__ import annotations

import zipfile
from typing import IO
from xml.etree.ElementTree import Element, ParseError, iterparse

Range = tuple[tuple[int, int], tuple[int, int]]  # the first and last cell's row and column, from 0

_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_CELLS = (f"{_TABLE}table-cell", f"{_TABLE}covered-table-cell")
_MAX_COLUMNS = 16_384  # of a sheet


def is_open_document(stream: IO[bytes]) -> bool:
    """Return whether the stream is an OpenDocument file: a zip archive with a `content.xml`."""
    if not zipfile.is_zipfile(stream):
        return False
    with zipfile.ZipFile(stream) as archive:
        return "content.xml" in archive.namelist()


def open_document_ranges(stream: IO[bytes], title: str) -> list[Range]:
    """Return the ranges that span several rows in the sheet called `title`."""
    ranges: list[Range] = []
    tables: list[str | None] = []  # the names of the open tables: a cell or a chart may hold another
    row = 0
    with zipfile.ZipFile(stream) as archive, archive.open("content.xml") as content:
        for event, element in iterparse(content, ("start", "end")):
            if element.tag == f"{_TABLE}table":
                tables = [*tables, element.get(f"{_TABLE}name")] if event == "start" else tables[:-1]
            elif element.tag == f"{_TABLE}table-row" and event == "end":
                if tables == [title]:
                    ranges += _ranges_from(element, row)
                    row += _count(element, "rows-repeated")
                element.clear()
    return ranges


def _ranges_from(line: Element, row: int) -> list[Range]:
    ranges, column = [], 0
    for cell in (child for child in line if child.tag in _CELLS):
        end = min(column + _count(cell, "columns-repeated"), _MAX_COLUMNS)
        if (height := _count(cell, "rows-spanned")) > 1:
            width = _count(cell, "columns-spanned")
            ranges += [((row, left), (row + height - 1, left + width - 1)) for left in range(column, end)]
        column = end
    return ranges


def _count(element: Element, name: str) -> int:
    written = element.get(f"{_TABLE}number-{name}", "1").strip()
    if not written.isdecimal() or len(written) > 9:
        raise ParseError(f"number-{name} is {written[:20]!r}")
    return int(written)

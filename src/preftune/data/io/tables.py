"""From a table's cells to rows by column name, for text files and workbooks alike."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from preftune.core.errors import InputError
from preftune.data.io.rows import RowError, field_name
from preftune.data.io.text_encoding import as_utf8

HEADER_WITHIN = 30  # lines


def known_columns(cells: Iterable[str], fields: Collection[str]) -> int:
    """Return how many distinct known field names are among the cells."""
    return len({field_name(cell) for cell in cells}.intersection(fields))


def table_rows(where: str, lines: Iterable[tuple[int, list[str]]], delimiter: str | None) -> Iterator[tuple[int, Any]]:
    """Yield the numbered rows below the header, the first non-blank line.

    `where` begins errors, as in `a.csv, line`.
    """
    names: list[str] = []
    for number, cells in lines:
        if not any(map(str.strip, cells)):
            continue
        if names:
            yield number, _row(names, cells, delimiter)
            continue
        try:
            as_utf8(" ".join(cells))
        except RowError as error:
            raise InputError(f"{where} {number}: {error}.") from None
        names = [cell.strip() for cell in cells]
        while not names[-1]:
            names.pop()
        if twice := [column for column, count in Counter(names).items() if column and count > 1]:
            raise InputError(f"{where} {number}: two columns are called `{twice[0]}`. Rename one.")


def _row(names: list[str], cells: list[str], delimiter: str | None) -> dict[str, str] | RowError:
    if len(cells) < len(names):
        return RowError(
            f"it has {len(cells)} of the header's {len(names)} cells, so `{names[len(cells)]}` is missing. "
            "Put quotes around any cell that holds a line break"
        )
    # In a workbook, a remark beside the table cannot be the end of a cell that was split.
    if delimiter and any(map(str.strip, cells[len(names) :])):
        return RowError(
            f"it has {len(cells)} cells and the header has {len(names)}. "
            f"Put quotes around any cell that holds {delimiter!r}"
        )
    row = {column: cell for column, cell in zip(names, cells, strict=False) if column}
    if all(column == cell.strip().lstrip("\ufeff") for column, cell in row.items()):
        return RowError("it repeats the header. Remove this line")
    return row

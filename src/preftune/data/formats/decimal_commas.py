"""Reads numbers from spreadsheets that use a decimal comma, and semicolons between cells."""

from __future__ import annotations

import re

from preftune.core.errors import InputError
from preftune.data.formats.fields import LABEL_FIELDS, LOGP_FIELDS, REWARD_FIELDS
from preftune.data.io.rows import Row

_NUMBER_FIELDS = frozenset(
    (
        *(field for table in (REWARD_FIELDS, LOGP_FIELDS) for side in table.values() for field in side),
        *LABEL_FIELDS,
        *("weight", "margin", "reward", "ref_logp", "helpfulness", "score_a", "score_b"),
        *("verdict", "labels", "better_response_id", "preference_strength", "overall_preference"),
    )
)
_WITH_COMMA = re.compile(r"[-+]?(\d*|\d{1,3}([. \xa0\u202f]\d{3})+),\d+([eE][-+]?\d+)?")
_WITH_POINT = re.compile(r"[-+]?\d*\.\d+([eE][-+]?\d+)?")
_MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


class DecimalCommas:
    """A function that rewrites the decimal commas in one file's rows as points, and refuses ambiguous numbers."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._examples: dict[str, str] = {}  # for each mark, a number that has it
        self._unclear = ""

    def __call__(self, row: Row, line: int) -> Row:
        for field in _NUMBER_FIELDS.intersection(row):
            cell = row[field].strip() if isinstance(row[field], str) else ""
            mark = "," if _WITH_COMMA.fullmatch(cell) else "." if _WITH_POINT.fullmatch(cell) else ""
            if mark:
                self._note(mark, cell, line)
            if mark == ",":
                row[field] = re.sub(r"[. \xa0\u202f]", "", cell).replace(",", ".")
        return row

    def _note(self, mark: str, cell: str, line: int) -> None:
        self._examples.setdefault(mark, f"{cell} on line {line}")
        if not self._unclear and _MAY_BE_THOUSANDS.fullmatch(cell):
            self._unclear = f"line {line}: {cell}"
        if self._unclear and len(self._examples) == 2:
            raise InputError(
                f"{self._name}, {self._unclear} could be in the thousands, since the file has both marks "
                f"({' and '.join(self._examples.values())}). Write all numbers with one mark, and none for thousands."
            )

"""What the values in a label column mean, and a tally of those that a file holds."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from preftune.core.errors import InputError
from preftune.data.formats.fields import LABEL_FIELDS
from preftune.data.io.rows import Row, RowError, Unvoted
from preftune.data.io.values import LABELS, describe, is_blank, label_key

LIST_THE_LABEL = "Correct it, or list it in data.labels.good, data.labels.bad or data.labels.skip"
_MOST_UNKNOWN = 8  # distinct values that are listed


class LabelReader:
    """A function that reads and counts one file's labels.

    `listed` maps `data.labels` to True, False, or None to skip.
    """

    def __init__(self, name: str, listed: Mapping[str, bool | None]) -> None:
        self._name, self._listed = name, listed
        sides = {key: meaning for key, meaning in listed.items() if meaning is not None}
        usual = LABELS
        if any(LABELS.get(key, meaning) != meaning and not _is_number(key) for key, meaning in sides.items()):
            usual = {}  # as in a column `flagged`, where no is good
        elif sides:
            usual = {key: meaning for key, meaning in LABELS.items() if not _is_number(key)}  # 1 may be one star
        self._meanings = {**usual, **listed}
        self._low_numbers: set[str] = set()
        self.tally: Counter[str] = Counter()
        self.unknown: Counter[str] = Counter()

    def __call__(self, row: Row) -> Row:
        """Return `row` with its label as True or False, or raise `Unvoted` if it has none."""
        fields = [field for field in LABEL_FIELDS if not is_blank(row.get(field))]
        if not fields and "" not in self._listed:
            raise Unvoted
        field = fields[0] if fields else "label"
        label = self._meaning(row[field] if fields else "", field)
        for other in fields[1:]:
            if self._meanings.get(label_key(row[other]), label) != label:
                raise RowError(f"`{field}` and `{other}` disagree. Name the one to use in data.columns.label")
        self.tally["desirable" if label else "undesirable"] += 1
        return {key: value for key, value in row.items() if key not in LABEL_FIELDS} | {"label": label}

    def _meaning(self, value: Any, field: str) -> bool:
        key = label_key(value)
        if key not in self._meanings:
            shown = describe(value)
            if isinstance(value, str | int | float):  # a list or an object is damage, and no class of rows
                self.unknown[shown if shown in self.unknown or len(self.unknown) < _MOST_UNKNOWN else "others"] += 1
            joined = next((text for text in self._listed if key in map(label_key, text.split(","))), None)
            hint = f"{joined} is one value: write several in brackets, as [{joined}]. " if joined else ""
            raise RowError(f"{shown} is not a label. {hint}{LIST_THE_LABEL}", field)
        if key in ("0", "-1") and key not in self._listed:
            self._low_numbers.add(key)
            if len(self._low_numbers) == 2:
                raise InputError(
                    f"{self._name} has both 0 and -1 as labels, and either could mean no vote. Say which, as in "
                    "data.labels.good=1 data.labels.bad=-1 data.labels.skip=0."
                )
        if (meaning := self._meanings[key]) is None:
            raise Unvoted
        return meaning


def looks_like_labels(values: list[Any]) -> bool:
    """Return whether all non-blank values are known labels, with both good and bad among them."""
    given = [value for value in values if not is_blank(value)]
    return {LABELS.get(label_key(value)) for value in given} == {True, False}


def _is_number(key: str) -> bool:
    try:
        return math.isfinite(float(key))
    except ValueError:
        return False

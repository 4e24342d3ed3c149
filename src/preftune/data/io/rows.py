"""What every reader of a file gives: numbered rows, or the reason why one is malformed."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, TextIO

from preftune.core.errors import InputError

Row = dict[str, Any]

MAX_RECORD_SIZE = 16 * 2**20  # characters
MAX_DEPTH = 64
MAX_BLANK_LINES = 2**21  # in a row
TOO_LARGE = f"the row is over the limit of {MAX_RECORD_SIZE:,} characters"
TOO_DEEP = f"values are nested more than {MAX_DEPTH} levels deep, which is the limit"


class RowError(Exception):
    """The error for one malformed row. The caller that catches it adds the file and the row number."""

    kind = "malformed"  # the finding

    def __init__(self, problem: str = "", field: str = "") -> None:
        super().__init__(f"field `{field}`: {problem}" if field else problem)
        self.problem = problem
        self.field = field

    def copy(self) -> RowError:
        """Return the same error without its traceback, which would keep the row in memory."""
        return type(self)(self.problem, self.field)


class Unvoted(RowError):
    """A row that has no vote. It is skipped and counted, and does not stop a run."""

    kind = "unvoted"


class Unscored(RowError):
    """A row whose marks leave no turn to learn. It is skipped and counted, and does not stop a run."""

    kind = "unscored"


class BadArguments(RowError):
    """The error for a tool call whose arguments are not a JSON object."""


class FailedCall(RowError):
    """An attempt with a malformed tool call, as is common in logs.

    No template can write it, so it is skipped and counted.
    """

    kind = "failed_call"


class PromptsAlone(InputError):
    """The error for data that has prompts but no answers, and may be meant for a judge."""


PASS_A_JUDGE = "To learn from prompts alone, pass --judge to `preftune train`, or use the objective distill."


@dataclass
class Rows:
    """A source's rows in order: each one's number from 1, and its value or its RowError."""

    items: Iterator[tuple[int, Any]]
    unit: Literal["line", "row"] = "row"
    all_text: bool = False  # every value is a string, as in a CSV file
    decimal_commas: bool = False  # as in a table with semicolons
    encoding: str | None = None  # of a text file
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    doubt: str = ""  # where and why the file is ambiguous, if it is


def numbered_lines(name: str, file: TextIO) -> Iterator[tuple[int, str]]:
    """Yield each line with its number. A line that is too long is cut one character past the limit."""
    filled = 0
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_SIZE + 1), ""), 1):
        if not line.isspace():
            filled = number
        elif number - filled > MAX_BLANK_LINES:
            raise InputError(
                f"{name}, line {filled + 1}: more than {MAX_BLANK_LINES:,} blank lines follow. Remove them."
            )
        yield number, line


def bounded_lines(name: str, file: TextIO) -> Iterator[str]:
    """Yield each line, and raise `InputError` at one that is too long."""
    for number, line in numbered_lines(name, file):
        if len(line) > MAX_RECORD_SIZE:
            raise InputError(f"{name}, line {number}: {TOO_LARGE}. Remove that row.")
        yield line


def field_name(column: Any) -> str:
    """Normalize a column's name, so that `Chosen Response` becomes `chosen_response`."""
    return re.sub(r"[\s-]+", "_", str(column).replace("\ufeff", "").strip().lower())

"""Rows from JSON Lines and JSON arrays, one at a time, in memory that does not grow with the file.

Arrays do not go through ijson, which refuses NaN and large integers, turns a lone surrogate into `?`,
keeps the last of two equal keys, and names no line in its errors.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, TextIO

from preftune.core.errors import InputError
from preftune.data.io.rows import MAX_RECORD_SIZE, TOO_DEEP, TOO_LARGE, RowError, Rows, numbered_lines

_CHUNK = 2**20
_NOT_BLANK = re.compile(r"[^\s\ufeff]")
_WRAPPERS = ("data", "rows", "records", "items", "examples")


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        for key, value in pairs:
            if value is not found[key] and value != found[key]:
                raise RowError("this key occurs twice in one object, with different values. Remove one", key)
    return found


_strict = json.JSONDecoder(object_pairs_hook=_without_conflicts)
_lenient = json.JSONDecoder()


def json_rows(name: str, file: TextIO, head: str) -> Rows:
    """Return the rows of a JSON or JSON Lines file. `head`, the start of the file, shows which it is."""
    first, _, rest = head.replace("\r", "\n").lstrip().partition("\n")
    opens_object = first.startswith("{") and not (first.rstrip().endswith("}") or rest.lstrip("\n").startswith("{"))
    spans_lines = first.startswith("[") or opens_object
    items = _json_values(name, file) if spans_lines else _json_lines(name, file)
    leading = list(islice(items, 2))
    if len(leading) == 1 and (inner := _wrapped_rows(leading[0][1])):
        return Rows(enumerate(inner, 1))
    return Rows(chain(leading, items), "row" if spans_lines else "line")


def _json_lines(name: str, file: TextIO) -> Iterator[tuple[int, Any]]:
    for number, line in numbered_lines(name, file):
        if len(line) > MAX_RECORD_SIZE and not line.endswith("\n"):
            yield number, RowError(TOO_LARGE)
            while line and not line.endswith("\n"):
                line = file.readline(_CHUNK)
        elif line := line.strip().lstrip("\ufeff"):
            yield number, _parsed(line)


def _parsed(line: str) -> Any:
    try:
        return _strict.decode(line)
    except json.JSONDecodeError as error:
        if line.startswith(("#", "//", "```")):
            return RowError("it is not valid JSON, which has no comments or code fences. Remove this line")
        problem = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
        return RowError(f"it is not valid JSON ({problem}). Each line must hold one whole JSON object")
    except RecursionError:
        return RowError(TOO_DEEP)
    except ValueError:
        return RowError("it holds a number with thousands of digits")
    except RowError as error:
        return error


def _json_values(name: str, file: TextIO) -> Iterator[tuple[int, Any]]:
    """Yield the numbered items of a JSON array, or of a series of objects that each span several lines."""
    scanner = _Scanner(name, file)
    number = 0
    while opening := scanner.peek():
        if opening != "[":
            number += 1
            yield number, scanner.value()
            continue
        scanner.skip()
        while scanner.peek() != "]":
            number += 1
            yield number, scanner.value()
            if scanner.peek() == ",":
                scanner.skip()
            elif scanner.peek() != "]":
                raise scanner.error("expected `,` or `]` after a row" if scanner.peek() else "the file ends before `]`")
        scanner.skip()


def _wrapped_rows(value: Any) -> list[Any] | None:
    """Return the rows of a document such as `{"data": [...]}`, or None for any other value."""
    if isinstance(value, dict):
        lists = [key for key, item in value.items() if isinstance(item, list) and item]
        if len(lists) == 1 and lists[0].lower() in _WRAPPERS and isinstance(first := value[lists[0]][0], dict):
            return None if first.keys() >= {"role", "content"} else value[lists[0]]  # messages belong to one row
    return None


class _Scanner:
    """Python's JSON decoder over a sliding window of a file."""

    def __init__(self, name: str, file: TextIO) -> None:
        self._name, self._file = name, file
        self._window, self._at, self._lines_before = "", 0, 0

    def peek(self) -> str:
        """Skip whitespace, and return the next character, or an empty string at the end."""
        while not (found := _NOT_BLANK.search(self._window, self._at)):
            self._at = len(self._window)
            if not self._slide():
                return ""
        self._at = found.start()
        return found.group()

    def skip(self) -> None:
        self._at += 1

    def value(self) -> Any:
        self.peek()
        decoder, fault = _strict, None
        while True:
            try:
                value, end = decoder.raw_decode(self._window, self._at)
            except RowError as error:
                decoder, fault = _lenient, error  # parse the row again, only to find its end
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self._window) - 16
                if cut_short and len(self._window) - self._at > MAX_RECORD_SIZE:
                    raise self.error(TOO_LARGE, "The file must be one array of rows") from None
                if not (cut_short and self._slide()):
                    self._at = error.pos
                    raise self.error(f"it is not valid JSON ({error.msg.removesuffix(' at')})") from None
            except (RecursionError, ValueError) as error:
                problem = TOO_DEEP if isinstance(error, RecursionError) else "a number is too long"
                raise self.error(problem, "Remove that row") from None
            else:
                size, self._at = end - self._at, end
                return RowError(TOO_LARGE) if size > MAX_RECORD_SIZE else fault or value

    def error(self, problem: str, fix: str = "Correct it there") -> InputError:
        line = self._lines_before + self._window.count("\n", 0, self._at) + 1
        return InputError(f"{self._name}, line {line}: {problem}. {fix}.")

    def _slide(self) -> bool:
        more = self._file.read(max(_CHUNK, len(self._window) - self._at))
        if more:
            self._lines_before += self._window.count("\n", 0, self._at)
            self._window, self._at = self._window[self._at :] + more, 0
        return bool(more)

"""Single values of a row: text, numbers, labels, lists and token ids."""

from __future__ import annotations

import ast
import json
import math
import re
import warnings
from collections.abc import Sequence
from typing import Any

from preftune.data.io.rows import MAX_DEPTH, TOO_DEEP, Row, RowError

_GOOD = "true t 1 yes y chosen good positive desirable helpful up upvote upvoted like liked thumbsup thumbup 👍 ✅ ✔ ✓"
_BAD = (
    "false f 0 -1 no n rejected bad negative undesirable unhelpful nothelpful down downvote downvoted dislike disliked "
    "thumbsdown thumbdown 👎 ❌ ✖ ✗"
)
LABELS = {**dict.fromkeys(_GOOD.split(), True), **dict.fromkeys(_BAD.split(), False)}
# Separators between letters, the colons of `:thumbsup:`, and an emoji's skin tone and variation selector.
_LABEL_DECORATION = re.compile(
    r"(?<=[a-z])[\s_-]{1,3}(?=[a-z])|^:(?=.+:$)|(?<=\w):$|[\U0001f3fb-\U0001f3ff\ufe0e\ufe0f]"
)
_MAX_LITERAL_SIZE = 2**21  # Python's parser needs hundreds of bytes for each character


def describe(value: Any) -> str:
    """Return a description of a value that is short enough for a message."""
    if isinstance(value, dict):
        return f"an object with the keys {', '.join(str(key)[:30] for key in list(value)[:8]) or '(none)'}"
    if isinstance(value, list):
        return "a list" if value else "an empty list"
    if isinstance(value, int) and value.bit_length() > 128:
        return "a huge number"
    written = "null" if value is None else repr(value)
    return written if len(written) <= 60 else f"{written[:57]}..."


def required(row: Row, field: str) -> Any:
    """Return a field's value, or raise `RowError` if it is missing or null."""
    value = row.get(field)
    if value is None:
        raise RowError("it is null" if field in row else "it is missing", field)
    return value


def as_text(value: Any, field: str) -> str:
    """Return the value if it is a string, or else raise `RowError`."""
    if isinstance(value, str):
        return value
    advice = " (put it in quotes)" if isinstance(value, int | float) else ""
    raise RowError(f"expected text, got {describe(value)}{advice}", field)


def as_number(value: Any, field: str) -> float:
    """Return a number, or text that spells one, as a finite float, or raise `RowError`."""
    try:
        if isinstance(value, bool) or (isinstance(value, str) and "_" in value):
            raise ValueError
        parsed = float(value)
    except (TypeError, ValueError, OverflowError):
        advice = " (write it as 1234.5)" if isinstance(value, str) and "," in value else ""
        raise RowError(f"expected a number, got {describe(value)}{advice}", field) from None
    if not math.isfinite(parsed):
        raise RowError(f"expected a finite number, got {describe(value)}", field)
    return parsed


def optional_number(row: Row, *fields: str) -> float | None:
    """Return the number in the first of `fields` that is neither null nor empty, or None."""
    for field in fields:
        if (value := row.get(field)) is not None and value != "":
            return as_number(value, field)
    return None


def log_probability(row: Row, *fields: str) -> float | None:
    """Return the number in the first of `fields` that has one, or None. Raise `RowError` if it is positive."""
    for field in fields:
        if (value := optional_number(row, field)) is not None:
            if value > 0:
                raise RowError(f"a log-probability cannot be positive, got {value}", field)
            return value
    return None


def normalize_label(value: Any) -> str:
    """Return one spelling for values that mean the same: `1`, `1.0` and `" 1"`, or `True` and `"TRUE"`."""
    word = (value if isinstance(value, str) else describe(value)).strip().lower()
    try:
        return format(float(word) + 0.0, ".17g")
    except ValueError:
        return word


def label_key(value: Any) -> str:
    """Return one spelling for labels that mean the same: `Thumbs Up` and `thumbs_up`, or 👍 in any skin tone."""
    return normalize_label(_LABEL_DECORATION.sub("", normalize_label(value).replace("\u2212", "-")))


def is_blank(value: Any) -> bool:
    """Return whether a cell is empty: None, whitespace, or NaN as pandas writes it."""
    return (
        value is None
        or (isinstance(value, str) and not value.strip())
        or (isinstance(value, float) and math.isnan(value))
    )


def as_label(value: Any, field: str) -> bool:
    """Return a boolean, or a known label such as `yes`, as True or False, or raise `RowError`."""
    if isinstance(value, bool):
        return value
    meaning = LABELS.get(label_key(value))
    if meaning is None:
        raise RowError(f"{describe(value)} is not a label. Use true or false", field)
    return meaning


def parse_literal(source: str) -> Any:
    """Parse `source` as JSON or as a Python literal, or return None if it is neither. No code is run."""
    try:
        return json.loads(source)
    except (ValueError, RecursionError):
        pass
    if len(source) > _MAX_LITERAL_SIZE:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(source.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, OverflowError):
        return None


def parse_nested(value: Any) -> Any:
    """Return the list or object that a string holds as text. Any other value is returned as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        found = parse_literal(value)
        return found if isinstance(found, list | dict) else value
    return value


def as_list(value: Any, field: str) -> list[Any]:
    """Return the value as a list, parsing it if it is text, or raise `RowError`."""
    value = parse_nested(value)
    if not isinstance(value, list | tuple):
        raise RowError(f"expected a list, got {describe(value)}", field)
    return list(value)


def as_dict(value: Any, field: str) -> dict[str, Any]:
    """Return the value as a dict, parsing it if it is text, or raise `RowError`."""
    value = parse_nested(value)
    if not isinstance(value, dict):
        raise RowError(f"expected an object, got {describe(value)}", field)
    return value


def as_token_ids(value: Any, field: str, lowest: int = 0) -> list[int]:
    """Return the value as a non-empty list of token ids, or raise `RowError`."""
    items = as_list(value, field)
    if not items:
        raise RowError("it holds no token ids", field)
    if set(map(type, items)) != {int} or min(items) < lowest or max(items) >= 2**31:
        wrong = next(item for item in items if type(item) is not int or not lowest <= item < 2**31)
        raise RowError(f"{describe(wrong)} is not a token id", field)
    return items


def as_json(value: Any, field: str, depth: int = 0) -> Any:
    """Return a copy of `value`, and raise `RowError` if it holds a type that JSON lacks or is nested too deeply."""
    if depth > MAX_DEPTH:
        raise RowError(TOO_DEEP, field)
    if isinstance(value, dict):
        return {str(key): as_json(item, field, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item, field, depth + 1) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    raise RowError(f"it holds a {type(value).__name__}, which JSON cannot express", field)


def common_prefix_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """Return the length of the common prefix of two texts or lists."""
    if other[: len(one)] == one:
        return len(one)
    low, high = 0, min(len(one), len(other))
    while low < high:  # slices compare far faster than items do
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    return low

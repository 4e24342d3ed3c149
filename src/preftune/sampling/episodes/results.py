"""Turns what a tool returned or raised into the text that the model reads, and into what reward functions get."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from preftune.core.user_code import FAILURES, described

_MOST_DEPTH = 32
_IMAGE_PARTS = "image", "image_url", "input_image"


class Result(NamedTuple):
    """What a tool call returned, as text for the model."""

    text: str
    literal: str | None = None  # a list, as Python spells it. TRL passes a list to reward functions as it is
    failed: bool = False


class HoldsImage(Exception):
    """Raised when a tool returns an image, which the model cannot be shown."""


def result_of(value: Any) -> Result:
    """Turn a tool's return value into a `Result`. Raise `HoldsImage` if it holds an image."""
    if not isinstance(value, list):
        _plain(value, _MOST_DEPTH, set())
        return Result(encodable(str(value)))
    literal = ascii(_plain(value, _MOST_DEPTH, set()))
    kinds = [one.get("type") if isinstance(one, Mapping) else None for one in value]
    if value and all(kind == "text" and "text" in one for kind, one in zip(kinds, value, strict=True)):
        return Result(encodable("".join(str(one["text"]) for one in value)), literal)
    if any(kind in _IMAGE_PARTS for kind in kinds) and all(kind in ("text", *_IMAGE_PARTS) for kind in kinds):
        # An address or encoded bytes. The model may have written those itself, so it is told, and the run goes on.
        return failure("The result holds an image, which cannot be shown.")
    return Result(encodable(str(value)), literal)


def failure(problem: str) -> Result:
    """Return the result that tells the model of a problem with its call."""
    return Result(encodable(json.dumps({"error": problem}, ensure_ascii=False)), failed=True)


def failure_of(error: BaseException) -> Result:
    """Return the result that tells the model of an exception in a tool."""
    try:
        return failure(described(error) if isinstance(error, SystemExit) else f"{type(error).__name__}: {error}")
    except FAILURES:  # its own __str__ has failed
        return failure(type(error).__name__)


def encodable(text: str) -> str:
    """Return the text with any character that UTF-8 cannot encode written as an escape."""
    return text.encode(errors="backslashreplace").decode()


def _plain(value: Any, depth: int, outer: set[int]) -> Any:
    """Copy `value` in the types that a literal can spell. Any other object becomes its text."""
    if (images := sys.modules.get("PIL.Image")) and isinstance(value, images.Image):
        raise HoldsImage
    if value is None or type(value) in (bool, str, bytes):
        return value
    if isinstance(value, np.bool_):  # its text would be true either way
        return bool(value)
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if not isinstance(value, Mapping | list | tuple):
        return str(value)
    if not depth or id(value) in outer:
        return "..."
    inner = outer | {id(value)}
    if isinstance(value, Mapping):
        return {_plain(key, depth - 1, inner): _plain(item, depth - 1, inner) for key, item in value.items()}
    items = [_plain(item, depth - 1, inner) for item in value]
    return items if isinstance(value, list) else tuple(items)

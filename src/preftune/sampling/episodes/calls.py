"""A tool call, and what makes one well formed."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

_MOST_DEPTH = 64


class Call(NamedTuple):
    """One call of a tool, with its name and arguments."""

    name: str
    arguments: dict[str, Any] | None  # None where they cannot be read
    id: str = ""


MALFORMED, SEVERAL = Call("unknown", None), Call("several", None)  # the second where a turn may hold only one


def call_of(name: Any, arguments: Any, call_id: Any = None) -> Call:
    """Build a call from the parts that a model wrote, whatever they are."""
    with suppress(ValueError, RecursionError):
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.:/ -]{0,127}", name):
        return MALFORMED
    own_id = call_id if isinstance(call_id, str) and re.fullmatch(r"[A-Za-z0-9]{9}", call_id) else ""
    is_sound = isinstance(arguments, dict) and is_storable(arguments)
    return Call(name, json.loads(json.dumps(arguments)) if is_sound else None, own_id)


def is_storable(value: Any) -> bool:
    """Return whether a value can be written as strict JSON in UTF-8, and is not nested too deeply to copy."""
    level = [value]
    for _ in range(_MOST_DEPTH):
        containers = [one for one in level if isinstance(one, dict | list | tuple)]
        level = [item for one in containers for item in (one.values() if isinstance(one, dict) else one)]
    try:
        return not level and bool(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError):
        return False

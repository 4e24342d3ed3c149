"""The errors that a user is meant to read."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

from preftune.core.secrets import redacted


class _Redacted(Exception):
    def __str__(self) -> str:
        return redacted(super().__str__())


class InputError(_Redacted, ValueError):
    """The user's input is wrong. The message names the file, row or key, and the fix. Exit status 2."""


class RunError(_Redacted, RuntimeError):
    """A run cannot go on, for a known reason. The message says what to do. Exit status 1."""


class Interrupted(Exception):
    """The clock or a signal asked for the run to end."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the closest choice, or else all of them."""
    options = sorted(choices)
    close = difflib.get_close_matches(word, options, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(options)}."


def first_line(error: BaseException) -> str:
    """A library's error, short enough to stand inside one of ours."""
    lines = str(error).strip().splitlines()
    return redacted(lines[0]) if lines else type(error).__name__

"""The errors that a user is meant to read."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

from preftune.core.secrets import redacted


class _Redacted(Exception):
    def __str__(self) -> str:
        return redacted(super().__str__())


class InputError(_Redacted, ValueError):
    """An error in the user's input, which ends the command with exit status 2.

    The message names the file, row or key, and the fix.
    """


class RunError(_Redacted, RuntimeError):
    """An error that stops a run for a known reason. The message says what to do. Exit status 1."""


class Interrupted(Exception):
    """The exception raised when the time limit or a signal asks the run to end."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the choice closest to `word`, or lists all choices if none is close."""
    options = sorted(choices)
    close = difflib.get_close_matches(word, options, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(options)}."


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, with secrets removed, to quote in one of our own."""
    lines = str(error).strip().splitlines()
    return redacted(lines[0]) if lines else type(error).__name__

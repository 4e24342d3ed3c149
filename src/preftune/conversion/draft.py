"""A conversion under way. It knows which keys were read, so that none is lost without a word."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from preftune.conversion.trainers import OtherTrainer
from preftune.core.errors import InputError
from preftune.core.foreign_keys import OURS, REASONS

_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_COMMA = re.compile(r",(?!\d*\})")  # but not in a regular expression's {1,2}


class Draft:
    """Our config while it is being filled in, with a record of which of the file's keys have been read."""

    def __init__(self, file: Path, trainer: OtherTrainer, theirs: dict[str, Any], asked: dict[str, Any]) -> None:
        """Start an empty config. `asked` holds the user's own settings, which override the file's."""
        self.file, self.trainer, self._asked = file, trainer, asked
        self.defaults = dict(trainer.defaults)  # a method may have its own
        self.nulls = {key for key, value in theirs.items() if value is None}
        self.theirs = {key: value for key, value in theirs.items() if value not in (None, "", [], {})}
        self.online: str | None = None  # the method, if it samples
        self.ours: dict[str, Any] = {}
        self.notes: list[str] = []
        self.defaults_used: list[str] = []
        self.key = ""  # the one that the last value came from
        self._read: set[str] = set()
        self._reasons: dict[str, str] = {}

    def take(self, names: str) -> Any:
        """Return the value of the first of `names` that the file sets, else the trainer's default, else None."""
        for key in names.split():
            if key in self.theirs:
                self._read.add(key)
                self.key = key
                return self.theirs[key]
        for key in names.split():
            if key in self.defaults:
                self.key = key
                return self.assume(key, self.defaults[key])
        return None

    def assume(self, key: str, value: Any) -> Any:
        """Return a default of their trainer, and list it among those used."""
        self.defaults_used.append(f"{key}: {value}")
        return value

    def number(self, names: str) -> Any:
        """Take a value that must be a number."""
        value = self.take(names)
        if isinstance(value, str):  # other trainers' parsers take a quoted number
            with suppress(ValueError):
                value = int(value) if value.lstrip("-").isdecimal() else float(value)
        if value is not None and (type(value) not in (int, float) or not math.isfinite(value)):
            raise self.wrong("a number")
        return value

    def flag(self, names: str) -> bool | None:
        """Take a value that must be true or false."""
        if (value := self.take(names)) is None:
            return None
        if str(value).lower() not in _WORDS:
            raise self.wrong("true or false")
        return _WORDS[str(value).lower()]

    def word(self, names: str) -> str | None:
        """Take a single value, as text."""
        value = self.take(names)
        if isinstance(value, list | dict):
            raise self.wrong("one value")
        return None if value is None else str(value)

    def words(self, names: str) -> list[str]:
        """Take several values, from a list or from text with commas."""
        value = self.take(names)
        items = [] if value is None else _COMMA.split(value) if isinstance(value, str) else value
        if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
            raise self.wrong("a name or a list of names")
        return [item.strip() for item in items]

    def choose(self, names: str, ours: str, choices: dict[str, Any]) -> None:
        """Set our key to the entry of `choices` that their value names."""
        if (value := self.word(names)) in choices:
            self.set(ours, choices[value])
        elif value is not None:
            self.leave(self.key, f"There is no {value} here. See {ours}.")

    def wrong(self, expected: str) -> InputError:
        """Return the error for the key that was taken last."""
        return InputError(f"{self.file}: {self.key} should be {expected} (got {self.theirs[self.key]!r}).")

    def set(self, key: str, value: Any) -> None:
        """Set one of our dotted keys, unless the value is None."""
        if value is not None:
            *parents, last = key.split(".")
            holder = self.ours
            for part in parents:
                holder = holder.setdefault(part, {})
            holder[last] = value

    def get(self, key: str) -> Any:
        """Return the value that one of our dotted keys has been set to, if any."""
        section, _, last = key.partition(".")
        return self.ours.get(section, {}).get(last)

    def asked(self, key: str) -> Any:
        """Return the user's own value for one of our dotted keys, if any."""
        section, _, last = key.partition(".")
        given = self._asked.get(section)
        return given.get(last) if isinstance(given, dict) else given

    def refuse_data(self, key: str, reason: str) -> None:
        """Refuse a data setting that we lack, unless the user has named the data anew."""
        ours = "eval.data" if key.startswith(("eval_", "val_", "test_")) else "data.path"
        if self.asked(ours) is None:
            raise InputError(f"{self.file}: {key}: {reason} Save the rows to a file, and add {ours}=FILE.")
        self.leave(key, f"{ours} is given in its place.")

    def leave(self, key: str, reason: str = "") -> None:
        """Note that one of their keys does not carry over."""
        self._reasons[key] = reason

    def left_out(self) -> dict[str, str]:
        """Return each key that did not carry over, and why. Never its value, which may be a secret."""
        unread = {key: _usual_reason(key) for key in self.theirs if key not in self._read}
        return unread | self._reasons


def _usual_reason(key: str) -> str:
    return f"Not used with these settings. See {OURS[key]}." if key in OURS else REASONS.get(key, "")

"""Phrases and regular expressions, and where they occur in a text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import regex

from preftune.core.errors import InputError
from preftune.sampling.antislop.words import UNIT, folded, units_of

_REGEX_SECONDS = 5.0
_LARGEST_REGEX = 100_000
_REGEX_PART = regex.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]|\{(\d+)(?:,\d*)?\}|.", regex.DOTALL)
_PROBES = "", "A word, or 2.\n\nMore - \u2014 'so'!"
_END = ""  # no unit is empty


@dataclass(frozen=True)
class Pattern:
    """A phrase or a regular expression to train out, which the user gave or profiling found."""

    text: str
    kind: Literal["phrase", "regex"] = "phrase"
    origin: Literal["given", "found"] = "given"
    first_pass: int = 1  # in which it was banned
    overuse: float | None = None  # of one that was found: its rate over the baseline's


class Match(NamedTuple):
    """Where a pattern occurs in a text."""

    start: int
    end: int
    pattern: int  # its index among the patterns


def compiled(text: str) -> regex.Pattern[str]:
    """Compile a user's regular expression, or raise ValueError with a message that names the fix."""
    if "\b" in text:
        raise ValueError("it holds a backspace. In YAML, put a regex in single quotes, where \\b stays as it is")
    if _expanded_size(text) > _LARGEST_REGEX:
        raise ValueError(
            f"it has over {_LARGEST_REGEX:,} parts once its repeats are written out. Simplify it, or list its words "
            "in antislop.phrases"
        )
    try:
        expression = regex.compile(text, regex.IGNORECASE)
    except (regex.error, OverflowError, RecursionError) as error:
        raise ValueError(f"it is no regular expression ({error}). Correct it, or list it in antislop.phrases") from None
    if any(not match.group() for probe in _PROBES for match in _search(expression, probe, 0)):
        raise ValueError("it matches the empty string. Make it need at least one character, as with + in place of *")
    return expression


def _expanded_size(text: str) -> int:
    """Estimate a regex's compiled size. The library copies a part for each repeat, so nested repeats multiply."""
    sizes, last = [0], 0  # of the open groups, and of the latest part
    for part in _REGEX_PART.finditer(text[: _LARGEST_REGEX + 1]):
        if part[0] == "(":
            sizes.append(0)
        elif part[1] or part[0] == "+":
            sizes[-1] += (added := last * int((part[1] or "1")[:9]))
            last += added
        else:
            last = sizes.pop() if part[0] == ")" and len(sizes) > 1 else 1
            sizes[-1] += last
        if sizes[-1] > _LARGEST_REGEX:
            break
    return max(sum(sizes), len(text))


class Matcher:
    """Finds patterns in text. Phrases match whole words, in any case and with any spacing.

    They are held in a trie, so more phrases do not make the search slower.
    """

    def __init__(self, patterns: Sequence[Pattern]) -> None:
        self.patterns = patterns
        self.regexes = {index: compiled(one.text) for index, one in enumerate(patterns) if one.kind == "regex"}
        self._trie: dict[str, Any] = {}
        for index, pattern in enumerate(patterns):
            if pattern.kind == "phrase":
                node = self._trie
                for unit in units_of(pattern.text):
                    node = node.setdefault(unit, {})
                node[_END] = index

    def find(self, text: str) -> list[Match]:
        """Return all matches in the text, in order."""
        return sorted([*self.phrases_in(text), *self.regexes_in(text)])

    def phrases_in(self, text: str, start: int = 0) -> Iterator[Match]:
        """Yield the phrases that match from character `start` on. A word that `start` falls inside is skipped."""
        begun: list[tuple[int, dict[str, Any]]] = []
        for found in UNIT.finditer(text, max(start - 1, 0)):
            if found.start() < start:
                continue
            unit = folded(found.group())
            begun = [(first, node[unit]) for first, node in (*begun, (found.start(), self._trie)) if unit in node]
            yield from (Match(first, found.end(), node[_END]) for first, node in begun if _END in node)

    def regexes_in(self, text: str, start: int = 0) -> Iterator[Match]:
        """Yield the regular expressions' matches from character `start` on."""
        for index, expression in self.regexes.items():
            yield from (
                Match(found.start(), found.end(), index) for found in _search(expression, text, start) if found.group()
            )


def _search(expression: regex.Pattern[str], text: str, start: int) -> list[regex.Match[str]]:
    try:
        return list(expression.finditer(text, start, timeout=_REGEX_SECONDS))
    except TimeoutError:
        raise InputError(
            f"antislop.regexes: {expression.pattern} takes over {_REGEX_SECONDS:g} seconds on one answer. "
            "Simplify it: a repeat inside a repeat is the usual cause."
        ) from None

"""Reads tool calls in the form that a chat template writes them, which is learnt from some made-up calls."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from preftune.data.io.values import common_prefix_length

_NAME, _KEYS, _VALUES = "Zq1name", ("Zq2key", "Zq3key"), ("Zq4value", "Zq5value")
_TAG = re.compile(r"<[^<>]+[>=]|\[\w+\]")


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any] | None  # None where they cannot be read
    id: str = ""


MALFORMED, SEVERAL = Call("unknown", None), Call("several", None)  # the second where a turn may hold only one


def call_of(name: Any, arguments: Any, call_id: Any = None) -> Call:
    with suppress(ValueError, RecursionError):
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]{1,128}", name):
        return MALFORMED
    own_id = call_id if isinstance(call_id, str) and re.fullmatch(r"[A-Za-z0-9]{9}", call_id) else ""
    return Call(name, arguments if isinstance(arguments, dict) else None, own_id)


class CallFormat:
    """One of three: a JSON object with the name in it; a name and then JSON; or a name and then keys and values."""

    def __init__(self, write: Callable[[Sequence[Call]], str]) -> None:
        """`write` gives a turn that holds these calls, or an empty text. Raises ValueError if the form is unknown."""
        call = Call(_NAME, dict(zip(_KEYS, _VALUES, strict=True)))
        one, bare, two = (write(calls) for calls in ([call], [Call(_NAME, {})], [call, call]))
        pieces = re.fullmatch("(.*?)".join(["", _NAME, _KEYS[0], _VALUES[0], _KEYS[1], _VALUES[1], ""]), one, re.S)
        if pieces is None:
            raise ValueError(one)
        lead, self._after_name, self._after_key, self._after_value, _, tail = pieces.groups()
        self._in_object = re.search(r'\[?\s*\{.*"(\w+)":\s*"\Z', lead, re.S)
        self._is_json = bool(re.search(r'\{\s*"\Z', self._after_name))
        between = two.partition(_VALUES[1])[2].partition(_NAME)[0]
        self.takes_several = bool(between)
        if self._in_object:
            self._opener = lead[: self._in_object.start()].strip()
            self._arguments_key = re.findall(r'"(\w+)"', self._after_name[1:])[-1]
        else:  # the first call may have more before it than the second, and the last more after it
            self._opener = lead[-common_prefix_length(lead[::-1], between[::-1]) :].lstrip()
        self._tail = tail[: common_prefix_length(tail, between)].rstrip("<") if between else tail
        self._bare_tail = bare.partition(_NAME)[2].removesuffix(tail[len(self._tail) :])
        tag = _TAG.search(self._opener)
        self._marker = tag.group() if tag else self._opener
        self._opener = self._opener[self._opener.index(self._marker) :]
        self._first_marker = tag.group() if (tag := _TAG.search(lead)) and self._opener else self._marker

    def read(self, text: str, types: Callable[[str, str], Any]) -> tuple[str, list[Call]]:
        """What is said before the calls, and the calls. `types` gives the JSON type of a tool's parameter."""
        if not self._marker:  # a call is all of the turn
            is_call = self._in_object and re.match(rf'\s*(<\|\w+\|>)?\s*\[?\s*\{{.*"{self._arguments_key}"', text, re.S)
            more = [MALFORMED] * bool(re.search(r'\}\s*[;\n]\s*\{\s*"\w+":\s*"', text))
            return ("", [*self._objects(text), *more]) if is_call else (text, [])
        said, *written = text.split(self._marker)
        calls = [call for part in written for call in self._calls(self._marker + part, types)]
        return (said.partition(self._first_marker)[0] if calls else text), calls

    def _calls(self, text: str, types: Callable[[str, str], Any]) -> Iterator[Call]:
        if self._in_object:
            yield from self._objects(text.removeprefix(self._marker))
            return
        named = re.match(_loosely(self._opener) + r"\s*([\w.-]+)(.*)", text, re.S)
        if named is None:
            yield MALFORMED
        elif self._is_json:
            yield call_of(named[1], _first_json(named[2]))
        else:
            yield call_of(named[1], self._pairs(named[1], named[2], types))

    def _objects(self, text: str) -> Iterator[Call]:
        assert self._in_object is not None
        found = _first_json(text, r"\[\s*\{|\{")
        for one in found if isinstance(found, list) and found else [found]:
            own = one.get("function", one) if isinstance(one, dict) else None
            if isinstance(own, dict):
                yield call_of(own.get(self._in_object[1]), own.get(self._arguments_key, {}), one.get("id"))
            else:
                yield MALFORMED

    def _pairs(self, name: str, text: str, types: Callable[[str, str], Any]) -> dict[str, Any] | None:
        # Some templates put quotes around text alone.
        after_key, after_value, tail = (_loosely(part) for part in (self._after_key, self._after_value, self._tail))
        listed = re.match(rf"{_loosely(self._after_name)}(.*?){tail}", text, re.S)
        if listed is None:
            return {} if re.match(_loosely(self._bare_tail), text) else None
        arguments = {}
        for pair in re.split(rf"{after_value}(?=\w+{after_key})", listed[1]):
            if (found := re.fullmatch(rf"(\w+){after_key}(.*)", pair, re.S)) is None:
                return None
            arguments[found[1]] = _typed(found[2], types(name, found[1]))
        return arguments


def _loosely(text: str) -> str:
    """A pattern for it, in which line breaks and quotes may be missing."""
    quote = r'<\|"\|>|<escape>|["\'\n]'
    parts = re.split(f"({quote})", text)
    pattern = "".join(f"(?:{re.escape(part)})?" if place % 2 else re.escape(part) for place, part in enumerate(parts))
    return pattern.replace("true", "(?:true|false)")  # DeepSeek's says whether a value is text


def _first_json(text: str, start: str = r"\{") -> Any:
    with suppress(ValueError, RecursionError):
        if found := re.search(start, text):
            return json.JSONDecoder(strict=False).raw_decode(text, found.start())[0]
    return None


def _typed(value: str, kind: Any) -> Any:
    with suppress(ValueError, RecursionError):
        if kind != "string":
            return json.loads({"True": "true", "False": "false", "None": "null"}.get(value.strip(), value))
    return value

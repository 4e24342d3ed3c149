"""Reads tool calls in the form that a chat template writes them. The form is learnt from some made-up calls."""

from __future__ import annotations

import ast
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from preftune.data.io.values import common_prefix_length
from preftune.sampling.episodes.calls import MALFORMED, Call, call_of
from preftune.sampling.episodes.literals import any_literal, literal_of, python_expressions, python_literal, typed_value

_NAME, _KEYS, _VALUES = "Zq1name", ("Zq2key", "Zq3key"), ("Zq4value", "Zq5value")
_TAG = re.compile(r"<[^<>]+[>=]|\[\w+\]")
_ANY_NAME = r"[\w.-]+"
_JSON = json.JSONDecoder(strict=False)

Parameters = Mapping[str, Mapping[str, Any]]  # by tool, the schema of each of its parameters
Writer = Callable[[Sequence[Call]], str]  # gives a turn that holds these calls, or an empty text if it cannot


@dataclass(frozen=True)
class Pieces:
    """The fixed texts that a chat template writes around a tool call's name, keys and values."""

    lead: str
    after_name: str
    after_key: str
    after_value: str  # where another key follows
    tail: str  # after the turn's last value
    between: str  # from one call's last value to the next call's name. Empty if a turn holds only one
    bare_tail: str  # after the name of a call without arguments
    no_call: str  # a turn without calls or text

    @classmethod
    def of(cls, write: Writer) -> Pieces:
        """Work out the pieces by having the template write some test calls, or raise ValueError."""
        call = Call(_NAME, dict(zip(_KEYS, _VALUES, strict=True)))
        one, bare, two = (write(calls) for calls in ([call], [Call(_NAME, {})], [call, call]))
        # Some write the name twice: first in a header, and then in the call itself.
        found = re.fullmatch("(.*)" + "(.*?)".join([_NAME, _KEYS[0], _VALUES[0], _KEYS[1], _VALUES[1], ""]), one, re.S)
        if found is None:
            raise ValueError(one)
        lead, after_name, after_key, after_value, _, tail = found.groups()
        between = two.partition(_VALUES[1])[2].rpartition(_NAME)[0]
        return cls(lead, after_name, after_key, after_value, tail, between, bare.rpartition(_NAME)[2], write([]))

    @property
    def opener(self) -> str:
        """Return the text that comes before every call's name. The first call may have more before it."""
        shared = common_prefix_length(self.lead[::-1], self.between[::-1]) if self.between else len(self.lead)
        opener = self.lead[len(self.lead) - shared :].rpartition(_NAME)[2].lstrip()
        return opener[next((tag.start() for tag in _TAG.finditer(opener) if tag.group() not in self.no_call), 0) :]

    @property
    def closer(self) -> str:
        """Return the text that comes after every call's last value. The last call may have more after it."""
        shared = self.tail[: common_prefix_length(self.tail, self.between)]
        return re.sub(r"<[^<>]*\Z", "", shared) if self.between else self.tail


class CallFormat(ABC):
    """Reads tool calls in one format from a model's turn.

    It searches for each call from the end of the one before, so a marker inside a value is only text.
    """

    def __init__(self, pieces: Pieces, marker: str) -> None:
        self.pieces, self.marker, self.takes_several = pieces, marker, bool(pieces.between)
        # What may stand between the model's own words and its first call, such as a header with the tool's name.
        header = pieces.lead[: pieces.lead.rfind(marker)].strip()
        parts = [part.strip() for part in re.split(f"({_TAG.pattern}|{_NAME})", header) if part.strip()]
        self._header = [_ANY_NAME if part == _NAME else re.escape(part) for part in parts]

    def read(self, text: str, parameters: Parameters) -> tuple[str, list[Call]]:
        """Return what is said before the calls, and the calls."""
        calls: list[Call] = []
        first = start = text.find(self.marker)
        while start >= 0:
            found, end = self._calls_at(text, start, parameters)
            calls += found
            start = text.find(self.marker, max(end, start + len(self.marker)))
        return (self._without_header(text[:first]) if calls else text), calls

    def _without_header(self, said: str) -> str:
        for part in reversed(self._header):
            said = said.rstrip()
            if found := re.search(rf"(?<![\w.-]){part}\Z" if part == _ANY_NAME else rf"{part}\Z", said):
                said = said[: found.start()]
        return said

    @abstractmethod
    def _calls_at(self, text: str, start: int, parameters: Parameters) -> tuple[list[Call], int]:
        """Return the calls after the marker at `start`, and where they end."""

    def _json_after(self, text: str, start: int, opening: str) -> tuple[Any, int]:
        """Return the first JSON value before the next marker, and its end. It is None if there is none."""
        limit = text.find(self.marker, start) if self.marker else -1
        with suppress(ValueError, RecursionError):
            if found := re.compile(opening).search(text, start, len(text) if limit < 0 else limit):
                return _JSON.raw_decode(text, found.start())
        return None, start


class JsonObjects(CallFormat):
    """Reads calls such as `<tool_call>{"name": "f", "arguments": {...}}`, with or without the marker."""

    LEAD = re.compile(r'\[?\s*\{.*"(\w+)":\s*"\Z', re.S)

    def __init__(self, pieces: Pieces, lead: re.Match[str]) -> None:
        tags = _TAG.findall(before := pieces.lead[: lead.start()].rpartition(_NAME)[2].strip())
        super().__init__(pieces, tags[-1] if tags else before)
        self.name_key, self.arguments_key = lead[1], re.findall(r'"(\w+)"', pieces.after_name[1:])[-1]

    def read(self, text: str, parameters: Parameters) -> tuple[str, list[Call]]:
        """Return the turn's text without its calls, and the calls."""
        if self.marker:
            return super().read(text, parameters)
        if not re.match(rf'\s*(<\|\w+\|>)?\s*\[?\s*\{{.*"{self.arguments_key}"', text, re.S):
            return text, []
        calls, end = self._calls_at(text, 0, parameters)
        return "", calls + ([MALFORMED] if bool(end and re.match(r"\s*[;,]?\s*\{", text[end:])) else [])

    def _calls_at(self, text: str, start: int, parameters: Parameters) -> tuple[list[Call], int]:
        found, end = self._json_after(text, start + len(self.marker), r"\[\s*\{|\{")
        return list(map(self._call, found if isinstance(found, list) and found else [found])), end

    def _call(self, written: Any) -> Call:
        own = written.get("function", written) if isinstance(written, dict) else None
        if not isinstance(own, dict):
            return MALFORMED
        return call_of(own.get(self.name_key), own.get(self.arguments_key, {}), written.get("id"))


class NamedCalls(CallFormat):
    """The base of the formats in which a call begins with fixed text and the tool's name."""

    def __init__(self, pieces: Pieces) -> None:
        tag = _TAG.match(pieces.opener)
        super().__init__(pieces, tag.group() if tag else pieces.opener)
        self._named = re.compile(rf"{loosely(pieces.opener)}\s*({_ANY_NAME})")

    def _calls_at(self, text: str, start: int, parameters: Parameters) -> tuple[list[Call], int]:
        if (named := self._named.match(text, start)) is None:
            return [MALFORMED], start
        arguments, end = self._arguments(text, named.end(), parameters.get(named[1], {}))
        return [call_of(named[1], arguments)], end

    @abstractmethod
    def _arguments(self, text: str, start: int, schemas: Mapping[str, Any]) -> tuple[Any, int]:
        """Return the arguments after a name that ends at `start`, or None if they are malformed, and their end."""


class NamedJson(NamedCalls):
    """Reads calls such as `[TOOL_CALLS]f[ARGS]{...}`, as Mistral, DeepSeek V3 and gpt-oss write them."""

    def _arguments(self, text: str, start: int, schemas: Mapping[str, Any]) -> tuple[Any, int]:
        return self._json_after(text, start, r"\{")


class QuoteTokens(NamedCalls):
    """Reads Gemma's calls, such as `call:f{key:<|"|>text<|"|>}`, with bare keys and text between special tokens."""

    def __init__(self, pieces: Pieces) -> None:
        super().__init__(pieces)
        self.quote = pieces.after_key.removeprefix(":")
        self.end_tag = pieces.closer.removeprefix(f"{self.quote}}}").strip()

    def _arguments(self, text: str, start: int, schemas: Mapping[str, Any]) -> tuple[Any, int]:
        python, end = [], start
        for index, part in enumerate(text[start:].split(self.quote)):
            code, closed, _ = (repr(part), "", "") if index % 2 else part.partition(self.end_tag)
            python.append(code if index % 2 else re.sub(r"(?<=[{,])([^{}\[\],:\"']+):", _quoted_key, code))
            if closed:
                with suppress(ValueError):
                    return python_literal("".join(python)), end + len(code)
                break
            end += len(part) + len(self.quote)
        return None, start


class Markup(NamedCalls):
    """Reads calls such as `<function=f><parameter=key>text</parameter>`. The tool's schema gives each value's type."""

    def __init__(self, pieces: Pieces) -> None:
        super().__init__(pieces)
        key = rf"({_ANY_NAME}){loosely(pieces.after_key).replace('true', '(true|false)')}"  # DeepSeek's marks text
        self._first = re.compile(loosely(pieces.after_name) + key)
        self._next = re.compile(rf"{loosely(pieces.after_value)}{key}|{loosely(pieces.closer.rstrip())}")
        self._bare = re.compile(loosely(pieces.bare_tail.removesuffix(pieces.tail[len(pieces.closer) :]).rstrip()))

    def _arguments(self, text: str, start: int, schemas: Mapping[str, Any]) -> tuple[Any, int]:
        if (key := self._first.match(text, start)) is None:
            return {} if self._bare.match(text, start) else None, start
        arguments: dict[str, Any] = {}
        while key[1] is not None:
            if (following := self._next.search(text, key.end())) is None:
                return None, start
            name, *is_text = key.groups()
            schema = {"type": "string" if is_text == ["true"] else "object"} if is_text else schemas.get(name, {})
            arguments[name], key = typed_value(text[key.end() : following.start()], schema), following
        return arguments, key.end()


class PythonCalls(CallFormat):
    """Reads calls such as `<calls>[f(key="text"), g()]</calls>`, as LFM2 and OLMo 3 write them."""

    def __init__(self, pieces: Pieces) -> None:
        super().__init__(pieces, pieces.lead.strip().removesuffix("["))
        self.is_list = pieces.lead.endswith("[")
        self.end_tag = pieces.tail[2 + self.is_list :].strip()

    def _calls_at(self, text: str, start: int, parameters: Parameters) -> tuple[list[Call], int]:
        start += len(self.marker)
        ends = [found.start() for found in re.compile(re.escape(self.end_tag) or r"\Z").finditer(text, start)]
        for end in ends:  # the first may be inside a value
            with suppress(ValueError):
                return list(self._parsed(text[start:end], parameters)) or [MALFORMED], end
        named = re.compile(rf"\s*\[?\s*({_ANY_NAME})\(").match(text, start)
        return [call_of(named[1], None) if named else MALFORMED], start

    def _parsed(self, text: str, parameters: Parameters) -> Iterator[Call]:
        for line in python_expressions(text):
            for node in line.elts if isinstance(line, ast.List | ast.Tuple) else [line]:
                if not isinstance(node, ast.Call):
                    raise ValueError("not a call")
                arguments = None
                with suppress(ValueError):
                    if not node.args and all(one.arg for one in node.keywords):
                        arguments = {one.arg: literal_of(one.value) for one in node.keywords}
                yield call_of(ast.get_source_segment(text.strip(), node.func), arguments)


class UnescapedPythonCalls(PythonCalls):
    """Reads Python-style calls whose text is not escaped, as LFM2.5's first templates write them.

    So a value ends at a quote that the next key, the next call or the end follows. If the value holds a quote
    itself, that key or call must be one that the tools have.
    """

    _HEAD = re.compile(rf"\s*,?\s*({_ANY_NAME})\(\s*")
    _KEY = re.compile(r"(\w+)\s*=\s*")
    _BOUNDARY = re.compile(rf",\s*(?=(?P<key>\w+)\s*=)|(?=\)\s*(?:\Z|,\s*(?P<name>{_ANY_NAME})\())")

    def _parsed(self, text: str, parameters: Parameters) -> Iterator[Call]:
        text, at = text.strip().removeprefix("[").removesuffix("]").rstrip(), 0
        while at < len(text):
            if (head := self._HEAD.match(text, at)) is None:
                raise ValueError("not a call")
            arguments: dict[str, Any] = {}
            at = head.end()
            while key := self._KEY.match(text, at):
                unused = parameters.get(head[1], {}).keys() - {*arguments, key[1]}
                arguments[key[1]], at = self._value(text, key.end(), {*unused}, {*parameters})
            if not text.startswith(")", at):
                raise ValueError("not a keyword argument")
            at += 1
            yield call_of(head[1], arguments)

    def _value(self, text: str, start: int, keys: set[str], names: set[str]) -> tuple[Any, int]:
        quote = text[start] if text.startswith(("'", '"'), start) else ""
        for boundary in self._BOUNDARY.finditer(text, start):
            written = text[start : boundary.start()].rstrip()
            if not quote:
                with suppress(ValueError):
                    return any_literal(written), boundary.end()
            elif len(written) > 1 and written.endswith(quote):
                is_known = boundary["key"] in keys or boundary["name"] in names or not boundary.lastgroup
                if is_known or quote not in written[1:-1]:
                    return written[1:-1], boundary.end()
        raise ValueError("the value does not end")


def learn_format(write: Writer) -> CallFormat:
    """Return a reader for the calls that `write` writes. Raises ValueError if their form is not known."""
    pieces = Pieces.of(write)
    if lead := JsonObjects.LEAD.search(pieces.lead):
        return JsonObjects(pieces, lead)
    found: CallFormat
    if re.search(r'\{\s*"\Z', pieces.after_name):
        found = NamedJson(pieces)
    elif pieces.after_name == "(" and re.fullmatch(r"""\s*=\s*["']""", pieces.after_key):
        escapes = "Zq\\\\Zq" in write([Call(_NAME, {_KEYS[0]: "Zq\\Zq"})])
        found = PythonCalls(pieces) if escapes else UnescapedPythonCalls(pieces)
    elif pieces.after_name == "{" and re.fullmatch(r":<[^<>]+>", pieces.after_key):
        found = QuoteTokens(pieces)
    else:
        found = Markup(pieces)
    if not found.marker:
        raise ValueError("nothing marks a call")
    return found


def loosely(text: str) -> str:
    """Return a pattern for `text`, in which line breaks and quotes may be missing."""
    parts = re.split(r'(["\'\n])', text)
    return "".join(f"{re.escape(part)}?" if index % 2 else re.escape(part) for index, part in enumerate(parts))


def _quoted_key(found: re.Match[str]) -> str:
    return f"{found[1].strip()!r}:" if found[1].strip() else ":"

"""Checks, before any episode, that calls to the user's tools read back as the chat template writes them."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from preftune.core.console import log
from preftune.core.errors import InputError
from preftune.data.formats.records import Record
from preftune.data.io.rows import RowError
from preftune.sampling.episodes.calls import Call
from preftune.sampling.episodes.literals import allowed_types
from preftune.sampling.episodes.turn_format import Tools, TurnFormat, assistant

# One text that looks like a number, and one with all that a reader could trip over.
_TEXTS = "7", """  if a < b & "c":\n    print(f('d', [1], {"é": 2}), end='\\n')\n"""
_PLAIN_TURNS = (
    "Set data.template to another, or play in plain turns: give env.factory a `reply` method, and begin the "
    "names of its other methods with an underscore."
)


def check_calls(form: TurnFormat, tools: Tools) -> None:
    """Raise unless calls to `tools` read back equal. A `response_template` that misreads them is set aside."""
    if not form.response_template and not form.call_format:
        raise InputError(
            f"The environment has tools, and the model's chat template writes no tool calls in a known form. "
            f"{_PLAIN_TURNS}"
        )
    fault = misreading(form, tools)
    if fault and form.response_template and form.call_format:
        form.response_template, first = None, fault
        if not (fault := misreading(form, tools)):
            log.info(
                f"The tokenizer's response_template is not used, since {first}. Calls are read in the form that the "
                "chat template writes."
            )
    if fault:
        raise InputError(
            f"The model's chat template does not write tool calls that can be read back: {fault}. {_PLAIN_TURNS}"
        )


def misreading(form: TurnFormat, tools: Tools) -> str | None:
    """Describe the first made-up call to `tools` that does not read back equal. Return None if all do."""
    calls = [call for tool in tools for call in _sample_calls(tool["function"])]
    turns = [[call] for call in calls]
    if form.call_format and form.call_format.takes_several and not form.stops_between_calls:
        turns.append([calls[-1], calls[0]])
    for turn in turns:
        try:
            opening, text, stop = form.rendered(assistant("", turn), Record(None, []))
        except RowError as error:
            return f"for a call of `{turn[0].name}`, {error}".removesuffix(". Change the row, or set data.template")
        for begin, end in form.splitter.tags.items():
            if opening.rstrip().endswith(begin) and end not in text:  # the model would close that thought first
                text = end + text
        found = form.read(text, stop, opening, tools).calls
        if _shown(found) != _shown(turn):
            return _difference(turn, found)
    return None


def _difference(written: list[Call], found: list[Call]) -> str:
    if len(found) != len(written):
        return f"a turn with {len(written)} comes back with {len(found)} calls"
    call, back = next(pair for pair in zip(written, found, strict=True) if _shown([pair[0]]) != _shown([pair[1]]))
    for key, value in (call.arguments or {}).items():
        if back.arguments and _as_json(got := back.arguments.get(key)) != _as_json(value):
            return f"in a call of `{call.name}`, {key}={value!r} comes back as {got!r}"
    return f"a call of `{call.name}` comes back as malformed"


def _sample_calls(function: Mapping[str, Any]) -> Iterator[Call]:
    schemas = function.get("parameters", {}).get("properties", {})
    for text in _TEXTS if schemas else _TEXTS[:1]:
        yield Call(function["name"], {key: _sample_value(schema, text) for key, schema in schemas.items()})


def _sample_value(schema: Mapping[str, Any], text: str) -> Any:
    types = allowed_types(schema) - {"null"}
    if "array" in types:
        items = schema.get("prefixItems") or [schema.get("items", {})] * 2
        return [_sample_value(item, text) for item in items]
    if "properties" in schema:
        return {key: _sample_value(own, text) for key, own in schema["properties"].items()}
    if "object" in types:
        values = schema.get("additionalProperties")
        return {"a key": _sample_value(values if isinstance(values, Mapping) else {}, text), "other": None}
    if types == {"string"}:
        return text
    simple = {"integer": -7, "number": 2.5, "boolean": False}
    # Where any type is allowed, some forms cannot tell "7" from 7.
    return next((value for name, value in simple.items() if name in types), _TEXTS[1])


def _shown(calls: list[Call]) -> str:
    return ", ".join(f"{one.name}({_as_json(one.arguments)})" for one in calls)


def _as_json(value: Any) -> str:
    """Return a value as JSON text for comparison. Unlike `==`, that tells 0 from False."""
    return json.dumps(value, sort_keys=True)

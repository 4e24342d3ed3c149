"""Reads the many forms of a tool call, and of a tool's definition, into the one that chat templates take."""

from __future__ import annotations

import json
import re
from typing import Any

from preftune.data.io.rows import BadArguments, RowError
from preftune.data.io.values import as_dict, as_json, as_list, describe, parse_nested

_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")
_OF_THE_API = ("cache_control", "caller")  # the model never sees these
_CALL_START = re.compile(r"""(?:\[\s*)?\{\s*["']""")
_CALL_TAG = re.compile(r"</?tool_call>")


def tools(value: Any, field: str) -> list[dict[str, Any]] | None:
    """Return tool definitions as a list of `{"type": "function", "function": ...}`, or None if there are none."""
    if value is None or (isinstance(value, str) and not value.strip()):
        return None
    value = parse_nested(value)
    schemas = [as_dict(item, field) for item in ([value] if isinstance(value, dict) else as_list(value, field))]
    wrapped = []
    for schema in schemas:
        if "function" not in schema:
            schema = {"type": "function", "function": schema}
        function = as_dict(schema["function"], field)
        if not isinstance(function.get("name"), str):
            raise RowError("a tool has no `name`", field)
        wrapped.append({**schema, "type": "function", "function": function})
    return as_json(wrapped, field) or None


def in_chat_form(tool: dict[str, Any]) -> dict[str, Any]:
    """Convert a tool definition written for Anthropic's API or OpenAI's Responses to the chat-completion form."""
    kept = ((key, value) for key, value in tool["function"].items() if key not in ("type", *_OF_THE_API))
    return tool | {"function": {"parameters" if key == "input_schema" else key: value for key, value in kept}}


def tool_calls(value: Any, field: str) -> list[dict[str, Any]]:
    """Return one tool call or a list of them as a list in the chat-completion form, with parsed arguments."""
    value = parse_nested(value)
    return [_tool_call(call, field) for call in ([value] if isinstance(value, dict) else as_list(value, field))]


def text_and_calls(value: Any, field: str) -> tuple[str, list[dict[str, Any]]]:
    """Split a `function_call` message into any thought or other text before its JSON, and its tool calls."""
    if not isinstance(value := parse_nested(value), str):
        return "", tool_calls(value, field)
    start = _CALL_START.search(value, max(value.find("</think>"), 0))
    if start is None:
        raise RowError(f"a tool call must be JSON with `name` and `arguments`, got {describe(value)}", field)
    said, written = value[: start.start()], value[start.start() :]
    parts = _CALL_TAG.split(written) if said.rstrip().endswith("<tool_call>") else [written]
    calls = [call for part in parts if part.strip() for call in tool_calls(part, field)]
    return said.rstrip().removesuffix("<tool_call>").rstrip(), calls


def _tool_call(value: Any, field: str) -> dict[str, Any]:
    call = as_dict(value, field)
    if call.get("function") is None:
        outer = {"id": call["id"]} if call.get("id") else {}
        function = {key: item for key, item in call.items() if key not in ("id", "type", "function", *_OF_THE_API)}
    else:
        outer, function = call, dict(as_dict(call["function"], field))
    if not isinstance(function.get("name"), str):
        raise RowError("a tool call has no `name`", field)
    key = next((key for key in _ARGUMENT_KEYS if function.get(key)), "arguments")
    key = "input" if call.get("type") == "tool_use" and "input" in function else key
    arguments = (function.get(key) if key == "arguments" else function.pop(key)) or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            raise BadArguments(f"a tool call's arguments are not JSON: {describe(arguments)}", field) from None
    if not isinstance(arguments, dict):
        raise BadArguments(f"a tool call's arguments must be an object, got {describe(arguments)}", field)
    whole = {**outer, "type": "function", "function": {**function, "arguments": arguments}}
    return as_json(whole, field)

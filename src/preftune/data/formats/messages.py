"""Reads the many forms of a conversation into one: `role`, `content` and `tool_calls`."""

from __future__ import annotations

import json
import re
from typing import Any

from preftune.data.formats.records import Message, RawAnswer
from preftune.data.io.rows import RowError
from preftune.data.io.values import as_dict, as_json, as_list, as_text, describe, parse_nested

_CALL = "tool_call"
ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("tool", "observation", "tool_response", "function", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), _CALL),
}
_TURN_ROLES = frozenset(ROLES.values()) - {_CALL}
_NOT_FOR_TEMPLATES = {"role", "from", "content", "value", "tool_calls", "function_call", "loss_weight"}
_HH_MARKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
_STEERLM_MARKER = re.compile(r"\s*<extra_id_1>(Assistant|User)[ \t]*\r?\n?")


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and str(value.get("role") or value.get("from")).lower() in ROLES


def holds_user_turn(value: Any) -> bool:
    return isinstance(value, list) and any(
        isinstance(turn, dict) and str(turn.get("role") or turn.get("from")).lower() in ("user", "human")
        for turn in value
    )


def user(content: str) -> Message:
    return {"role": "user", "content": content}


def parse_messages(value: Any, field: str) -> list[Message]:
    """One message or a list of them, at least one."""
    items = value if type(value) is list else [value] if isinstance(value, dict) else as_list(value, field)
    if not items:
        raise RowError("it holds no messages", field)
    return [_message(item, field) for item in items]


def parse_answer(value: Any, field: str) -> RawAnswer:
    """An answer given as text, one message or a list of messages."""
    if isinstance(value, str):
        return RawAnswer(value)
    if not isinstance(value, dict | list):
        as_text(value, field)
    return answer_from_turns(parse_messages(value, field), field)


def answer_from_turns(turns: list[Message], field: str) -> RawAnswer:
    if len(turns) == 1 and len(turns[0]) == 2 and turns[0]["role"] == "assistant":
        return RawAnswer(turns[0]["content"])
    said = [turn["content"] for turn in turns if turn["role"] == "assistant"]
    if not said:
        raise RowError("the answer holds no assistant message", field)
    return RawAnswer("\n".join(filter(None, said)), turns)


def tools(value: Any, field: str) -> list[dict[str, Any]] | None:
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


def is_transcript(value: Any) -> bool:
    return isinstance(value, str) and value[:40].lstrip().startswith("Human:") and "\n\nAssistant:" in value


def transcript_turns(transcript: str) -> list[Message]:
    """The turns of `Human: ... Assistant: ...`, without an empty last `Assistant:`."""
    parts = _HH_MARKER.split(transcript)
    turns = [
        {"role": ROLES[name.lower()], "content": said} for name, said in zip(parts[1::2], parts[2::2], strict=True)
    ]
    if turns[-1]["role"] == "assistant" and not turns[-1]["content"].strip():
        turns.pop()
    return turns


def steerlm_turns(prompt: str) -> list[Message]:
    """HelpSteer's prompts: a user's turn, then any others separated by `<extra_id_1>` markers."""
    first, *parts = _STEERLM_MARKER.split(prompt)
    later = zip(parts[::2], parts[1::2], strict=True)
    return [user(first), *({"role": name.lower(), "content": said} for name, said in later)]


def _message(item: Any, field: str) -> Message:
    if not isinstance(item, dict):
        raise RowError(f"expected messages with `role` and `content`, got {describe(item)}", field)
    role, content = item.get("role"), item.get("content")
    if len(item) == 2 and type(content) is str and type(role) is str and role in _TURN_ROLES:
        return {"role": role, "content": content}

    given = {str(key).lower(): value for key, value in item.items() if value is not None}
    name = given.get("role", given.get("from"))
    if name is None:
        raise RowError(f"a message has no `role` or `from`: it is {describe(item)}", field)
    role = ROLES.get(name.strip().lower()) if isinstance(name, str) else None
    if role is None:
        raise RowError(f"unknown role {describe(name)}. Use system, user, assistant or tool", field)
    content = given.get("content", given.get("value"))
    calls = given.get("tool_calls") or given.get("function_call")
    if role == _CALL:
        role, content, calls = "assistant", "", content
    if content is None and not calls:
        raise RowError(f"a message of the role {role} has no `content` or `value`", field)
    message: Message = {"role": role, "content": _content(content, field)}
    if calls:
        calls = parse_nested(calls)
        calls = [calls] if isinstance(calls, dict) else as_list(calls, field)
        if calls:
            message["tool_calls"] = [_tool_call(call, field) for call in calls]
    for key, value in given.items():
        if key not in _NOT_FOR_TEMPLATES:
            message[key] = as_json(value, field)
    return message


def _content(content: Any, field: str) -> str:
    if content is None:
        return ""
    if not isinstance(content, list):
        return as_text(content, field)
    pieces = []
    for part in content:
        if isinstance(part, dict):
            if part.get("type", "text") not in ("text", "input_text", "output_text"):
                kind = describe(part["type"])
                raise RowError(f"a message has a part of the type {kind}; only text can be trained on", field)
            part = part["text"] if part.get("text") is not None else part.get("value")
        pieces.append(as_text(part, field))
    return "".join(pieces)


def _tool_call(value: Any, field: str) -> dict[str, Any]:
    call = as_dict(value, field)
    if call.get("function") is None:
        outer = {"id": call["id"]} if call.get("id") else {}
        function = {key: item for key, item in call.items() if key not in ("id", "type", "function")}
    else:
        outer, function = call, as_dict(call["function"], field)
    if not isinstance(function.get("name"), str):
        raise RowError("a tool call has no `name`", field)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            raise RowError(f"a tool call's arguments are not JSON: {describe(arguments)}", field) from None
    if not isinstance(arguments, dict):
        raise RowError(f"a tool call's arguments must be an object, got {describe(arguments)}", field)
    whole = {**outer, "type": "function", "function": {**function, "arguments": arguments}}
    return as_json(whole, field)

"""Reads the many forms of a conversation into one: `role`, `content` and `tool_calls`."""

from __future__ import annotations

import re
from typing import Any

from preftune.data.formats.api_messages import as_chat, is_item
from preftune.data.formats.calls import text_and_calls, tool_calls
from preftune.data.formats.images import IMAGE_PARTS, image_in_part
from preftune.data.formats.marks import MARK, MARK_KEYS, read_mark
from preftune.data.formats.records import IMAGE, IMAGES_KEY, MAX_MESSAGES, THOUGHT_KEYS, Message, RawAnswer
from preftune.data.io.rows import RowError
from preftune.data.io.values import as_json, as_list, as_text, describe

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
_NOT_FOR_TEMPLATES = {"role", "from", "content", "value", "tool_calls", "function_call", *MARK_KEYS}
_HH_MARKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
_STEERLM_MARKER = re.compile(r"\s*<extra_id_1>(Assistant|User)[ \t]*\r?\n?")


def is_message(value: Any) -> bool:
    """Return whether the value is a dict with a known role, or an OpenAI Responses item."""
    return isinstance(value, dict) and (str(value.get("role") or value.get("from")).lower() in ROLES or is_item(value))


def holds_user_turn(value: Any) -> bool:
    """Return whether the value is a list with a user's message in it."""
    return isinstance(value, list) and any(
        isinstance(turn, dict) and str(turn.get("role") or turn.get("from")).lower() in ("user", "human")
        for turn in value
    )


def user(content: str) -> Message:
    """Return a user's message with this content."""
    return {"role": "user", "content": content}


def parse_messages(value: Any, field: str) -> list[Message]:
    """Parse one message or a non-empty list of them into the standard form, or raise `RowError`."""
    items = value if type(value) is list else [value] if isinstance(value, dict) else as_list(value, field)
    if not items:
        raise RowError("it holds no messages", field)
    if len(items) > MAX_MESSAGES:
        raise RowError(f"it has {len(items):,} messages, and the limit is {MAX_MESSAGES:,}", field)
    turns = [_message(item, field) for item in as_chat(items, field)]
    return _joined(turns) if len(turns) > 1 else turns


def parse_answer(value: Any, field: str) -> RawAnswer:
    """Parse an answer given as text, one message or a list of messages."""
    if isinstance(value, str):
        return RawAnswer(value)
    if not isinstance(value, dict | list):
        as_text(value, field)
    return answer_from_turns(parse_messages(value, field), field)


def answer_from_turns(turns: list[Message], field: str) -> RawAnswer:
    """Build an answer from parsed messages, at least one of which must be the assistant's."""
    if len(turns) == 1 and len(turns[0]) == 2 and turns[0]["role"] == "assistant":
        return RawAnswer(turns[0]["content"])
    said = [turn["content"] for turn in turns if turn["role"] == "assistant"]
    if not said:
        raise RowError("the answer holds no assistant message", field)
    return RawAnswer("\n".join(filter(None, said)), turns)


def is_transcript(value: Any) -> bool:
    """Return whether the value is a string of the form `Human: ... Assistant: ...`."""
    return isinstance(value, str) and value[:40].lstrip().startswith("Human:") and "\n\nAssistant:" in value


def transcript_turns(transcript: str) -> list[Message]:
    """Split `Human: ... Assistant: ...` into messages, dropping an empty last `Assistant:`."""
    parts = _HH_MARKER.split(transcript)
    turns = [
        {"role": ROLES[name.lower()], "content": said} for name, said in zip(parts[1::2], parts[2::2], strict=True)
    ]
    if turns[-1]["role"] == "assistant" and not turns[-1]["content"].strip():
        turns.pop()
    return turns


def steerlm_turns(prompt: str) -> list[Message]:
    """Split a HelpSteer prompt into messages: a user's turn, then any others separated by `<extra_id_1>` markers."""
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
    if name is None and "type" in given:
        raise RowError(
            f"an item has the type {describe(given['type'])}, and is no message, reasoning or function call",
            field,
        )
    if name is None:
        raise RowError(f"a message has no `role` or `from`: it is {describe(item)}", field)
    role = ROLES.get(name.strip().lower()) if isinstance(name, str) else None
    if role is None:
        raise RowError(f"unknown role {describe(name)}. Use system, user, assistant or tool", field)
    content = given.get("content", given.get("value", given.get("refusal")))
    listed = [
        call for key in ("tool_calls", "function_call") if given.get(key) for call in tool_calls(given[key], field)
    ]
    if content is None and not listed:
        raise RowError(f"a message of the role {role} has no `content` or `value`", field)
    thought = ""
    if role == _CALL and content:
        said, calls = text_and_calls(content, field)
    else:
        said, thought, calls = _content(content, field)
    message: Message = {"role": "assistant" if role == _CALL else role, "content": said}
    if calls or listed:
        message["tool_calls"] = calls + listed
    elif role == _CALL:
        raise RowError("a tool call is empty", field)
    for key, value in given.items():
        if key not in _NOT_FOR_TEMPLATES:
            message[key] = value if key == IMAGES_KEY else as_json(value, field)
    if thought:
        _add_thought(message, "reasoning_content", thought)
    parts = content if isinstance(content, list) and role != _CALL else []
    if shown := [part for part in parts if isinstance(part, dict) and part.get("type") in IMAGE_PARTS]:
        message[IMAGES_KEY] = list(map(image_in_part, shown))
    if (mark := read_mark(given, parts, field)) is not None:
        message[MARK] = mark
    return message


def _content(content: Any, field: str) -> tuple[str, str, list[dict[str, Any]]]:
    """Return the text, the thought and the tool calls in a message's `content`."""
    if not isinstance(content, list):
        return "" if content is None else as_text(content, field), "", []
    texts, thoughts, calls = [], [], []
    for part in content:
        kind = part.get("type", "text") if isinstance(part, dict) else "text"
        if kind in ("text", "input_text", "output_text", "refusal"):
            texts.append(_part_text(part, field))
        elif kind in ("thinking", "reasoning"):
            inner = part.get(kind)
            thoughts += [_part_text(item, field) for item in (inner if isinstance(inner, list) else [inner or part])]
        elif kind in ("tool_call", "tool_use"):
            calls += tool_calls(part.get("value") or part, field)
        elif kind in IMAGE_PARTS:
            texts.append(IMAGE)
        elif kind != "redacted_thinking":  # which is encrypted
            raise RowError(
                f"a message has a part of the type {describe(kind)}; only text and images can be trained on", field
            )
    return "".join(texts), "".join(thoughts), calls


def _part_text(part: Any, field: str) -> str:
    if isinstance(part, dict):
        part = next((part[key] for key in ("text", "value", "refusal", "thinking") if part.get(key) is not None), None)
    return as_text(part, field)


def _add_thought(turn: Message, key: str, thought: Any) -> None:
    turn[key] = thought if turn.get(key) in (None, "", thought) else f"{turn[key]}\n{thought}"


def _joined(turns: list[Message]) -> list[Message]:
    """Merge each tool call that is stored as a message of its own into the assistant turn before it."""
    joined: list[Message] = []
    for turn in turns:
        last = joined[-1] if joined else {}
        continues = last.get("role") == turn["role"] == "assistant" and "tool_calls" in turn and not turn["content"]
        if not continues or last.get(MARK, 1) != turn.get(MARK, 1):
            joined.append(turn)
            continue
        last.setdefault("tool_calls", []).extend(turn["tool_calls"])
        for key in THOUGHT_KEYS:
            if turn.get(key):
                _add_thought(last, key, turn[key])
    return joined

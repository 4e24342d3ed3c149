"""Finds the conversation that the model saw in a log's row: its messages, and the system message beside them."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from typing import Any

from preftune.data.formats.langchain_messages import from_langchain
from preftune.data.formats.messages import ROLES, is_message
from preftune.data.io.rows import field_name
from preftune.data.io.values import is_blank

# Anthropic's name, two of agent frameworks, Gemini's in both spellings, and that of OpenAI's Responses.
SYSTEM_KEYS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction", "instructions")


def logged_messages(items: list[Any]) -> tuple[list[Any], list[str]]:
    """Return a list's messages in the usual form, and the kinds of the closing records that were left out.

    A list of anything but messages comes back unchanged.
    """
    turns, closing = list(map(from_langchain, items)), []
    while turns and (kind := _closing_kind(turns[-1])):
        closing.append(kind)
        turns.pop()
    if closing and not any(ROLES.get(_role(turn)) in ("assistant", "tool_call") for turn in turns):
        return items, []
    return turns, closing


def _role(item: Any) -> str:
    return str(item.get("role") or item.get("from") or "").strip().lower() if isinstance(item, dict) else ""


def _closing_kind(item: Any) -> str:
    """Return the role or type of a record that is not a message, or an empty string if it may be a mistyped message."""
    if not isinstance(item, dict) or _role(item) in ROLES or is_message(item):
        return ""
    if role := _role(item):
        return "" if role in ("ai", "agent") or difflib.get_close_matches(role, ROLES, cutoff=0.75) else role
    kind = str(item.get("type") or "")
    says_something = any(item.get(key) for key in ("content", "value", "text", "tool_calls", "function_call"))
    return "" if says_something or kind.endswith(("_call", "_output")) else kind or "with no role"


def system_key(holder: Mapping[Any, Any], conversations: list[list[Any]]) -> Any:
    """Return the key of `holder` that has the system message of `conversations`, or None.

    Logs often repeat it beside messages that begin with it. Only `system` is then taken, to be compared.
    """
    has_own = any(_role(turns[0]) in ("system", "developer") for turns in conversations)
    keys = {field_name(key): key for key, value in holder.items() if value and not is_blank(value)}
    return next((keys[name] for name in SYSTEM_KEYS[: 1 if has_own else None] if name in keys), None)


def system_content(value: Any) -> Any:
    """Return the text or the blocks of a system message that is given whole, or as Gemini's `parts`."""
    value = from_langchain(value)
    return value.get("content") or value.get("parts") or value if isinstance(value, dict) else value

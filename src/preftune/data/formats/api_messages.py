"""Converts Anthropic's content blocks and OpenAI's Responses items to chat-completion messages."""

from __future__ import annotations

from typing import Any

from preftune.data.io.rows import RowError
from preftune.data.io.values import as_list, as_text

_ITEM_TYPES = ("function_call", "function_call_output", "reasoning")


def is_item(value: Any) -> bool:
    """Return whether this is an OpenAI Responses item that has no role."""
    return isinstance(value, dict) and value.get("type") in _ITEM_TYPES and not (value.get("role") or value.get("from"))


def as_chat(items: list[Any], field: str) -> list[Any]:
    """Return `items` with Responses items and Anthropic tool results converted to messages. Others are unchanged."""
    if not any(is_item(item) or _has_results(item) for item in items):
        return items
    chat: list[Any] = []
    thought = ""
    for item in items:
        if is_item(item) and item["type"] == "reasoning":
            thought = "\n".join(filter(None, (thought, _reasoning(item, field))))
            continue
        turns = [_from_item(item)] if is_item(item) else _from_blocks(item) if _has_results(item) else [item]
        if thought and isinstance(turns[0], dict) and turns[0].get("role") == "assistant":
            turns[0] = turns[0] | {"reasoning_content": thought}
        elif thought:
            chat.append(_thought_alone(thought))
        chat += turns
        thought = ""
    chat += [_thought_alone(thought)] if thought else []
    if not chat:
        raise RowError("it holds no messages", field)
    return _with_tool_names(chat)


def _thought_alone(thought: str) -> dict[str, Any]:
    return {"role": "assistant", "content": "", "reasoning_content": thought}


def _kind(block: Any) -> Any:
    return block.get("type") if isinstance(block, dict) else None


def _has_results(item: Any) -> bool:
    content = item.get("content") if isinstance(item, dict) else None
    return isinstance(content, list) and any(_kind(block) == "tool_result" for block in content)


def _reasoning(item: dict[str, Any], field: str) -> str:
    """Return the text of a reasoning item, which is empty if it is only encrypted."""
    parts = as_list(item.get("content") or item.get("summary") or [], field)
    return "\n".join(as_text(part.get("text") if isinstance(part, dict) else part, field) for part in parts)


def _from_item(item: dict[str, Any]) -> dict[str, Any]:
    if item["type"] == "function_call_output":
        return _result(item.get("call_id"), item.get("output"))
    call = {"id": item.get("call_id"), "name": item.get("name"), "arguments": item.get("arguments")}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _result(call: Any, content: Any) -> dict[str, Any]:
    return {"role": "tool", "content": "" if content is None else content, "tool_call_id": call}


def _from_blocks(message: dict[str, Any]) -> list[dict[str, Any]]:
    """Split a user's message into a tool message for each result, followed by whatever else the user says."""
    results = [block for block in message["content"] if _kind(block) == "tool_result"]
    rest = [block for block in message["content"] if _kind(block) != "tool_result"]
    turns = [_result(block.get("tool_use_id"), block.get("content")) for block in results]
    if rest:
        turns.append(message | {"content": rest})
    return turns


def _with_tool_names(chat: list[Any]) -> list[Any]:
    """Add the tool's name to each result. Results give only the call's id, and some templates write the name."""
    names: dict[str, Any] = {}
    for index, turn in enumerate(chat):
        if not isinstance(turn, dict):
            continue
        for key in ("tool_calls", "content"):
            for call in turn[key] if isinstance(turn.get(key), list) else ():
                if isinstance(call, dict) and call.get("id"):
                    names[str(call["id"])] = call.get("name")
        if turn.get("role") == "tool":
            chat[index] = {"name": names.get(str(turn.get("tool_call_id")))} | turn
    return chat

"""LangChain's messages, as `model_dump`, `messages_to_dict` and `dumpd` write them, in the chat completion's form."""

from __future__ import annotations

from typing import Any

from preftune.data.formats.marks import MARK_KEYS
from preftune.data.formats.records import THOUGHT_KEYS

# By a message's `type`, or by its class's name without `Message` and `Chunk`. A `chat` message names its own role.
_ROLES = {"human": "user", "ai": "assistant", "system": "system", "tool": "tool", "function": "tool", "chat": None}
_CALL_BLOCKS = ("tool_use", "tool_call", "function_call", "invalid_tool_call")


def from_langchain(item: Any) -> Any:
    """Return a LangChain message as `role`, `content` and `tool_calls`. Anything else is returned as it is."""
    if not isinstance(item, dict) or item.get("role") or item.get("from"):
        return item
    kind, fields = item.get("type"), item.get("data") or item
    if kind == "constructor" and isinstance(item.get("id"), list) and item["id"]:
        kind, fields = item["id"][-1], item.get("kwargs")
    kind = str(kind).strip().removesuffix("Chunk").removesuffix("Message").lower()
    if kind not in _ROLES or not isinstance(fields, dict):
        return item
    if "content" not in fields and kind not in ("human", "ai"):  # a tool's definition has the type `function` too
        return item
    extra = fields["additional_kwargs"] if isinstance(fields.get("additional_kwargs"), dict) else {}
    message = {"role": _ROLES[kind] or fields.get("role"), "content": fields.get("content")}
    if kind == "system" and extra.get("__openai_role__") == "developer":
        message["role"] = "developer"
    message |= {key: fields[key] for key in ("name", "tool_call_id", *MARK_KEYS) if fields.get(key) is not None}
    message |= {key: extra[key] for key in THOUGHT_KEYS if isinstance(extra.get(key), str)}
    calls = _calls(fields, extra)
    if calls:
        message["tool_calls"] = calls
    if isinstance(message["content"], list):
        # A provider's own blocks repeat the calls that LangChain has parsed.
        blocks = (block for block in message["content"] if not (calls and _kind(block) in _CALL_BLOCKS))
        message["content"] = list(map(_with_summary_as_text, blocks))
    return message


def _kind(block: Any) -> Any:
    return block.get("type") if isinstance(block, dict) else None


def _calls(fields: dict[str, Any], extra: dict[str, Any]) -> Any:
    """Return a message's tool calls, including those that LangChain could not parse, so that the row is reported."""
    parsed, failed = fields.get("tool_calls") or [], fields.get("invalid_tool_calls") or []
    if not (isinstance(parsed, list) and isinstance(failed, list)):
        return parsed or failed
    calls = [
        {"id": call.get("id"), "name": call.get("name"), "arguments": call["args"]}
        if isinstance(call, dict) and "args" in call
        else call
        for call in parsed + failed
    ]
    return calls or extra.get("tool_calls") or extra.get("function_call")


def _with_summary_as_text(block: Any) -> Any:
    """Give a reasoning block without text its summary as text.

    OpenAI's models return a summary, or nothing readable.
    """
    if _kind(block) != "reasoning" or block.get("reasoning") or block.get("text"):
        return block
    return {"type": "reasoning", "reasoning": block.get("summary") or [""]}

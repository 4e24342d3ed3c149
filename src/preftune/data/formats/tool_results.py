"""Puts tools' results in the order of their calls. Most chat templates write no ids, so only the order pairs them."""

from __future__ import annotations

from itertools import groupby
from typing import Any

from preftune.data.formats.records import IMAGE_TAG, Message, Record

_ID_KEYS = "tool_call_id", "tool_call_ids", "call_id", "tool_use_id"


def pair_results(record: Record) -> None:
    """Sort each run of results by its calls' ids, in place. A run that cannot be paired becomes a finding."""
    prompt = record.prompt if isinstance(record.prompt, list) else []
    paired = [_sort_results(prompt, 0)]
    for answer in record.answers:
        if answer.turns:
            chat = prompt + answer.turns
            paired.append(_sort_results(chat, len(prompt)))
            answer.turns = chat[len(prompt) :]
    if not all(paired):
        record.findings += ("unpaired_result",)


def _sort_results(chat: list[Message], first: int) -> bool:
    """Sort the results from `first` on. Return whether each now stands where its call does."""
    if not any(turn["role"] == "tool" and len(turn) > 2 for turn in chat):
        return True
    is_paired = True
    for are_results, run in groupby(range(len(chat)), lambda index: chat[index]["role"] == "tool"):
        indices = list(run)
        if not are_results or indices[-1] < first:
            continue
        calls = chat[indices[0] - 1].get("tool_calls", []) if indices[0] else []
        ids = [_as_id(call.get("id")) for call in calls]
        given = [_answered_id(chat[index], ids) for index in indices]
        if not all(given) or (ids and not all(ids)):
            continue
        start, end = max(indices[0], first), indices[-1] + 1
        results = chat[start:end]
        # The images in a row's own column go with these tags in the order in which they are written.
        may_move = not any(IMAGE_TAG in turn["content"] for turn in results)
        order = {key: position for position, key in enumerate(ids)}
        if may_move and len(order) == len(ids) and order.keys() >= set(given):
            results.sort(key=lambda turn: order[_answered_id(turn, ids)])
            names = {key: calls[position]["function"]["name"] for key, position in order.items()}
            chat[start:end] = [turn | {"name": turn.get("name") or names[_answered_id(turn, ids)]} for turn in results]
        is_paired &= [_answered_id(chat[index], ids) for index in indices] == ids[: len(indices)]
    return is_paired


def _answered_id(result: Message, ids: list[str]) -> str:
    """Return the id of the call that `result` answers, or an empty text if it names none.

    A bare `id` is often the message's own, so it counts only if it is among `ids`.
    """
    if named := next(filter(None, (_as_id(result.get(key)) for key in _ID_KEYS)), ""):
        return named
    return own if (own := _as_id(result.get("id"))) in ids else ""


def _as_id(value: Any) -> str:
    """Return an id as text. It may be a number, also 0, or a list of one."""
    if isinstance(value, list):
        value = value[0] if len(value) == 1 else None
    return "" if value is None else str(value)

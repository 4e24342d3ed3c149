"""Puts tools' results in the order of their calls. Most chat templates write no ids, so only the order pairs them."""

from __future__ import annotations

from itertools import groupby

from preftune.data.formats.records import PICTURE_TAG, Message, Record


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
    if not any(turn.get("tool_call_id") for turn in chat):
        return True
    is_paired = True
    for are_results, run in groupby(range(len(chat)), lambda index: chat[index]["role"] == "tool"):
        indices = list(run)
        if not are_results or indices[-1] < first:
            continue
        calls = chat[indices[0] - 1].get("tool_calls", []) if indices[0] else []
        ids = [str(call.get("id") or "") for call in calls]
        given = [str(chat[index].get("tool_call_id") or "") for index in indices]
        if not all(given) or (ids and not all(ids)):
            continue
        start, end = max(indices[0], first), indices[-1] + 1
        results = chat[start:end]
        # The pictures in a row's own column go with these tags in the order in which they are written.
        may_move = not any(PICTURE_TAG in turn["content"] for turn in results)
        order = {key: position for position, key in enumerate(ids)}
        if may_move and len(order) == len(ids) and order.keys() >= set(given):
            results.sort(key=lambda turn: order[str(turn["tool_call_id"])])
            names = {key: calls[position]["function"]["name"] for key, position in order.items()}
            chat[start:end] = [
                turn | {"name": turn.get("name") or names[str(turn["tool_call_id"])]} for turn in results
            ]
        is_paired &= [str(chat[index]["tool_call_id"]) for index in indices] == ids[: len(indices)]
    return is_paired

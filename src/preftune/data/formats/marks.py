"""Marks on single messages that say whether to score them. Each trainer has its own key for that."""

from __future__ import annotations

from typing import Any

from preftune.data.formats.records import Message, Record
from preftune.data.io.rows import RowError, Unscored
from preftune.data.io.values import LABELS, as_number, label_key

MARK = "loss_weight"
# LLaMA-Factory, OpenAI, ms-swift and Axolotl. The last two mark parts of a message.
MARK_KEYS = (MARK, "weight", "loss", "loss_scale", "train", "training", "train_detail", "training_detail")
_ON_PARTS = -1.0  # a mark that differs between a message's parts, which cannot be applied


def read_mark(message: dict[str, Any], parts: list[Any], field: str) -> float | None:
    """Return a message's loss weight from its own keys and those of its content's parts, or None if it has no mark."""
    holders = [message, *(part for part in parts if isinstance(part, dict))]
    marks = {_weight(holder[key], field) for holder in holders for key in MARK_KEYS if holder.get(key) is not None}
    return None if not marks else marks.pop() if len(marks) == 1 else _ON_PARTS


def _weight(value: Any, field: str) -> float:
    if isinstance(value, list | dict):
        return _ON_PARTS
    flag = LABELS.get(label_key(value))
    return as_number(value, field) if flag is None else float(flag)


def settle_marks(record: Record, strict: bool) -> None:
    """Keep only the marks that change what is scored.

    One that cannot be applied is reported, or refused if `strict`.

    A lone answer may have scored turns in its prompt. With several answers, those turns would cancel in the loss.
    """
    only = record.answers[0]
    is_lone = strict and len(record.answers) == 1 and only.label is None and record.prompt_ids is None
    if strict:
        _refuse_partial_marks(record, is_lone)
    if isinstance(record.prompt, list):
        record.prompt = [
            turn if is_lone and index and is_scored(turn, default=0) else _unmarked(turn, 0, record)
            for index, turn in enumerate(record.prompt)
        ]
    for answer in record.answers:
        if not answer.turns:
            continue
        has_others = any(turn["role"] == "assistant" and turn.get(MARK) != 0 for turn in answer.turns)
        answer.turns = [
            turn
            if has_others and turn["role"] == "assistant" and turn.get(MARK) == 0
            else _unmarked(turn, turn["role"] == "assistant", record)
            for turn in answer.turns
        ]
        if len(answer.turns) == 1 and len(answer.turns[0]) == 2:
            answer.turns = None


def is_scored(turn: Message, default: float = 1) -> bool:
    """Return whether this is an assistant turn that counts in the loss.

    `default` is the weight of a turn with no mark: 1 in an answer, and 0 in a prompt.
    """
    return bool(turn["role"] == "assistant" and turn.get(MARK, default) != 0)


def _refuse_partial_marks(record: Record, is_lone: bool) -> None:
    answered = [turn for answer in record.answers for turn in answer.messages()]
    for turn in answered + (record.prompt if is_lone and isinstance(record.prompt, list) else []):
        if turn["role"] == "assistant" and turn.get(MARK, 1) not in (0, 1):
            marked = "parts of it marked apart" if turn[MARK] == _ON_PARTS else f"the weight {turn[MARK]:g}"
            raise RowError(
                f"an assistant's message has {marked}, and a turn is scored whole or not at all. "
                "Mark it 0 or 1. To weigh a whole row, use a `weight` column"
            )
    if not all(any(map(is_scored, answer.messages())) for answer in record.answers):
        raise Unscored


def without_mark(turn: Message) -> Message:
    """Return the turn without its loss-weight mark."""
    return {key: value for key, value in turn.items() if key != MARK} if MARK in turn else turn


def _unmarked(turn: Message, counts_as: float, record: Record) -> Message:
    if turn.get(MARK, counts_as) != counts_as and "lost_mark" not in record.findings:
        record.findings += ("lost_mark",)
    return without_mark(turn)

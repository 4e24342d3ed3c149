"""Turns a whole conversation into one answer of many turns, so that SFT learns all that the assistant says."""

from __future__ import annotations

from dataclasses import replace

from preftune.data.formats.fields import ANSWER_FIELDS, first_field
from preftune.data.formats.marks import MARK, is_scored
from preftune.data.formats.messages import answer_from_turns, holds_user_turn
from preftune.data.formats.records import IMAGE_TAG, IMAGES_KEY, Message, Record
from preftune.data.io.rows import Row, Unscored


def with_every_turn(record: Record, row: Row) -> Record:
    """Extend a record whose answer is a conversation's last turn, so that every assistant turn is scored.

    A row that gives its prompt and its answer separately, with no `history`, is left as it is.
    """
    field = first_field(row, ANSWER_FIELDS)
    is_whole = field is None or (holds_user_turn(row[field]) and not isinstance(row.get("prompt"), list))
    if not isinstance(record.prompt, list) or not (is_whole or row.get("history")):
        return record
    turns = record.prompt + record.answers[0].messages()
    scored = [index for index, turn in enumerate(turns) if index and is_scored(turn)]
    if not scored:
        raise Unscored
    turns = turns[: scored[-1] + 1]
    # The prompt holds the first question, which tells conversations apart, and every image.
    asked = next((index for index, turn in enumerate(turns) if turn["role"] == "user"), 0)
    needed = max([asked, *(index for index, turn in enumerate(turns) if shows_image(turn))])
    start = next((index for index in scored if index > needed), scored[-1])
    prompt = [
        turn | {MARK: 1} if index and is_scored(turn) and MARK not in turn else turn
        for index, turn in enumerate(turns[:start])
    ]
    answer = replace(answer_from_turns(turns[start:], field or "messages"), ref_logp=record.answers[0].ref_logp)
    findings = ("opening_turn",) if is_scored(turns[0]) else ()
    return replace(record, prompt=prompt, answers=[answer], findings=record.findings + findings)


def shows_image(turn: Message) -> bool:
    """Return whether the turn has an image, or an image tag outside an assistant's text."""
    return IMAGES_KEY in turn or (turn["role"] != "assistant" and IMAGE_TAG in turn["content"])

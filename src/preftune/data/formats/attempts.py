"""A row of an agent's log: one attempt at a task, with its reward."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import xxhash

from preftune.data.formats.fields import ANSWER_FIELDS, first_field, prompt_field, prompt_of
from preftune.data.formats.marks import MARK, is_scored
from preftune.data.formats.messages import answer_from_turns, holds_user_turn, parse_answer, parse_messages
from preftune.data.formats.records import Message, Record
from preftune.data.formats.turns import shows_image
from preftune.data.io.rows import BadArguments, FailedCall, Row, RowError, Unscored, Unvoted
from preftune.data.io.values import LABELS, as_number, describe, is_blank, label_key, required

OUTCOMES = (
    {word: meaning for word, meaning in LABELS.items() if word not in ("1", "0", "-1")}
    | dict.fromkeys(("success", "succeeded", "pass", "passed", "resolved", "solved", "correct"), True)
    | dict.fromkeys(("failure", "fail", "failed", "unresolved", "unsolved", "incorrect"), False)
)
# Whether the answer begins after the last user message or the first. `all` also scores assistant turns in the prompt.
Extent = Literal["last", "first", "all"]


def read_attempt(row: Row, extent: Extent = "last") -> Record:
    """Split a row's conversation into a prompt and one answer. If the row has a `prompt` column, that is the prompt."""
    try:
        return _attempt(row, extent)
    except BadArguments:
        if "reward" not in row:
            raise
        raise FailedCall from None


def _attempt(row: Row, extent: Extent) -> Record:
    stated, field = prompt_field(row), first_field(row, ANSWER_FIELDS)
    if field and holds_user_turn(row[field]) and not isinstance(row.get("prompt"), list):
        return _split(parse_messages(row[field], field), field, extent)
    prompt = prompt_of(row)
    if not field:
        if isinstance(prompt, str):
            raise RowError("it is missing. Name the conversation's column in data.columns.messages", "messages")
        return _split(prompt, stated or "", extent)
    answer = parse_answer(row[field], field)
    if isinstance(prompt, str) or stated not in ("conversations", "messages", "input"):
        turns = answer.turns and _through_last_scored(answer.turns)
        return Record(prompt, [answer_from_turns(turns, field) if turns else answer])
    if prompt[-1]["role"] != "assistant":  # a last request, and the reply to it
        return _split(prompt + answer.messages(), field, extent)
    if (answer.text or "").strip() not in prompt[-1]["content"]:
        raise RowError(f"`{stated}` ends with another answer. Keep one, or rename this column", field)
    return _split(prompt, stated, extent)


def answer_starts(turns: list[Message]) -> list[int]:
    """Return the index of the first assistant turn after each user message that does not directly follow a tool
    result.
    """
    starts, asked = [], False
    for index, turn in enumerate(turns):
        if asked and turn["role"] == "assistant":
            starts.append(index)
        is_request = turn["role"] == "user" and (not index or turns[index - 1]["role"] != "tool")
        asked = is_request or (asked and turn["role"] != "assistant")
    return starts


def _through_last_scored(turns: list[Message]) -> list[Message]:
    """Drop the turns after the last scored one, which cannot affect the loss."""
    scored = [index for index, turn in enumerate(turns) if is_scored(turn)]
    if not scored:
        raise Unscored
    return turns[: scored[-1] + 1]


def _split(turns: list[Message], field: str, extent: Extent) -> Record:
    turns = _through_last_scored(turns)
    if not (starts := answer_starts(turns)):
        # An agent may get its whole task in the system message.
        starts = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"][:1]
    if starts == [0]:
        raise RowError("it holds an answer but no prompt before it", field)
    last_image = max((index for index, turn in enumerate(turns) if shows_image(turn)), default=0)
    start = next((start for start in starts if extent != "last" and start > last_image), starts[-1])
    prompt = turns[:start]
    if extent == "all":  # the prompt must hold the task and every image, so the model's turns in it are marked
        prompt = [{MARK: 1} | turn if index and is_scored(turn) else turn for index, turn in enumerate(prompt)]
    return Record(prompt, [answer_from_turns(turns[start:], field)])


def with_outcome(record: Record, row: Row, grouped: bool, listed: Mapping[str, bool | None]) -> Record:
    """Return the record with the row's reward and, if `grouped`, its task.

    `listed` holds the meanings in `data.labels`.
    """
    if "reward" not in row:
        raise RowError("it is missing", "reward")
    record.answers[0].reward = _reward(row["reward"], listed)
    if not grouped:
        return record
    name = required(row, "group")
    if is_blank(name):
        raise RowError("it is blank, and must name the task", "group")
    name = int(name) if isinstance(name, float) and name.is_integer() else name  # as pandas leaves a whole number
    return replace(record, task=xxhash.xxh3_64_intdigest(ascii(str(name).strip()).encode()))


def _reward(value: Any, listed: Mapping[str, bool | None]) -> float:
    key = "" if is_blank(value) else label_key(value)
    meanings: dict[str, bool | None] = {"": None, **OUTCOMES, **listed}
    if key in meanings:
        if (meaning := meanings[key]) is None:
            raise Unvoted
        return float(meaning)
    if any(meaning is not None for meaning in listed.values()):
        raise RowError(f"{describe(value)} is not in data.labels. List it under good, bad or skip", "reward")
    try:
        return as_number(value, "reward")
    except RowError as error:
        raise RowError(f"{error.problem}. Use a score, true or false, or list it in data.labels", "reward") from None

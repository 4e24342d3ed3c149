"""Readers of the layouts that hold text. Each turns one row into a Record, or raises RowError."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from preftune.data.formats import calls, messages
from preftune.data.formats.fields import (
    ANSWER_FIELDS,
    LABEL_FIELDS,
    Prompt,
    answer_items,
    first_field,
    prompt_field,
    prompt_of,
    transcript_prompt,
)
from preftune.data.formats.implicit_prompt import implicit_prompt
from preftune.data.formats.marks import MARK
from preftune.data.formats.messages import answer_from_turns, holds_user_turn, parse_answer, parse_messages
from preftune.data.formats.records import (
    IMAGES_KEY,
    THOUGHT_KEYS,
    Message,
    RawAnswer,
    Record,
    rank_by,
    rank_by_reward,
)
from preftune.data.io import values
from preftune.data.io.rows import Row, RowError, Unvoted
from preftune.data.io.values import as_dict, as_list, as_number, as_text, describe, optional_number, required

# Pairs. Each reader returns the chosen answer first.


def two_answers(row: Row, first: str, second: str) -> Record:
    """Read two answers whose prompt is in its own column, or at the start of both."""
    one, other = required(row, first), required(row, second)
    if type(one) is str and type(other) is str:
        record = Record(prompt_of(row), [RawAnswer(one), RawAnswer(other)])
    elif holds_user_turn(one) and not isinstance(row.get("prompt"), list):
        return two_conversations(row, first, second)
    else:
        prompt = prompt_of(row, as_turn=True)
        record = Record(prompt, [_answer_after(prompt, one, first), _answer_after(prompt, other, second)])
    last = record.prompt[-1] if isinstance(record.prompt, list) else None
    if last and last["role"] == "assistant" and last["content"] == record.answers[0].text:
        raise RowError(
            f"it ends with the answer in `{first}`, so it may be the prompt or the whole conversation. "
            "Remove its last turn, or name the prompt's column in data.columns.prompt",
            prompt_field(row) or "",
        )
    return record


def _same_turn(one: Message, other: Any) -> bool:
    keys = ("role", "content", "tool_calls", IMAGES_KEY, *THOUGHT_KEYS)
    return isinstance(other, dict) and all((one.get(key) or None) == (other.get(key) or None) for key in keys)


def _answer_after(prompt: Prompt, value: Any, field: str) -> RawAnswer:
    """Parse an answer, dropping the copy of the prompt that some files put before it."""
    if not isinstance(value, list):
        return parse_answer(value, field)
    turns = parse_messages(value, field)
    repeats = len(turns) > len(prompt) and all(map(_same_turn, turns, prompt))
    return answer_from_turns(turns[len(prompt) :] if repeats else turns, field)


def two_conversations(row: Row, first: str, second: str) -> Record:
    """Read two whole conversations, taking the turns that they share as the prompt."""
    one, other = parse_messages(required(row, first), first), parse_messages(required(row, second), second)
    common = 0
    for left, right in zip(one[:-1], other[:-1], strict=False):
        if not _same_turn(left, right):
            break
        if right.get(MARK):
            left[MARK] = right[MARK]  # so that it is reported
        common += 1
    if not any(turn["role"] == "user" for turn in one[:common]):
        raise RowError(f"`{first}` and `{second}` do not begin with the same user turn, so no prompt is shared")
    return Record(one[:common], [answer_from_turns(one[common:], first), answer_from_turns(other[common:], second)])


def openai_pair(row: Row, *sides: str) -> Record:
    """Read a pair in OpenAI's preference format, whose `input` holds the messages and tools."""
    request = as_dict(required(row, "input"), "input")
    if request.get("messages") is None:
        raise RowError("it has no `messages`", "input")
    answers = [parse_answer(required(row, field), field) for field in sides]
    tools = calls.tools(request.get("tools"), "input")
    return Record(parse_messages(request["messages"], "input"), answers, tools=tools)


def swift_pair(row: Row, chosen: str, rejected: str) -> Record:
    """Read an ms-swift pair: a conversation that ends in the chosen answer, and a rejected response."""
    turns = parse_messages(required(row, chosen), chosen)
    asked = max((index for index, turn in enumerate(turns) if turn["role"] == "user"), default=None)
    if asked is None:
        raise RowError("it has no user turn", chosen)
    other = parse_answer(required(row, rejected), rejected)
    return Record(turns[: asked + 1], [answer_from_turns(turns[asked + 1 :], chosen), other])


def transcript_pair(row: Row, *sides: str) -> Record:
    """Read two `Human: ... Assistant:` transcripts, whose prompt ends at the last `Assistant:` that they share."""
    both = [as_text(required(row, field), field) for field in sides]
    marker = "\n\nAssistant:"
    cut = both[0][: values.common_prefix_length(*both)].rfind(marker) + len(marker)
    if cut < len(marker) or not messages.is_transcript(both[0]):
        raise RowError("`chosen` and `rejected` do not share a start of the form `Human: ... Assistant:`")
    answers = [RawAnswer(whole[cut:].removeprefix(" ")) for whole in both]
    return Record(messages.transcript_turns(both[0][:cut]), answers)


def implicit_text_pair(row: Row, *sides: str) -> Record:
    """Read two plain texts, taking their common beginning as the prompt."""
    both = [as_text(required(row, field), field) for field in sides]
    prompt = implicit_prompt(*both)
    if (field := prompt_field(row)) and not str(row[field]).startswith(prompt[:1] or "\0"):
        raise RowError("this row has a prompt, but the file's other rows have none", field)
    if not prompt.strip():
        raise RowError(
            "there is no prompt, and `chosen` and `rejected` share no beginning that could be one. "
            "Name the prompt's column in data.columns.prompt"
        )
    return Record(prompt, [RawAnswer(whole[len(prompt) :]) for whole in both])


# Two answers and a verdict


@dataclass(frozen=True)
class VerdictReader:
    """A function that reads a row of two answers, and ranks them by its verdict column."""

    fields: tuple[str, str, str]  # the two answers and the verdict
    meanings: Mapping[str, int] | None  # each verdict's sign, or None if verdicts are numbers. Below 0, the first wins
    prompt: Callable[[Row], Prompt] | None

    def __call__(self, row: Row) -> Record:
        first, second, field = self.fields
        if values.is_blank(row.get(field)) and "" not in (self.meanings or ()):
            raise Unvoted
        if self.prompt is None:
            record = two_answers(row, first, second)
        else:
            record = Record(self.prompt(row), [parse_answer(required(row, side), side) for side in (first, second)])
        verdict, meanings = required(row, field), self.meanings
        sign = as_number(verdict, field) if meanings is None else meanings.get(values.normalize_label(verdict))
        if sign is None:
            known = ", ".join(map(repr, meanings or ()))
            raise RowError(f"{describe(verdict)} is none of the verdicts {known}. List it in data.verdicts", field)
        for answer, lost, side in zip(record.answers, (sign > 0, sign < 0), "ab", strict=True):
            answer.rank = int(lost)
            answer.reward = optional_number(row, f"score_{side}")
        return record


# Lists of answers


def ranked_list(row: Row, field: str, answer_key: str) -> Record:
    """Read a list of answers that each have a `rank`, of which the lowest is best."""
    items = answer_items(row, field, answer_key, "rank")
    answers = [parse_answer(item[answer_key], field) for item in items]
    return Record(transcript_prompt(row), rank_by(answers, [as_number(item["rank"], field) for item in items]))


def rated_list(row: Row) -> Record:
    """Read UltraFeedback's `completions`, ranked by the mean of each one's ratings."""
    items = answer_items(row, "completions", "response", "annotations")
    rewards = []
    for number, item in enumerate(items, 1):
        aspects = as_dict(item["annotations"], "completions").values()
        given = [as_dict(aspect, "completions").get("Rating") for aspect in aspects if aspect is not None]
        ratings = [as_number(rating, "completions") for rating in given if rating not in (None, "N/A")]
        if not ratings:
            raise RowError(f"answer {number} has no `Rating` in its annotations", "completions")
        rewards.append(as_number(sum(ratings) / len(ratings), "completions"))
    answers = [parse_answer(item["response"], "completions") for item in items]
    return Record(prompt_of(row, as_turn=True), rank_by_reward(answers, rewards))


def scored_list(row: Row) -> Record:
    """Read `completions` with a parallel list of `scores`, of which the highest is best."""
    answers = [parse_answer(item, "completions") for item in as_list(required(row, "completions"), "completions")]
    scores = [as_number(score, "scores") for score in as_list(required(row, "scores"), "scores")]
    if len(scores) != len(answers) or not answers:
        raise RowError(f"it has {len(scores)} scores for {len(answers)} completions", "scores")
    return Record(prompt_of(row), rank_by_reward(answers, scores))


def rated_answer(row: Row) -> Record:
    """Read a HelpSteer row: one answer with its `helpfulness`. It is ranked once the rows of its prompt are merged."""
    answer = parse_answer(required(row, "response"), "response")
    answer.reward = as_number(required(row, "helpfulness"), "helpfulness")
    return Record(transcript_prompt(row), [answer])


# One answer


def one_answer(row: Row) -> Record:
    """Read a prompt and one answer, from separate columns or from a conversation that ends in the answer."""
    field = first_field(row, ANSWER_FIELDS)
    if field and not (holds_user_turn(row[field]) and not isinstance(row.get("prompt"), list)):
        prompt = prompt_of(row, as_turn=not isinstance(row[field], str))
        record = Record(prompt, [_answer_after(prompt, row[field], field)])
    else:
        field = field or first_field(row, ("conversations", "messages"))
        if field is None:
            field = next((name for name in ANSWER_FIELDS if name in row), "completion")
        *earlier, last = parse_messages(required(row, field), field)
        if last["role"] != "assistant":
            raise RowError(f"it ends with a {last['role']} turn, so there is no answer to learn from", field)
        if not earlier:
            raise RowError("it holds an answer but no prompt before it", field)
        record = Record(earlier, [answer_from_turns([last], field)])
    record.answers[0].ref_logp = values.log_probability(row, "ref_logp")
    return record


def labelled(row: Row) -> Record:
    """Read one answer with its label."""
    record = one_answer(row)
    record.answers[0].label = row.get("label")  # a LabelReader has made it True or False
    return record


def single(row: Row) -> Record:
    """Read one answer for SFT, and raise `RowError` if the row has a label or a rejected answer."""
    if field := first_field(row, ("kto_tag", "label", "rejected", "rejected_response")):
        fix = "Add it to the others, or put them in a file of their own"
        if field in LABEL_FIELDS:
            fix = "To skip the others, set data.format=labelled"
        raise RowError(f"only some rows of the file have it. {fix}", field)
    return one_answer(row)

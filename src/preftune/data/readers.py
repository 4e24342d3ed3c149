"""Readers of the layouts that hold text. Each turns one row into a Record, or raises RowError."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from preftune.data import messages, values
from preftune.data.fields import (
    ANSWER_FIELDS,
    Prompt,
    answer_items,
    first_field,
    label_of,
    marked_prompt,
    preferred,
    prompt_field,
    prompt_of,
)
from preftune.data.messages import conversation, holds_user_turn, reply, reply_of
from preftune.data.records import Record, Reply, Row, RowError, rank_by, rank_by_reward
from preftune.data.values import listed, mapping, need, number, optional_number, show, text

# Pairs


def two_answers(row: Row, first: str, second: str) -> Record:
    """Two answers, with the prompt beside them or at the start of both."""
    one, other = need(row, first), need(row, second)
    if type(one) is str and type(other) is str:
        record = Record(prompt_of(row), [Reply(one), Reply(other)])
    elif holds_user_turn(one) and not isinstance(row.get("prompt"), list):
        return two_conversations(row, first, second)
    else:
        prompt = prompt_of(row, as_turn=True)
        record = Record(prompt, [_after(prompt, one, first), _after(prompt, other, second)])
    last = record.prompt[-1] if isinstance(record.prompt, list) else None
    if last and last["role"] == "assistant" and last["content"] == record.answers[0].text:
        raise RowError(
            f"it ends with the answer in `{first}`, so it may be the prompt or the whole conversation. "
            "Remove its last turn, or name the prompt's column in data.columns.prompt",
            prompt_field(row) or "",
        )
    return record


def _after(prompt: Prompt, value: Any, field: str) -> Reply:
    """An answer, less the copy of the prompt that some files put before it."""
    if not isinstance(value, list):
        return reply(value, field)
    turns = conversation(value, field)
    repeats = len(turns) > len(prompt) and turns[: len(prompt)] == prompt
    return reply_of(turns[len(prompt) :] if repeats else turns, field)


def two_conversations(row: Row, first: str, second: str) -> Record:
    one, other = conversation(need(row, first), first), conversation(need(row, second), second)
    common = 0
    for left, right in zip(one[:-1], other[:-1], strict=False):
        if any(left.get(key) != right.get(key) for key in ("role", "content", "tool_calls")):
            break
        common += 1
    if not any(turn["role"] == "user" for turn in one[:common]):
        raise RowError(f"`{first}` and `{second}` do not begin with the same user turn, so no prompt is shared")
    return Record(one[:common], [reply_of(one[common:], first), reply_of(other[common:], second)])


def pair(row: Row, chosen: str = "chosen", rejected: str = "rejected") -> Record:
    return preferred(two_answers(row, chosen, rejected), row)


def conversation_pair(row: Row, chosen: str, rejected: str) -> Record:
    return preferred(two_conversations(row, chosen, rejected), row)


def openai_pair(row: Row) -> Record:
    request = mapping(need(row, "input"), "input")
    if request.get("messages") is None:
        raise RowError("it has no `messages`", "input")
    answers = [reply(need(row, field), field) for field in ("preferred_output", "non_preferred_output")]
    tools = messages.tools(request.get("tools"), "input")
    return preferred(Record(conversation(request["messages"], "input"), answers, tools=tools), row)


def swift_pair(row: Row) -> Record:
    turns = conversation(need(row, "messages"), "messages")
    asked = max((index for index, turn in enumerate(turns) if turn["role"] == "user"), default=None)
    if asked is None:
        raise RowError("it has no user turn", "messages")
    rejected = reply(need(row, "rejected_response"), "rejected_response")
    return preferred(Record(turns[: asked + 1], [reply_of(turns[asked + 1 :], "messages"), rejected]), row)


def transcript_pair(row: Row) -> Record:
    both = [text(need(row, field), field) for field in ("chosen", "rejected")]
    marker = "\n\nAssistant:"
    cut = both[0][: values.common_length(*both)].rfind(marker) + len(marker)
    if cut < len(marker) or not messages.is_transcript(both[0]):
        raise RowError("`chosen` and `rejected` do not share a start of the form `Human: ... Assistant:`")
    answers = [Reply(whole[cut:].removeprefix(" ")) for whole in both]
    return preferred(Record(messages.transcript_turns(both[0][:cut]), answers), row)


def implicit_text_pair(row: Row) -> Record:
    both = [text(need(row, field), field) for field in ("chosen", "rejected")]
    prompt = both[0][: values.common_length(*both)].removesuffix(" ")
    if (field := prompt_field(row)) and not str(row[field]).startswith(prompt[:1] or "\0"):
        raise RowError("this row has a prompt, but the file's other rows have none", field)
    if not prompt.strip():
        raise RowError(
            "there is no prompt, and `chosen` and `rejected` share no beginning that could be one. "
            "Name the prompt's column in data.columns.prompt"
        )
    return preferred(Record(prompt, [Reply(whole[len(prompt) :]) for whole in both]), row)


# Two answers and a verdict


def judged(
    row: Row,
    fields: tuple[str, str, str],
    meanings: Mapping[str, int] | None,
    prompt: Callable[[Row], Prompt] | None = None,
) -> Record:
    """`meanings` gives each verdict's sign; without them the verdict is a signed number itself."""
    first, second, field = fields
    if prompt is None:
        record = two_answers(row, first, second)
    else:
        record = Record(prompt(row), [reply(need(row, first), first), reply(need(row, second), second)])
    verdict = need(row, field)
    sign = number(verdict, field) if meanings is None else meanings.get(values.verdict_word(verdict))
    if sign is None:
        known = ", ".join(map(repr, meanings or ()))
        raise RowError(f"{show(verdict)} is none of the verdicts {known}. List it in data.verdicts", field)
    for answer, lost, side in zip(record.answers, (sign > 0, sign < 0), "ab", strict=True):
        answer.rank = int(lost)
        answer.reward = optional_number(row, f"score_{side}")
    return record


# Lists of answers


def ranked_list(row: Row, field: str, answer_key: str) -> Record:
    items = answer_items(row, field, answer_key, "rank")
    answers = [reply(item[answer_key], field) for item in items]
    return Record(marked_prompt(row), rank_by(answers, [number(item["rank"], field) for item in items]))


def rated_list(row: Row) -> Record:
    items = answer_items(row, "completions", "response", "annotations")
    rewards = []
    for place, item in enumerate(items, 1):
        aspects = mapping(item["annotations"], "completions").values()
        given = [mapping(aspect, "completions").get("Rating") for aspect in aspects if aspect is not None]
        ratings = [number(rating, "completions") for rating in given if rating not in (None, "N/A")]
        if not ratings:
            raise RowError(f"answer {place} has no `Rating` in its annotations", "completions")
        rewards.append(number(sum(ratings) / len(ratings), "completions"))
    answers = [reply(item["response"], "completions") for item in items]
    return Record(prompt_of(row, as_turn=True), rank_by_reward(answers, rewards))


def scored_list(row: Row) -> Record:
    answers = [reply(item, "completions") for item in listed(need(row, "completions"), "completions")]
    scores = [number(score, "scores") for score in listed(need(row, "scores"), "scores")]
    if len(scores) != len(answers) or not answers:
        raise RowError(f"it has {len(scores)} scores for {len(answers)} completions", "scores")
    return Record(prompt_of(row), rank_by_reward(answers, scores))


def rated_answer(row: Row) -> Record:
    """One of a prompt's answers. It gets its rank once the rows of that prompt are merged."""
    answer = reply(need(row, "response"), "response")
    answer.reward = number(need(row, "helpfulness"), "helpfulness")
    return Record(marked_prompt(row), [answer])


# One answer


def one_answer(row: Row) -> Record:
    field = first_field(row, ANSWER_FIELDS)
    if field and not (holds_user_turn(row[field]) and not isinstance(row.get("prompt"), list)):
        prompt = prompt_of(row, as_turn=not isinstance(row[field], str))
        record = Record(prompt, [_after(prompt, row[field], field)])
    else:
        field = field or first_field(row, ("conversations", "messages"))
        if field is None:
            field = next((name for name in ANSWER_FIELDS if name in row), "completion")
        *earlier, last = conversation(need(row, field), field)
        if last["role"] != "assistant":
            raise RowError(f"it ends with a {last['role']} turn, so there is no answer to learn from", field)
        if not earlier:
            raise RowError("it holds an answer but no prompt before it", field)
        record = Record(earlier, [reply_of([last], field)])
    record.answers[0].ref_logp = values.log_probability(row, "ref_logp")
    return record


def labelled(row: Row) -> Record:
    record = one_answer(row)
    record.answers[0].label = label_of(row)
    return record


def single(row: Row) -> Record:
    if field := first_field(row, ("kto_tag", "label", "rejected", "rejected_response")):
        raise RowError(
            "only some rows of the file have it. Add it to the others, or put them in a file of their own",
            field,
        )
    return one_answer(row)

"""The reader of the canonical form, which `Record.canonical` writes."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

from preftune.data.formats.fields import answer_items, prompt_of
from preftune.data.formats.messages import parse_answer, parse_messages
from preftune.data.formats.records import RawAnswer, Record, rank_by, rank_by_reward
from preftune.data.io.rows import Row, RowError
from preftune.data.io.values import as_label, as_list, as_text, as_token_ids, log_probability, optional_number

NEEDS_RANKS = "every answer needs a `rank`, or every answer a `reward`"


def read_canonical(row: Row) -> Record:
    """Read a row in the canonical layout, or raise `RowError`."""
    items = answer_items(row, "answers")
    answers = [_answer(item) for item in items]
    record = Record(None, answers)
    record.final_token = as_label(row.get("final_token") or False, "final_token")
    if row.get("prompt_ids") is not None:
        record.prompt_ids = as_token_ids(row["prompt_ids"], "prompt_ids")
    # Sampled answers have their text too, and the template then gives the prompt's ids.
    are_sampled = all(one.token_ids and one.text is not None and not (one.scored or one.branches) for one in answers)
    if not are_sampled and any((answer.token_ids is None) != (record.prompt_ids is None) for answer in answers):
        raise RowError("give `prompt_ids` and every answer's `token_ids`, or none of them")
    for answer in answers:
        _check_branches(answer, len(record.prompt_ids or ()))
    if record.prompt_ids is None or row.get("prompt") is not None:
        record.prompt = prompt_of(row)

    ranks = [rank for item in items if (rank := optional_number(item, "rank")) is not None]
    rewards = [answer.reward for answer in answers if answer.reward is not None]
    if any(answer.label is not None for answer in answers):
        if ranks or len(answers) > 1:
            raise RowError("a row with a `label` has one answer and no `rank`", "answers")
    elif len(ranks) == len(answers):
        rank_by(answers, ranks)
    elif not ranks and len(rewards) == len(answers) > 1:
        rank_by_reward(answers, rewards)
    elif len(answers) > 1 and (ranks or rewards):
        raise RowError(NEEDS_RANKS, "answers")
    if record.final_token:
        if [answer.rank for answer in answers if answer.rank != 0] != [1]:
            raise RowError("a final-token row has chosen tokens of rank 0 and one of rank 1", "answers")
        if isinstance(record.prompt, list) or any(answer.turns for answer in answers):
            raise RowError("a final-token row holds text, not messages")
    return record


def _branch(value: Any) -> tuple[int, int]:
    numbers = as_list(value, "branches")
    if list(map(type, numbers)) != [int, int]:
        raise RowError("expected pairs of whole numbers, a start and a depth", "branches")
    return numbers[0], numbers[1]


def _check_branches(answer: RawAnswer, prompt_length: int) -> None:
    for (before, reached), (start, depth) in pairwise([(0, 0), *(answer.branches or ())]):
        if not (before < start < len(answer.token_ids or ()) and -prompt_length < depth <= reached + start - before):
            raise RowError(f"[{start}, {depth}] does not branch off the tokens before it", "branches")


def _answer(item: dict[str, Any]) -> RawAnswer:
    if item.get("messages"):
        answer = parse_answer(item["messages"], "answers")
    elif item.get("tool_calls"):
        answer = parse_answer(
            {"role": "assistant", "content": item.get("text"), "tool_calls": item["tool_calls"]}, "answers"
        )
    elif item.get("text") is not None:
        answer = RawAnswer(as_text(item["text"], "text"))
    elif item.get("token_ids") is not None:
        answer = RawAnswer()
    else:
        raise RowError("an answer has neither `text` nor `token_ids`", "answers")
    if item.get("token_ids") is not None:
        answer.token_ids = as_token_ids(item["token_ids"], "token_ids")
    if item.get("scored") is not None:
        scored = [as_label(flag, "scored") for flag in as_list(item["scored"], "scored")]
        if len(scored) != len(answer.token_ids or ()) or not any(scored):
            raise RowError("expected one flag for each of `token_ids`, at least one of them true", "scored")
        answer.scored = None if all(scored) else scored
    if (own := item.get("own_prompt")) is not None:
        answer.own_prompt = own if isinstance(own, str) else parse_messages(own, "own_prompt")
    if item.get("branches"):
        answer.branches = [_branch(branch) for branch in as_list(item["branches"], "branches")]
    if item.get("ended") is not None:
        answer.ended = as_label(item["ended"], "ended")
    if item.get("label") is not None:
        answer.label = as_label(item["label"], "label")
    answer.reward = optional_number(item, "reward")
    answer.ref_logp = log_probability(item, "ref_logp")
    return answer

"""Checks on one tokenized row: whether a model can score it, whether it fits, and what is unusual in it."""

from __future__ import annotations

from itertools import pairwise

from preftune.data.formats.records import Record
from preftune.data.io.rows import RowError
from preftune.data.io.values import describe
from preftune.data.tokenization.encoder import Encoded


def verify_ids(encoded: Encoded, record: Record, vocab_size: int | None) -> None:
    """Raise RowError unless a model can score these ids."""
    if not encoded.prompt:
        raise RowError("the prompt is empty once tokenized, and the tokenizer has no `bos_token` to put in its place")
    if record.final_token:
        for ids, answer in zip(encoded.answers, record.answers, strict=True):
            if len(ids) != 1:
                candidate = describe(answer.text) if answer.token_ids is None else "a candidate"
                raise RowError(f"{candidate} is {len(ids)} tokens for this tokenizer, and must be exactly one")
        if len({ids[0] for ids in encoded.answers}) < len(encoded.answers):
            raise RowError("two candidates are the same token: a rejected token cannot also be chosen")
    if not all(encoded.answers):
        raise RowError("the chat template renders nothing for an answer")
    if vocab_size is not None and (top := max(max(encoded.prompt), *map(max, encoded.answers))) >= vocab_size:
        raise RowError(
            f"the token id {top} is outside the model's vocabulary of {vocab_size:,}. "
            "The ids or the tokenizer belong to another model"
        )


def check_row(encoded: Encoded, record: Record, max_tokens: int | None, may_truncate: bool) -> dict[str, str]:
    """Return the row's findings, each with any detail. A row that is too long may be truncated in place."""
    if record.answers[0].rank is not None:
        if not any(answer.rank for answer in record.answers):
            return {"tied": ""}
        if encoded.answers.count(encoded.answers[0]) == len(encoded.answers):
            return {"identical": ""}
    found = {}
    if max_tokens is not None and (long := overlong_answers(encoded, max_tokens)):
        detail = long[max(long, key=encoded.longest)]
        kind = _truncate(encoded, record, max_tokens) if may_truncate else "overlong"
        found[kind] = detail
        if kind != "cut":
            return found
    return found | dict.fromkeys(_unusual(encoded, record), "")


def overlong_answers(encoded: Encoded, max_tokens: int | None) -> dict[int, str]:
    """Return, by index, a description of each answer that does not fit in `max_tokens` with its prompt."""
    prompt, lengths = len(encoded.prompt), map(encoded.longest, range(len(encoded.answers)))
    return {
        index: f"it has {prompt + own:,} tokens (prompt {prompt:,}, answer {own:,}), and the limit is {max_tokens:,}"
        for index, own in enumerate(lengths)
        if max_tokens is not None and prompt + own > max_tokens
    }


def _conflicts(encoded: Encoded, record: Record) -> int:
    """Return how many answers equal another of a different rank."""
    ranked = {(tuple(ids), answer.rank) for ids, answer in zip(encoded.answers, record.answers, strict=True)}
    return len(ranked) - len({ids for ids, _ in ranked})


def _fitting(encoded: Encoded, index: int, budget: int) -> int:
    """Return how many of an answer's tokens to keep, so that none lies more than `budget` tokens past the prompt."""
    length = len(encoded.answers[index])
    for (start, depth), (end, _) in pairwise([(0, 0), *encoded.branches.get(index, ()), (length, 0)]):
        if depth + end - start > budget:
            return start + budget - depth
    return length


def _truncate(encoded: Encoded, record: Record, max_tokens: int) -> str:
    """Truncate the answers in place, adding no end token, and return the kind of finding."""
    budget = max_tokens - len(encoded.prompt)
    cuts = [_fitting(encoded, index, budget) for index in range(len(encoded.answers))]
    if budget < 1 or any(
        mask is not None and not any(mask[:cut]) for mask, cut in zip(encoded.scored, cuts, strict=True)
    ):
        return "overlong"
    before = _conflicts(encoded, record)
    for index, (answer, cut) in enumerate(zip(record.answers, cuts, strict=True)):
        if len(encoded.answers[index]) > cut:
            encoded.answers[index] = encoded.answers[index][:cut]
            encoded.branches[index] = [branch for branch in encoded.branches.get(index, ()) if branch[0] < cut]
            mask = encoded.scored[index]
            encoded.scored[index] = None if mask is None or all(mask[:cut]) else mask[:cut]
            answer.ref_logp = None  # it was a sum over the whole answer
    return "identical_after_cut" if _conflicts(encoded, record) > before else "cut"


def _unusual(encoded: Encoded, record: Record) -> list[str]:
    found = []
    prompt, answers = record.prompt, record.answers
    if isinstance(prompt, list):
        chats = [prompt, *([prompt[-1], *answer.messages()] for answer in answers)]
        chats = [prompt] if answers[0].token_ids and prompt[-1]["role"] == "assistant" else chats  # it is continued
        if any(one["role"] == other["role"] != "tool" for chat in chats for one, other in pairwise(chat)):
            found.append("repeated_role")
        if prompt[-1]["role"] == "user" and not prompt[-1]["content"].strip():
            found.append("blank_prompt")
    elif prompt is not None and not prompt.strip():
        found.append("blank_prompt")
    if record.final_token:
        return found
    texts = [answer.text for answer in answers if answer.text is not None and not answer.turns]
    if not all(map(str.strip, texts)):
        found.append("blank")
    if any("\n\nAssistant:" in text or "\n\nHuman:" in text for text in texts):
        found.append("marker_in_answer")
    if len(answers) > 2:
        if len({answer.rank for answer in answers}) < len(answers):
            found.append("partly_tied")
        if _conflicts(encoded, record):
            found.append("repeated_answer")
    elif len(texts) == 2 and (texts[0].startswith(texts[1]) or texts[1].startswith(texts[0])):
        found.append("prefix")
    return found

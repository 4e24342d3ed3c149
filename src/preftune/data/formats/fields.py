"""Reads the fields that many layouts share: the prompt, the label, rewards, tools and the weight."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from preftune.data.formats import calls, messages
from preftune.data.formats.images import IMAGE_FIELDS, settle_images
from preftune.data.formats.marks import settle_marks
from preftune.data.formats.messages import parse_messages, user
from preftune.data.formats.records import MAX_ANSWERS, Message, Record
from preftune.data.formats.tool_results import pair_results
from preftune.data.io import values
from preftune.data.io.rows import Row, RowError
from preftune.data.io.values import as_dict, as_list, as_text, describe, optional_number, required

TEACHER_CONTEXT = "teacher_context"  # text that only a teacher sees, in a row of any layout
PROMPT_FIELDS = ("conversations", "messages", "prompt", "instruction", "question", "input", "context")
ANSWER_FIELDS = ("completion", "response", "output")
LABEL_FIELDS = ("kto_tag", "label", "preference")
_OTHER_MEDIA = ("videos", "video", "audios", "audio")
MEDIA_FIELDS = (*IMAGE_FIELDS, *_OTHER_MEDIA)
REWARD_FIELDS = {
    side: (f"{side}_reward", f"score_{side}", f"{side}_score", f"{side}_rating") for side in ("chosen", "rejected")
}
LOGP_FIELDS = {side: (f"ref_{side}_logps", f"reference_{side}_logps") for side in ("chosen", "rejected")}

Prompt = str | list[Message]


def first_field(row: Row, fields: Sequence[str]) -> str | None:
    """Return the first of `fields` whose value in the row is not None, or None."""
    for field in fields:
        if row.get(field) is not None:
            return field
    return None


def prompt_field(row: Row) -> str | None:
    """Return the name of the field that holds the row's prompt, or None."""
    field = first_field(row, PROMPT_FIELDS)
    # A `context` string is often a passage, and not the question.
    return None if field == "context" and not isinstance(row[field], list) else field


def prompt_of(row: Row, as_turn: bool = False) -> Prompt:
    """Return the row's prompt as messages. A bare `prompt` string stays a string unless `as_turn` is set."""
    field = prompt_field(row)
    if field is None:
        field = next((name for name in PROMPT_FIELDS if name in row and row[name] is None), "prompt")
        raise RowError("it is null" if field in row else "it is missing", field)
    value = row[field]
    if isinstance(value, list | dict) or field in ("conversations", "messages"):
        return parse_messages(value, field)
    said = as_text(value, field)
    if field == "instruction" and row.get("input") is not None:
        said = "\n".join(filter(None, (said, as_text(row["input"], "input"))))
    earlier = _history(row["history"]) if row.get("history") else []
    return said if field == "prompt" and not as_turn and not earlier else [*earlier, user(said)]


def _history(value: Any) -> list[Message]:
    turns: list[Message] = []
    for exchange in as_list(value, "history"):
        if isinstance(exchange, dict):
            turns += parse_messages(exchange, "history")
        elif isinstance(exchange, list | tuple) and len(exchange) == 2:
            asked, answered = (as_text(said, "history") for said in exchange)
            turns += [user(asked), {"role": "assistant", "content": answered}]
        else:
            raise RowError(f"expected [user, assistant] pairs, got {describe(exchange)}", "history")
    return turns


def transcript_prompt(row: Row) -> Prompt:
    """Return the row's prompt as messages, splitting a string that holds an HH or SteerLM transcript into turns."""
    said = row.get("prompt")
    if messages.is_transcript(said):
        return messages.transcript_turns(str(said))
    return messages.steerlm_turns(said) if isinstance(said, str) else prompt_of(row, as_turn=True)


def answer_items(row: Row, field: str, *keys: str) -> list[dict[str, Any]]:
    """Return the list of answer objects in `field`, and raise `RowError` if it is empty or one lacks any of `keys`."""
    items = [as_dict(item, field) for item in as_list(required(row, field), field)]
    if not items:
        raise RowError("it holds no answers", field)
    for number, item in enumerate(items, 1):
        for key in keys:
            if item.get(key) is None:
                raise RowError(f"answer {number} has no `{key}`", field)
    return items


def rank_pair(record: Record, row: Row) -> Record:
    """Rank the first answer above the second, and add their rewards and reference log-probabilities."""
    for rank, (answer, side) in enumerate(zip(record.answers, REWARD_FIELDS, strict=True)):
        answer.rank = rank
        if not row.keys().isdisjoint(REWARD_FIELDS[side]):
            answer.reward = optional_number(row, *REWARD_FIELDS[side])
        if not row.keys().isdisjoint(LOGP_FIELDS[side]):
            answer.ref_logp = values.log_probability(row, *LOGP_FIELDS[side])
    return record


def _lost_column(record: Record, row: Row) -> str | None:
    """Return `system` or `history` if that column's text is missing from the prompt, which had its own."""
    if record.prompt is None:
        return None
    texts = [record.prompt] if isinstance(record.prompt, str) else [turn["content"] for turn in record.prompt]
    texts += [turn["content"] for answer in record.answers for turn in answer.turns or ()]
    system = row.get("system")
    if isinstance(system, str) and system.strip() not in "\n".join(texts):
        return "system"
    try:
        earlier = _history(row["history"]) if row.get("history") else []
    except RowError:  # text, which some layouts take as the prompt
        return None
    return None if {turn["content"] for turn in earlier} <= set(texts) else "history"


def add_common_fields(record: Record, row: Row, version: int) -> Record:
    """Add what any layout may carry beside its prompt and answers, by the rules of `data.version`."""
    strict = version > 1
    if len(record.answers) > MAX_ANSWERS:
        raise RowError(f"it has {len(record.answers):,} answers, and the limit is {MAX_ANSWERS}")
    if not row.keys().isdisjoint(_OTHER_MEDIA):
        for field in _OTHER_MEDIA:
            if values.parse_nested(row.get(field)) not in (None, "", []):
                raise RowError("only text and images can be trained on. Remove this column to use the rest", field)
    settle_marks(record, strict)
    if version > 2:
        pair_results(record)
    if isinstance(row.get("system"), list):  # Anthropic's blocks of text
        row = row | {"system": parse_messages({"role": "system", "content": row["system"]}, "system")[0]["content"]}
    if (system := row.get("system")) is not None and record.prompt is not None and not record.final_token:
        turns = [user(record.prompt)] if isinstance(record.prompt, str) else record.prompt
        if as_text(system, "system").strip() and turns[0]["role"] != "system":
            turns = [{"role": "system", "content": system}, *turns]
        record.prompt = turns
    if not row.keys().isdisjoint(("system", "history")) and (column := _lost_column(record, row)):
        if strict:
            raise RowError("the prompt has its own, and this one differs. Keep one, or rename the column", column)
        record.findings += ("lost_column",)
    settle_images(record, row)
    if "margin" in row:
        try:
            record.margin = optional_number(row, "margin") or 0.0
        except RowError:
            record.margin = math.nan
    if "tools" in row:
        record.tools = record.tools or calls.tools(row["tools"], "tools")
    if record.tools and strict:
        record.tools = list(map(calls.in_chat_form, record.tools))
    if options := row.get("chat_template_kwargs"):
        options = as_dict(options, "chat_template_kwargs")
        record.template_kwargs = values.as_json(options, "chat_template_kwargs")
    if "weight" in row and (weight := optional_number(row, "weight")) is not None:
        if weight < 0:
            raise RowError(f"a weight cannot be negative, got {weight}", "weight")
        record.weight = weight
    elif row.get("weight") == "":
        record.findings += ("blank_weight",)
    if isinstance(record.prompt, str) and (record.tools or any(answer.turns for answer in record.answers)):
        record.prompt = [user(record.prompt)]
    return record

"""Every layout of rows, in the order in which they are tried. A new layout is one more entry."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from preftune.data.formats import text_layouts, token_layouts
from preftune.data.formats.attempts import read_attempt
from preftune.data.formats.canonical import read_canonical
from preftune.data.formats.fields import (
    ANSWER_FIELDS,
    LABEL_FIELDS,
    LOGP_FIELDS,
    PROMPT_FIELDS,
    REWARD_FIELDS,
    first_field,
    prompt_field,
    rank_pair,
    transcript_prompt,
)
from preftune.data.formats.images import IMAGE_FIELDS
from preftune.data.formats.messages import holds_user_turn, is_transcript, user
from preftune.data.formats.records import Record
from preftune.data.formats.text_layouts import VerdictReader, ranked_list, two_answers, two_conversations
from preftune.data.io.rows import Row
from preftune.data.io.values import as_text, parse_nested, required

_ANY_LAYOUT: tuple[str, ...] = (*PROMPT_FIELDS, "history", "system", "tools", "chat_template_kwargs", "weight", "split")
_ANY_LAYOUT += ("margin", *IMAGE_FIELDS)
_PAIR_SCORES = tuple(field for table in (REWARD_FIELDS, LOGP_FIELDS) for side in table.values() for field in side)
_ID_FIELDS = tuple(
    name + ending for name in ("prompt", "chosen", "rejected", "completion") for ending in ("", "_ids", "_input_ids")
)


@dataclass(frozen=True)
class Layout:
    """A format of rows, such as pairs or labelled answers: the fields that identify it, and the function that reads
    it.
    """

    name: str
    about: str
    required: tuple[str, ...]
    read: Callable[[Row], Record]
    optional: tuple[str, ...] = ()
    test: Callable[[Row], object] = lambda row: True
    merges_rows: bool = False  # rows with one prompt become one record, ranked by reward
    warning: str = ""
    has_label: Callable[[Row], bool] = lambda row: False

    def fits(self, row: Row) -> bool:
        """Return whether the row has this layout's required fields and passes its test."""
        return all(row.get(field) is not None for field in self.required) and bool(self.test(row))

    @property
    def fields(self) -> frozenset[str]:
        """Return every field that this layout reads."""
        return frozenset((*self.required, *self.optional, *_ANY_LAYOUT))


def _items_have(field: str, *keys: str) -> Callable[[Row], bool]:
    def test(row: Row) -> bool:
        items = parse_nested(row[field])
        first = items[0] if isinstance(items, list) and items else None
        return isinstance(first, dict) and any(first.get(key) is not None for key in keys)

    return test


def _pair(name: str, about: str, sides: tuple[str, str], read: Callable[..., Record], **options: Any) -> Layout:
    return Layout(name, about, sides, lambda row: rank_pair(read(row, *sides), row), _PAIR_SCORES, **options)


def _ranked(name: str, field: str, answer_key: str, test_key: str) -> Layout:
    read = partial(ranked_list, field=field, answer_key=answer_key)
    return Layout(name, f"ranked {field}, the lowest rank best", (field,), read, test=_items_have(field, test_key))


def _verdict_pair(name: str, verdict: VerdictReader, warning: str = "") -> Layout:
    about = f"two answers judged by `{verdict.fields[2]}`"
    return Layout(name, about, verdict.fields, verdict, ("verdict", "score_a", "score_b"), warning=warning)


def _has_ids(row: Row) -> bool:
    if first_field(row, ("prompt_ids", "prompt_input_ids")):
        return True
    prompt = row.get("prompt")
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], int)


def _is_pair(row: Row) -> bool:
    if prompt_field(row) or not isinstance(row["chosen"], str):
        return True
    return "prompt" in row and not is_transcript(row["chosen"])  # so that a null prompt is reported as null


def _has_one_answer(row: Row) -> bool:
    return bool(first_field(row, (*ANSWER_FIELDS, "conversations", "messages")))


def _has_label(row: Row) -> bool:
    return "kto_tag" in row or "label" in row or isinstance(row.get("preference"), str)


def _is_single(row: Row) -> bool:
    half_a_pair = any(field.startswith(("chosen", "rejected")) for field in row)
    whole = prompt_field(row) or holds_user_turn(row.get("completion"))
    return _has_one_answer(row) and bool(whole) and not half_a_pair


_TABLE = (
    Layout(
        "canonical",
        "a prompt and a list of answers",
        ("answers",),
        read_canonical,
        ("prompt_ids", "final_token"),
        _items_have("answers", "text", "token_ids", "messages", "tool_calls"),
    ),
    Layout(
        "allamo",
        "token ids with shifted targets",
        ("chosen_input_ids", "chosen_target_ids", "rejected_input_ids", "rejected_target_ids"),
        token_layouts.shifted_targets,
        _PAIR_SCORES,
    ),
    Layout(
        "token-ids",
        "a prompt and answers as token ids",
        (),
        token_layouts.token_ids,
        (*_ID_FIELDS, *_PAIR_SCORES, *LABEL_FIELDS, "ref_logp"),
        _has_ids,
        has_label=lambda row: token_layouts.has_completion(row) and any(field in row for field in LABEL_FIELDS),
    ),
    Layout(
        "final-token",
        "chosen and rejected next tokens",
        ("context_with_chat_template", "rejected_decoded"),
        token_layouts.final_token,
        ("chosen_decoded", "multi_chosen_decoded"),
    ),
    _pair(
        "openai",
        "pairs of preferred and non-preferred outputs",
        ("preferred_output", "non_preferred_output"),
        text_layouts.openai_pair,
    ),
    _verdict_pair(
        "shp",
        VerdictReader(
            ("human_ref_a", "human_ref_b", "labels"),
            {"1": -1, "0": 1},
            lambda row: [user(as_text(required(row, "history"), "history"))],
        ),
    ),
    _verdict_pair(
        "pku-saferlhf",
        VerdictReader(("response_0", "response_1", "better_response_id"), {"0": -1, "1": 1}, transcript_prompt),
        warning="`better_response_id` decides, and it can prefer the unsafe answer. "
        "To follow safety, set data.columns.verdict=safer_response_id",
    ),
    _verdict_pair(
        "helpsteer2-preference",
        VerdictReader(("response_1", "response_2", "preference_strength"), None, transcript_prompt),
    ),
    _verdict_pair(
        "helpsteer3", VerdictReader(("response1", "response2", "overall_preference"), None, transcript_prompt)
    ),
    Layout(
        "helpsteer",
        "one answer a row, merged by prompt and ranked by `helpfulness`",
        ("response", "helpfulness"),
        text_layouts.rated_answer,
        merges_rows=True,
    ),
    _pair("conversation-pairs", "two conversations", ("chosen_messages", "rejected_messages"), two_conversations),
    _pair(
        "swift-conversations",
        "two conversations; `messages` is the chosen one",
        ("messages", "rejected_messages"),
        two_conversations,
    ),
    _ranked("nectar", "answers", answer_key="answer", test_key="answer"),
    _ranked("nemo-rl", "completions", answer_key="completion", test_key="rank"),
    Layout(
        "ultrafeedback",
        "completions ranked by their mean rating",
        ("completions",),
        text_layouts.rated_list,
        test=_items_have("completions", "response"),
    ),
    Layout("scored", "completions, the highest score best", ("completions", "scores"), text_layouts.scored_list),
    _pair("response-pairs", "a chosen and a rejected response", ("chosen_response", "rejected_response"), two_answers),
    _pair(
        "swift",
        "a conversation that ends in the chosen answer, and a rejected response",
        ("messages", "rejected_response"),
        text_layouts.swift_pair,
    ),
    _pair(
        "pairs",
        "a prompt with a chosen and a rejected answer",
        ("chosen", "rejected"),
        two_answers,
        test=_is_pair,
    ),
    _pair(
        "hh",
        "two Human/Assistant transcripts",
        ("chosen", "rejected"),
        text_layouts.transcript_pair,
        test=lambda row: is_transcript(row["chosen"]),
    ),
    _pair(
        "implicit-text",
        "two texts whose common beginning is the prompt",
        ("chosen", "rejected"),
        text_layouts.implicit_text_pair,
    ),
    _verdict_pair("verdict", VerdictReader(("first", "second", "verdict"), {}, None)),
    Layout(
        "labelled",
        "one answer with a label",
        (),
        text_layouts.labelled,
        (*ANSWER_FIELDS, *LABEL_FIELDS, "ref_logp"),
        lambda row: _has_one_answer(row) and _has_label(row),
        has_label=lambda row: True,
    ),
    Layout(
        "single",
        "one answer with no label, for the sft objective",
        (),
        text_layouts.single,
        (*ANSWER_FIELDS, "ref_logp"),
        _is_single,
    ),
    Layout(
        "attempts",
        "one attempt at a task, with its reward",
        (),
        read_attempt,
        ("group", "reward", "instructions", *ANSWER_FIELDS),
        lambda row: False,  # data.columns.reward asks for it
    ),
)

LAYOUTS = {layout.name: layout for layout in _TABLE}
FIELDS = frozenset(field for layout in _TABLE for field in layout.fields)

"""The forms in which a chat template takes instructions, thoughts and tool calls, found by trying each."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

from preftune.data.formats.marks import MARK, without_mark
from preftune.data.formats.records import THOUGHT_KEYS, Message

SAMPLE = "Zq7qZ"  # plain letters, which no template escapes
QUESTION: Message = {"role": "user", "content": "\ue001"}
_PART = "part"  # a thought as a part of `content`
_OPENING_TAG = re.compile(r"[<\[][^<>\[\]]+[>\]][^<>\[\]]*\Z")
_CLOSING_TAG = re.compile(r"\s*[<\[][^<>\[\]]+[>\]]\s*")


def sample_call(arguments: Any, **extras: Any) -> Message:
    """Return an assistant turn with one made-up tool call, for probing a template."""
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "look", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call], **extras}


class Dialect:
    """The forms in which one chat template accepts developer messages, thoughts and tool calls."""

    def __init__(self, render: Callable[[list[Message]], str]) -> None:
        """Keep `render` for probing the template.

        It must return an empty string for messages that the template refuses.
        """
        self._render = render
        self._role_is_lost: dict[str, bool] = {}

    def fit(self, turn: Message) -> Message:
        """Return `turn` converted to the forms that the template accepts."""
        if turn["role"] == "developer" and not self._knows_developer:
            turn = {**turn, "role": "system"}
        if MARK in turn:
            turn = without_mark(turn)
        if len(turn) == 2:
            return turn
        turn = dict(turn)
        if "tool_calls" in turn and self._needs_arguments_as_text:
            turn["tool_calls"] = [_with_text_arguments(call) for call in turn["tool_calls"]]
        given = [key for key in THOUGHT_KEYS if turn.get(key) and isinstance(turn[key], str)]
        if given and self._thought_forms and not set(given) & set(self._thought_forms):
            thought = turn.pop(given[0])
            return _with_thought(turn, self._thought_forms[0], thought)
        return turn

    @cached_property
    def thought_tags(self) -> tuple[str, str] | None:
        """Return the text that the template writes before and after a thought, or None if it writes none."""
        for turn in ({"role": "assistant", "content": "Yes."}, self.fit(sample_call({}))):
            bare = self._render([QUESTION, turn])
            before, found, after = self._render([QUESTION, self.fit(turn | {THOUGHT_KEYS[0]: SAMPLE})]).partition(
                SAMPLE
            )
            opening, closing = _OPENING_TAG.search(before), _CLOSING_TAG.match(after)
            if (
                found
                and opening
                and closing
                and bare.startswith(before[: opening.start()])
                and bare.endswith(after[closing.end() :])
            ):
                return opening.group(), closing.group()
        return None

    def loses_role(self, role: str) -> bool:
        """Return whether the template renders this role exactly as it does a user's or an assistant's message."""
        if role not in self._role_is_lost:
            fitted = self.fit({"role": role, "content": ""})["role"]
            self._role_is_lost[role] = role not in ("user", "assistant") and self._passes_for_another(fitted)
        return self._role_is_lost[role]

    def _passes_for_another(self, role: str) -> bool:
        written = self._as_role(role, role == "tool")
        return SAMPLE in written and any(
            written == self._as_role(other, role == "tool") for other in ("user", "assistant")
        )

    def _as_role(self, role: str, after_call: bool) -> str:
        turn = {"role": role, "content": SAMPLE}
        return self._render([QUESTION, self.fit(sample_call({})), turn] if after_call else [turn, QUESTION])

    @cached_property
    def _knows_developer(self) -> bool:
        return SAMPLE in self._as_role("developer", False) and not self._passes_for_another("developer")

    @cached_property
    def _needs_arguments_as_text(self) -> bool:
        as_object = self._render([QUESTION, sample_call({"key": SAMPLE})])
        if SAMPLE in as_object and "{'key'" not in as_object:  # Python's own spelling is not JSON
            return False
        return SAMPLE in self._render([QUESTION, sample_call(json.dumps({"key": SAMPLE}))])

    @cached_property
    def _thought_forms(self) -> list[str]:
        # Some templates write a thought only before a call.
        turns = [{"role": "assistant", "content": "Yes."}, self.fit(sample_call({}))]
        return [
            form
            for form in (*THOUGHT_KEYS, _PART)
            for written in ["".join(self._render([QUESTION, _with_thought(turn, form, SAMPLE)]) for turn in turns)]
            if SAMPLE in written and "'type'" not in written and '"type": "thinking"' not in written
        ]


def _with_thought(turn: Message, form: str, thought: str) -> Message:
    if form != _PART:
        return {**turn, form: thought}
    return {**turn, "content": [{"type": "thinking", "thinking": thought}, {"type": "text", "text": turn["content"]}]}


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": arguments}}

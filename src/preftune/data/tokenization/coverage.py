"""Finds text of a row that the chat template leaves out, with no knowledge of any one template."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from preftune.data.formats.records import IMAGE, THOUGHT_KEYS, Message, Record
from preftune.data.io.rows import RowError
from preftune.data.tokenization.chat_template import ChatTemplate

_THINK_TAG = re.compile(r"(</?think>)")
_STAND_IN = re.compile(r"Zq(\d+)qZ")
_MOST_SHAPES = 1024
Swap = Callable[[str, bool], str]  # takes a text, and whether it is a thought


class Coverage:
    """A detector of text that a chat template drops.

    It first looks for the row's own text in the rendering. A short text can match by coincidence, so it also renders a
    chat of the same shape, with a unique word for each text.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._by_shape: dict[Any, set[str]] = {}

    def findings(self, chat: list[Message], first: int, whole: str, record: Record) -> set[str]:
        """Return the kinds of loss in `whole`, the rendering of `chat`, whose answer begins at the turn `first`."""
        found, cursor = set(), 0
        shape: list[Any] = [first, bool(record.tools), repr(record.template_kwargs)]
        for index, turn in enumerate(chat):
            pieces = _pieces(turn)
            shape.append((*turn, turn["role"], len(turn.get("tool_calls", ())), *(kind for _, kind in pieces)))
            for text, is_thought in pieces:
                # A text that is missing is searched for in the whole chat, so each kind of loss is found only once.
                if (if_lost := _finding(index >= first, is_thought)) in found:
                    continue
                if (at := _find(text.strip(), whole, cursor)) < 0:
                    found.add(if_lost)
                cursor = max(cursor, at)
        key = tuple(shape)
        if key not in self._by_shape:
            if len(self._by_shape) == _MOST_SHAPES:
                self._by_shape.clear()
            self._by_shape[key] = self._lost_in_shape(chat, first, record)
        return found | self._by_shape[key]

    def lost_from(self, prompt: list[Message], opening: str) -> set[str]:
        """Return the kinds of loss in a prompt's rendering, by looking for its own text only."""
        pieces = (piece for turn in prompt for piece in _pieces(turn))
        return {_finding(False, is_thought) for text, is_thought in pieces if _find(text.strip(), opening, 0) < 0}

    def _lost_in_shape(self, chat: list[Message], first: int, record: Record) -> set[str]:
        if_lost: list[str] = []

        def numbered(in_answer: bool) -> Swap:
            def swap(text: str, is_thought: bool) -> str:
                if_lost.append(_finding(in_answer, is_thought))
                return f"Zq{len(if_lost) - 1}qZ"

            return swap

        stand_in = [_swapped(turn, numbered(index >= first)) for index, turn in enumerate(chat)]
        found = {"lost_role" for turn in chat if self._template.dialect.loses_role(turn["role"])}
        with suppress(RowError):  # a template that needs the real text is left to the first check
            written = set(map(int, _STAND_IN.findall(self._template.render(stand_in, record))))
            found |= {finding for number, finding in enumerate(if_lost) if number not in written}
        return found


def _finding(in_answer: bool, is_thought: bool) -> str:
    return "lost_text" if in_answer else "lost_thought" if is_thought else "lost_prompt"


def _find(text: str, whole: str, cursor: int) -> int:
    at = whole.find(text, cursor)  # nearly always close by, which keeps a long chat linear
    if at < 0:  # it was moved, or written as JSON
        spellings = (text, json.dumps(text, ensure_ascii=False)[1:-1], json.dumps(text)[1:-1])
        return 0 if any(spelling in whole for spelling in spellings) else -1
    return at


def _pieces(turn: Message) -> list[tuple[str, bool]]:
    """Return each text of a turn, and whether it is a thought."""
    if IMAGE in turn["content"]:
        return [(text, False) for text in turn["content"].split(IMAGE) if text.strip()]
    if len(turn) == 2 and "think>" not in turn["content"]:
        return [(turn["content"], False)] if turn["content"].strip() else []
    pieces = []

    def collect(text: str, is_thought: bool) -> str:
        pieces.append((text, is_thought))
        return text

    _swapped(turn, collect)
    return pieces


def _swapped(turn: Message, swap: Swap) -> Message:
    """Return `turn` with `swap` applied to each of its texts. A tool call's arguments become its swapped name."""
    turn = dict(turn)
    for key in THOUGHT_KEYS:
        if isinstance(turn.get(key), str) and turn[key].strip():
            turn[key] = swap(turn[key], True)
    parts = _THINK_TAG.split(turn["content"])
    for at in range(0, len(parts), 2):
        if parts[at].strip():
            parts[at] = swap(parts[at], turn["role"] == "assistant" and parts[at + 1 : at + 2] == ["</think>"])
    turn["content"] = "".join(parts)
    if "tool_calls" in turn:
        turn["tool_calls"] = [
            {**call, "function": {**call["function"], "arguments": {"key": swap(call["function"]["name"], False)}}}
            for call in turn["tool_calls"]
        ]
    return turn

"""Builds the texts in which a chat's turns are scored, for templates that rewrite earlier turns as the chat grows.

Each text is kept as an edit of the one before, and each turn is rendered with its neighbours only. So time and memory
grow with the text that is trained on, and not with the square of the number of turns.
"""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import NamedTuple

from preftune.data.formats.records import Message
from preftune.data.io.rows import RowError
from preftune.data.io.values import common_prefix_length
from preftune.data.tokenization.spans import Span

ScoredText = tuple[str, list[Span]]
_SLACK = 8  # messages that a window may hold beyond those it needs. Moving it costs one more rendering
_CHECK_GROWTH = 4  # the whole chat is rendered each time it has grown this many times longer


class Branch(NamedTuple):
    """A text stored as an edit: the first `kept` characters of the previous branch, followed by `text`.

    `spans` are offsets into the full text.
    """

    kept: int
    text: str
    spans: list[Span]


class EditedText:
    """A long text whose end is read and replaced without copying the rest."""

    def __init__(self) -> None:
        self._buffer, self.length = io.StringIO(newline=""), 0

    def between(self, start: int, end: int) -> str:
        """Return the characters from `start` to `end`."""
        self._buffer.seek(start)
        return self._buffer.read(end - start)

    def since(self, start: int) -> str:
        """Return the characters from `start` to the end."""
        return self.between(start, self.length)

    def replace_from(self, start: int, text: str) -> None:
        """Replace everything from `start` on with `text`."""
        self._buffer.seek(start)
        self._buffer.write(text)
        self.length = start + len(text)


class Branches:
    """A builder of an answer's branches, turn by turn.

    A turn that only appends to the previous text joins its branch.
    """

    def __init__(self) -> None:
        self.text = EditedText()
        self._done: list[Branch] = []
        self._kept, self._spans = 0, list[Span]()

    def add(self, kept: int, text: str, spans: list[Span]) -> None:
        """Add a turn whose text is the first `kept` characters of the previous one, followed by `text`."""
        if kept < self.text.length:
            self._done.append(self._latest())
            self._kept, self._spans = kept, []
        self.text.replace_from(kept, text)
        self._spans += spans

    def add_whole(self, whole: str, spans: list[Span]) -> None:
        """Add a turn, given the full text of the chat up to its end."""
        kept = min(common_prefix_length(self.text.since(0), whole), spans[0][0])
        self.add(kept, whole[kept:], spans)

    def finished(self) -> list[Branch]:
        """Return all the branches, including the one in progress."""
        return [*self._done, self._latest()]

    def _latest(self) -> Branch:
        return Branch(self._kept, self.text.since(self._kept), self._spans)


def branches_by_windows(
    chat: list[Message], indices: list[int], last_turn: Callable[[list[Message]], ScoredText]
) -> Branches | None:
    """Return the branches of the assistant's turns at `indices`, or None if the template needs the whole chat.

    `last_turn` renders a chat and locates its last turn. It is given a window: the chat's opening, through the first
    question, and its latest messages. The edit that a turn makes to the window's text is applied to the full text. Any
    mistake stays in the full text, so comparing it with a few full renderings, including the last, detects a template
    that this does not suit.
    """
    asked = next((index for index, turn in enumerate(chat) if turn["role"] == "user"), 0)
    opening = next((index for index in range(asked, len(chat)) if chat[index]["role"] == "assistant"), 0)
    branches, start, before, checked = Branches(), opening, "", 1
    try:
        for previous, index in zip([0, *indices], indices, strict=False):
            needed = _window_start(chat, opening, previous, index)
            if not start <= needed <= start + _SLACK:
                start = needed
                before, _ = last_turn(chat[:opening] + chat[start : previous + 1])
            text, spans = last_turn(chat[:opening] + chat[start : index + 1] if start > opening else chat[: index + 1])
            same = min(common_prefix_length(before, text), spans[0][0])
            shift = branches.text.length - len(before)
            if same + shift < 0 or branches.text.since(same + shift) != before[same:]:
                return None
            spans = [(first + shift, last + shift) for first, last in spans]
            branches.add(same + shift, text[same:], spans)
            before = text
            if start > opening and (index >= _CHECK_GROWTH * checked or index == indices[-1]):
                checked = index
                if last_turn(chat[: index + 1]) != (branches.text.since(0), spans):
                    return None
    except RowError:  # rendering the whole chat says what is wrong, if anything is
        return None
    return branches


def _window_start(chat: list[Message], opening: int, previous: int, index: int) -> int:
    """Return the index of the assistant turn where a window must begin to show every change from `previous` to `index`.

    Templates rewrite the turns since the last question, once there is a final answer or a new question.
    """
    ends_calls = "tool_calls" in chat[previous] and "tool_calls" not in chat[index]
    start, needs_question = previous - 1, ends_calls or any(turn["role"] == "user" for turn in chat[previous:index])
    while start > opening and (needs_question or chat[start]["role"] != "assistant"):
        needs_question &= chat[start]["role"] != "user"
        start -= 1
    return max(start, opening)

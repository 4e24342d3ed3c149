"""Handles control tokens: ends answers with one, and keeps those typed inside a message as plain text."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from preftune.core.errors import InputError
from preftune.data.formats.records import Message
from preftune.data.tokenization.tokenizer import BREAK

_THOUGHT_TAG = re.compile("think", re.IGNORECASE)


def any_of(texts: Iterable[str]) -> str:
    """Return a regular expression that matches any of these texts, trying the longest first."""
    return "|".join(map(re.escape, sorted(set(texts), key=lambda text: (-len(text), text)))) or "(?!)"


def control_tokens(tokenizer: Any, written: str = "") -> list[str]:
    """Return the special tokens, and the other added tokens that occur in `written`.

    DeepSeek's turn markers are not special.
    """
    added = getattr(tokenizer, "added_tokens_decoder", {}).values()
    found = {
        token.content for token in added if token.special or (token.content in written and token.content[0] in "<[")
    }
    return sorted(token for token in found.union(tokenizer.all_special_tokens) if len(token.strip()) > 1)


class Endings:
    """The tokens on which a model stops, and the rules for ending an answer with one."""

    def __init__(
        self, tokenizer: Any, stop_tokens: Sequence[int], ending: str, following: str, end_of_turn: str
    ) -> None:
        """Choose the stop tokens.

        The template writes `ending` after a last answer, and `following` if another turn follows.
        """
        added = getattr(tokenizer, "added_tokens_decoder", {})
        eos = [tokenizer.eos_token] if tokenizer.eos_token else []
        listed = [added[index].content for index in stop_tokens if index in added]
        # Where the model's own list is not known, the template's end of turn is taken to be on it.
        self.stops = tuple(listed or [*eos, *filter(None, [end_of_turn])])
        preferred = [*(stop for stop in self.stops if following.lstrip().startswith(stop)), *eos, *self.stops]
        self._closer = next((token for token in preferred if token in self.stops), "")
        self._ending = ending if any(stop in ending for stop in self.stops) else None
        self._typed = (*self.stops, *eos, *filter(None, [end_of_turn]))

    def is_closed(self, text: str) -> bool:
        """Return whether `text` ends with a stop token, or with a template ending that holds one."""
        return text.rstrip().endswith(self.stops) or (self._ending is not None and text.endswith(self._ending))

    def missing(self, text: str) -> str:
        """Return the stop token to append to `text`, or an empty string if it already ends with one."""
        if not self._closer:
            raise InputError("the tokenizer has no end token to close answers with. Set its `eos_token`.")
        return "" if self.is_closed(text) else self._closer

    def split_off(self, said: str) -> tuple[str, str]:
        """Split `said` into its text and any end tokens typed at its end."""
        end = len(said)
        while True:
            stop = end
            while stop and said[stop - 1].isspace():
                stop -= 1
            token = next((token for token in self._typed if said.endswith(token, 0, stop)), None)
            if token is None:
                return said[:end], said[end:]
            end = stop - len(token)


class Guard:
    """An escaper that breaks up control tokens typed in a row's text, so that they are encoded as plain text."""

    def __init__(
        self, tokens: Collection[str], within_answers: Collection[str] = (), of_tools: Guard | None = None
    ) -> None:
        """Escape `tokens`, except that an assistant may write thought tags and those in `within_answers`.

        `of_tools` is a different guard to use for tool results.
        """
        self._of_tools = of_tools or self
        of_turns = [token for token in tokens if token not in within_answers and not _THOUGHT_TAG.search(token)]
        self._patterns = {False: re.compile(any_of(tokens)), True: re.compile(any_of(of_turns))}

    def finds(self, text: str, by_assistant: bool) -> bool:
        """Return whether `text` holds a control token that would be escaped."""
        return bool(self._patterns[by_assistant].search(text))

    def begins(self, text: str) -> bool:
        """Return whether `text` begins with a control token."""
        return bool(self._patterns[False].match(text))

    def turns(self, turns: list[Message]) -> list[Message]:
        """Return the messages with their control tokens escaped, according to each one's role."""
        return [
            self._of_tools.value(turn) if turn["role"] == "tool" else self.value(turn, turn["role"] == "assistant")
            for turn in turns
        ]

    def value(self, value: Any, by_assistant: bool = False) -> Any:
        """Return a string, list or dict with `BREAK` inserted into each control token in it."""
        if isinstance(value, str):
            pattern, pieces, start = self._patterns[by_assistant], [], 0
            while found := pattern.search(value, start):
                pieces.append(value[start : found.start() + 1])
                start = found.start() + 1
            return BREAK.join([*pieces, value[start:]]) if pieces else value
        if isinstance(value, dict):
            return {self.value(key, by_assistant): self.value(item, by_assistant) for key, item in value.items()}
        return [self.value(item, by_assistant) for item in value] if isinstance(value, list) else value

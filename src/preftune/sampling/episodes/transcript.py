"""An episode's tokens. The model's own are never decoded and encoded again.

The chat template is given a stand-in for each of the model's turns, and the model's tokens then take its place in
what the template wrote. So each turn has the context that the template gives it, also where that rewrites history.
"""

from __future__ import annotations

import secrets
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress

from preftune.data.formats.records import Message, Record
from preftune.data.io.rows import RowError
from preftune.data.io.values import common_prefix_length
from preftune.data.tokenization.chat_template import THINK_TAGS
from preftune.sampling.episodes.calls import Call
from preftune.sampling.episodes.turn_format import TurnFormat, assistant

_STAND_IN = f"Zq{secrets.token_hex(6)}"  # which no tool's output can know


class Transcript:
    """Keeps an episode's exact tokens as its turns are added. `context` is what the model's next turn follows."""

    def __init__(self, form: TurnFormat, prompt: list[Message], record: Record) -> None:
        """Render the opening messages, in which control tokens must already have been made harmless."""
        self._form, self._record, self._chat = form, record, list(prompt)
        # For each stand-in, what the template may write, the fullest first, and the tokens that take its place.
        self._turns: list[list[tuple[str, list[int]]]] = []
        self._encoded: dict[str, list[int]] = {}
        self.text = form.template.render(prompt, record, open_turn=True)
        self.opening = self.context = self._sequence = self._ids(self.text, first=True)
        self.token_ids: list[int] = []
        self.scored: list[bool] = []
        self.branches: list[tuple[int, int]] = []

    def add_tokens(self, tokens: list[int]) -> None:
        """Store the model's turn, with the environment's tokens before it, so that an episode ends on the model's."""
        shared = common_prefix_length(self._sequence, self.context)
        if shared < len(self._sequence):
            if not shared:
                raise RowError("the chat template begins the chat differently for two of its turns")
            self.branches.append((len(self.token_ids), shared))
        self.token_ids += self.context[shared:] + tokens
        self.scored += [False] * (len(self.context) - shared) + [True] * len(tokens)
        self._sequence = self.context + tokens

    def go_on(self, tokens: list[int], calls: Sequence[Call], replies: list[Message]) -> int:
        """Build the next context from the model's `tokens` and the `replies`, and return the replies' token count."""
        form = self._form
        has_stop_token = tokens[-1] in form.stops  # after a stop text, the template ends the turn
        self._chat += [self._stand_in(tokens[: len(tokens) - has_stop_token], calls), *form.guard.value(replies)]
        self.text = text = form.template.render(self._chat, self._record, open_turn=True)
        context: list[int] = []
        start = 0
        for turn in self._turns:
            for written, own in turn:
                if (found := text.find(written, start)) >= 0:
                    context += self._ids(text[start:found], first=not start) + own
                    start = found + len(written)
                    break
        tail = self._ids(text[start:], first=not start)
        self.context = context + tail
        return len(tail) - has_stop_token  # its first is the stop token

    def _stand_in(self, tokens: list[int], calls: Sequence[Call]) -> Message:
        form, record, mark = self._form, self._record, f"{_STAND_IN}n{len(self._turns)}n"
        bare = assistant("", [one._replace(arguments={"key": mark}) for one in calls]) if calls else assistant(mark)
        text = form.decode(tokens)
        thought = form.split(text, self.text)[0]
        written = form.without_thought(bare, record)
        self._turns.append(forms := [(written, self._after(tokens, thought) if thought else tokens)])
        if mark not in written:
            raise RowError("the chat template does not write the model's turns")
        inline = f"{mark}t".join(form.template.thought_tags or THINK_TAGS) + bare["content"]
        for turn in [bare | {"reasoning_content": f"{mark}t"}, bare | {"content": inline}] if bool(thought) else []:
            with suppress(RowError):
                if f"{mark}t" in (written := form.written(turn, record)):
                    forms.insert(0, (written, tokens))
                    return turn
        return bare

    def _after(self, tokens: list[int], thought: str) -> list[int]:
        """Return those of a turn's tokens that follow its thought."""
        decode = self._form.decode
        cut = bisect_left(range(len(tokens) + 1), len(thought), key=lambda count: len(decode(tokens[:count])))
        # One token may hold the thought's last space and the first word after it.
        joined = decode(tokens[:cut])[len(thought) :]
        return (self._form.batch.continuation(joined) if joined else []) + tokens[cut:]

    def _ids(self, text: str, first: bool) -> list[int]:
        if _STAND_IN in text:
            raise RowError("the chat template writes an earlier turn of the model's in a form that is not known")
        if text not in self._encoded:
            batch = self._form.batch
            self._encoded[text] = batch.encode([text])[0] if first else batch.continuation(text)
        return self._encoded[text]

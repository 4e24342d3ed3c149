"""An episode's tokens. The model's own are never decoded and encoded again.

The chat template is given a stand-in for each of the model's turns, and the model's tokens then take its place in
what the template wrote. So each turn has the context that the template gives it, also where that rewrites history.
"""

from __future__ import annotations

import re
import secrets
from bisect import bisect_left
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

from preftune.data.formats.records import Message, Record
from preftune.data.io.rows import RowError
from preftune.data.io.values import common_prefix_length
from preftune.data.tokenization.chat_template import THINK_TAGS, ChatTemplate
from preftune.data.tokenization.dialect import QUESTION
from preftune.data.tokenization.markers import Guard, any_of
from preftune.data.tokenization.tokenizer import BatchTokenizer
from preftune.sampling.episodes.calls import MALFORMED, SEVERAL, Call, CallFormat, call_of

_STAND_IN = f"Zq{secrets.token_hex(6)}"  # which no tool's output can know


class Turn(NamedTuple):
    """One of the model's, as read."""

    thought: str
    text: str
    calls: list[Call]


class TurnFormat:
    """How one model writes its turns."""

    def __init__(self, tokenizer: Any, template: ChatTemplate, stops: Collection[int]) -> None:
        self.tokenizer, self.template, self.batch = tokenizer, template, BatchTokenizer(tokenizer)
        self.decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        self._stop = re.compile(any_of(self.decode([token]) for token in stops))
        self.stops, self.tags = stops, [tag.strip() for tag in template.thought_tags or THINK_TAGS]
        self.guard = Guard(template.all_markers)
        self.prompt_guard = Guard(template.control_tokens, set(template.call_tokens), self.guard)

    def written(self, turn: Message, record: Record) -> str:
        """`turn` as the model would write it after the generation prompt, up to its stop token."""
        opening = self.template.render([QUESTION], record, open_turn=True)
        whole = self.template.render([QUESTION, turn], record)
        question = whole.rfind(QUESTION["content"])
        opening, whole = opening[opening.rfind(QUESTION["content"]) :], whole[question:]
        shared = whole[: common_prefix_length(opening, whole)]
        text = whole[len(shared if shared == opening else re.sub(r"<[^<>]*\Z", "", shared)) :]
        stop = self._stop.search(text, max(text.rfind("Zq"), 0))
        return text[: stop.start()] if stop else text.rstrip()

    def without_thought(self, turn: Message, record: Record) -> str:
        _, end, rest = (text := self.written(turn, record)).partition(self.tags[1])
        return rest.lstrip() if end else text

    @cached_property
    def _calls(self) -> CallFormat | None:
        def write(calls: Sequence[Call]) -> str:
            with suppress(RowError):
                return self.without_thought(assistant("", calls), Record(None, []))
            return ""

        with suppress(ValueError, LookupError):
            return CallFormat(write)
        return None

    @property
    def reads_calls(self) -> bool:
        return bool(getattr(self.tokenizer, "response_template", None) or self._calls)

    def read(self, text: str, stop: str, opening: str, tools: list[dict[str, Any]]) -> Turn:
        """`text` and `stop` are what the model wrote after `opening`."""
        thought, body = self.split(text, opening)
        thought = thought.replace(self.tags[0], "").replace(self.tags[1], "").strip()
        schemas = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in tools}

        def types(name: str, key: str) -> Any:
            return schemas.get(name, {}).get("properties", {}).get(key, {}).get("type")

        said, calls = self._calls.read(body, types) if tools and self._calls else (body, [])
        if getattr(self.tokenizer, "response_template", None):
            try:
                parsed = self.tokenizer.parse_response(text + stop, prefix=opening, tools=tools or None)
                found = [(one.get("function", one), one.get("id")) for one in parsed.get("tool_calls") or ()]
                own = [call_of(one.get("name"), one.get("arguments", {}), key) for one, key in found]
            except Exception:  # it raises whatever the malformed text leads to
                own, parsed = [MALFORMED] * max(len(calls), 1), {"content": said}
            said, calls = str(parsed.get("content") or ""), (own or [MALFORMED] * len(calls)) * bool(tools)
        if len(calls) > 1 and self._calls and not self._calls.takes_several:
            calls = [SEVERAL]
        return Turn(thought, said.strip() if calls or thought else said, calls)

    def split(self, text: str, opening: str) -> tuple[str, str]:
        """A turn's thought with its tags, and the rest."""
        (begin, end), channel = self.tags, self._channel
        if end in text and (text.lstrip().startswith(begin) or opening.rstrip().endswith(begin)):
            body = text.partition(end)[2].lstrip()
        else:
            body = text[text.rfind(channel) :] if channel and channel in text else text
        return text[: len(text) - len(body)], body.removeprefix(channel)

    @cached_property
    def _channel(self) -> str:
        """What a plain answer begins with, where thoughts have a channel of their own."""
        return self.without_thought(assistant(_STAND_IN), Record(None, [])).partition(_STAND_IN)[0].strip()


def assistant(content: str, calls: Sequence[Call] = ()) -> Message:
    listed = [
        {"id": one.id or f"call{n:05d}", "type": "function", "function": {"name": one.name, "arguments": one.arguments}}
        for n, one in enumerate(calls)
    ]
    return {"role": "assistant", "content": content} | ({"tool_calls": listed} if listed else {})


class Transcript:
    """`context` is what the model's next turn follows."""

    def __init__(self, form: TurnFormat, prompt: list[Message], record: Record) -> None:
        """`prompt` is already guarded."""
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
        """The model's turn. The environment's tokens before it are stored only now, so none ends the episode."""
        shared = common_prefix_length(self._sequence, self.context)
        if shared < len(self._sequence):
            if not shared:
                raise RowError("the chat template begins the chat differently for two of its turns")
            self.branches.append((len(self.token_ids), shared))
        self.token_ids += self.context[shared:] + tokens
        self.scored += [False] * (len(self.context) - shared) + [True] * len(tokens)
        self._sequence = self.context + tokens

    def go_on(self, tokens: list[int], calls: Sequence[Call], replies: list[Message]) -> int:
        """After the model's `tokens` and the `replies` to them. Returns how many tokens the replies took."""
        form = self._form
        self._chat += [self._stand_in(tokens[:-1], calls), *form.guard.value(replies)]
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
        return len(tail) - 1  # its first is the stop token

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
        for turn in [bare | {"reasoning_content": f"{mark}t"}, bare | {"content": inline}] * bool(thought):
            with suppress(RowError):
                if f"{mark}t" in (written := form.written(turn, record)):
                    forms.insert(0, (written, tokens))
                    return turn
        return bare

    def _after(self, tokens: list[int], thought: str) -> list[int]:
        """The tokens that follow a thought."""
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

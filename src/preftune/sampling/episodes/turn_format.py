"""How one model writes its turns, and how a turn is read back: its thought, its text and its tool calls."""

from __future__ import annotations

import re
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
from preftune.sampling.episodes.call_formats import CallFormat, learn_format
from preftune.sampling.episodes.calls import MALFORMED, SEVERAL, Call, call_of
from preftune.sampling.thinking import ThoughtSplitter

Tools = list[dict[str, Any]]  # their JSON schemas


class Turn(NamedTuple):
    """One of the model's turns, parsed into its text and its tool calls."""

    thought: str
    text: str
    calls: list[Call]


class TurnFormat:
    """Parses and writes turns in a model's own format.

    The tokenizer's `response_template` reads the calls if there is one. Otherwise they are read in the form that the
    chat template writes.
    """

    def __init__(self, tokenizer: Any, template: ChatTemplate, stops: Collection[int]) -> None:
        self.tokenizer, self.template, self.batch = tokenizer, template, BatchTokenizer(tokenizer)
        self.decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        self._stop = re.compile(any_of(self.decode([token]) for token in stops))
        self.stops, self.splitter = stops, ThoughtSplitter(tokenizer, template, stops)
        self.guard = Guard(template.all_markers)
        self.prompt_guard = Guard(template.control_tokens, set(template.call_tokens), self.guard)
        self.response_template: dict[str, Any] | None = getattr(tokenizer, "response_template", None)

    def rendered(self, turn: Message, record: Record) -> tuple[str, str, str]:
        """Return a generation prompt, `turn` as the model would write it after that, and the stop token."""
        prompt = self.template.render([QUESTION], record, open_turn=True)
        whole = self.template.render([QUESTION, turn], record)
        opening, whole = prompt[prompt.rfind(QUESTION["content"]) :], whole[whole.rfind(QUESTION["content"]) :]
        shared = whole[: common_prefix_length(opening, whole)]
        text = whole[len(shared if shared == opening else re.sub(r"<[^<>]*\Z", "", shared)) :]
        stop = self._stop.search(text, max(text.rfind("Zq"), 0))
        return (prompt, text[: stop.start()], stop.group()) if stop else (prompt, text.rstrip(), "")

    def written(self, turn: Message, record: Record) -> str:
        """Return `turn` as the model would write it after the generation prompt, up to its stop token."""
        return self.rendered(turn, record)[1]

    def without_thought(self, turn: Message, record: Record) -> str:
        """Render a turn that has no thought, and remove the empty thought that some templates add."""
        text = self.written(turn, record)
        begin, end = (tag.strip() for tag in self.template.thought_tags or THINK_TAGS)
        before, closed, rest = text.partition(end)
        return rest.lstrip() if closed and before.strip() in ("", begin) else text

    @cached_property
    def call_format(self) -> CallFormat | None:
        """Work out the format of tool calls from the chat template, or return None if it has none."""

        def write(calls: Sequence[Call]) -> str:
            with suppress(RowError):
                return self.without_thought(assistant("", calls), Record(None, []))
            return ""

        with suppress(ValueError, LookupError):
            return learn_format(write)
        return None

    @property
    def stops_between_calls(self) -> bool:
        """Return whether a stop token follows each call, so that the model cannot write two in a turn."""
        return bool(self.call_format and self._stop.search(self.call_format.pieces.between))

    def read(self, text: str, stop: str, opening: str, tools: Tools) -> Turn:
        """Read `text` and `stop`, which the model wrote after `opening`. Without `tools`, it holds no calls."""
        thought, body = self.split(text, opening)
        parameters = {
            one["function"]["name"]: one["function"].get("parameters", {}).get("properties", {}) for one in tools
        }
        said, calls = self.call_format.read(body, parameters) if tools and self.call_format else (body, [])
        if self.response_template:
            try:
                parsed = self.tokenizer.parse_response(
                    text + stop, self.response_template, prefix=opening, tools=tools or None
                )
                found = [(one.get("function", one), one.get("id")) for one in parsed.get("tool_calls") or ()]
                own = [call_of(one.get("name"), one.get("arguments", {}), key) for one, key in found]
            except Exception:  # it raises whatever the malformed text leads to
                own, parsed = [] if calls else [MALFORMED], {"content": said}
            # What only the template's own form reads is no call to a server. But it may still name its tool.
            unread = [one._replace(arguments=None) for one in calls]
            said, calls = str(parsed.get("content") or ""), (own or unread) if tools else []
        if len(calls) > 1 and self.call_format and not self.call_format.takes_several:
            calls = [SEVERAL]
        thought, said = self.splitter.without_tags(thought).strip(), self.splitter.without_channels(said)
        return Turn(thought, said.strip() if calls or thought else said, calls)

    def split(self, text: str, opening: str) -> tuple[str, str]:
        """Return a turn's thought with its tags, and the rest, which is spelt as a turn without a thought is."""
        for begin, end in self.splitter.tags.items():
            if end in text and (text.lstrip().startswith(begin) or opening.rstrip().endswith(begin)):
                body = text.partition(end)[2].lstrip().removeprefix(self.splitter.next_message)
                return text[: len(text) - len(body)], body
        return "", text


def assistant(content: str, calls: Sequence[Call] = ()) -> Message:
    """Return an assistant message with this text and these tool calls."""
    listed = [
        {"id": one.id or f"call{n:05d}", "type": "function", "function": {"name": one.name, "arguments": one.arguments}}
        for n, one in enumerate(calls)
    ]
    return {"role": "assistant", "content": content} | ({"tool_calls": listed} if listed else {})

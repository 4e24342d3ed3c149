"""A record's prompt and answers as the text that the model reads, with what was lost or changed on the way."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from preftune.data.formats.marks import MARK
from preftune.data.formats.records import THOUGHT_KEYS, Message, RawAnswer, Record
from preftune.data.tokenization.chat_template import SAMPLE_ANSWER, ChatTemplate
from preftune.data.tokenization.coverage import Coverage
from preftune.data.tokenization.markers import Endings, Guard
from preftune.data.tokenization.spans import Span, assistant_spans

_THOUGHT_END = re.compile(r"(</\w+>|<\w+\|>|\[/\w+\])\s*\Z")


@dataclass(slots=True)
class ChatText:
    opening: str  # the prompt, with the generation prompt
    wholes: list[str]  # the prompt with each answer
    findings: set[str]
    closers: list[str] = field(default_factory=list)  # the stop token that was added to each, if any
    spans: list[list[Span]] | None = None  # what to score in each, unless that is all after the prompt


class ChatWriter:
    def __init__(self, tokenizer: Any, template: ChatTemplate, stop_tokens: Sequence[int]) -> None:
        self._template = template
        self._coverage = Coverage(template)
        self.endings = Endings(tokenizer, stop_tokens, template.ending, template.following, template.end_of_turn)
        self.guard = Guard(template.control_tokens, set(template.call_tokens) - set(self.endings.stops))

    def turns(self, answer: RawAnswer) -> list[Message]:
        """The answer's messages, without any end token that closes its text, since one is added."""
        *earlier, last = turns = answer.messages()
        said, typed = self.endings.split_off(last["content"])
        return [*earlier, {**last, "content": said}] if typed else turns

    def write(self, given: list[Message], record: Record, may_move_answers: bool) -> ChatText:
        template, guard = self._template, self.guard
        typed = (given, [self.turns(answer) for answer in record.answers], record.tools, record.template_kwargs)
        prompt, answers = guard.turns(given), list(map(guard.turns, typed[1]))
        if record.tools or record.template_kwargs:
            record = replace(
                record, tools=guard.value(record.tools), template_kwargs=guard.value(record.template_kwargs)
            )
        chats = [prompt + turns for turns in answers]
        text = ChatText(
            template.render(prompt, record, open_turn=True), [template.render(c, record) for c in chats], set()
        )
        if typed != (prompt, answers, record.tools, record.template_kwargs):
            text.findings.add("typed_marker")
        for chat, whole in zip(chats, text.wholes, strict=True):
            text.findings |= self._coverage.findings(chat, len(prompt), whole, record)
        if record.tools and not all(tool["function"]["name"] in text.opening for tool in record.tools):
            text.findings.add("lost_tools")

        is_regular = max(map(len, answers)) == 1  # each answer is one turn after an unchanged prompt
        if not all(whole.startswith(text.opening) for whole in text.wholes):
            moved = is_regular and may_move_answers and self._move_after_empty_thought(text, prompt, answers, record)
            if not moved:
                keeps_history = self._keeps_history(text, prompt, record)
                text.findings.add("other_opening" if keeps_history else "rewritten")
                is_regular &= keeps_history
        if not is_regular:
            text.spans = [
                self._scored_spans(chat, len(prompt), whole, record, text.findings)
                for chat, whole in zip(chats, text.wholes, strict=True)
            ]
        self._close(text, chats)
        return text

    def _keeps_history(self, text: ChatText, prompt: list[Message], record: Record) -> bool:
        history = self._template.render(prompt, record)
        return all(whole.startswith(history) for whole in text.wholes)

    def _move_after_empty_thought(
        self, text: ChatText, prompt: list[Message], answers: list[list[Message]], record: Record
    ) -> bool:
        """Where the generation prompt ends in an empty thought that a finished turn lacks, answers follow it."""
        lead, _, _ = self._template.render([*prompt, SAMPLE_ANSWER], record).rpartition(SAMPLE_ANSWER["content"])
        has_thought = any(
            "</think>" in turn["content"] or any(map(turn.get, THOUGHT_KEYS)) for turns in answers for turn in turns
        )
        if has_thought or not lead or not all(whole.startswith(lead) for whole in (text.opening, *text.wholes)):
            return False
        if not _THOUGHT_END.search(text.opening, len(lead)):
            return False
        text.wholes = [text.opening + whole[len(lead) :] for whole in text.wholes]
        return True

    def _scored_spans(
        self, chat: list[Message], first: int, whole: str, record: Record, findings: set[str]
    ) -> list[Span]:
        spans = []
        for index, (start, end) in assistant_spans(self._template, chat, first, whole, record).items():
            if chat[index].get(MARK) == 0:
                continue
            if index < len(chat) - 1 and not self.endings.is_closed(whole[start:end]):
                # The model may stop on the next turn's marker.
                stop = next((stop for stop in self.endings.stops if whole.startswith(stop, end)), "")
                end += len(stop)
                findings.update([] if stop else ["no_stop"])
            spans.append((start, end))
        return spans

    def _close(self, text: ChatText, chats: list[list[Message]]) -> None:
        for place, (chat, whole) in enumerate(zip(chats, text.wholes, strict=True)):
            is_scored = chat[-1]["role"] == "assistant" and chat[-1].get(MARK) != 0
            closer = self.endings.missing(whole) if is_scored else ""
            text.closers.append(closer)
            if closer:
                text.findings.add("stop_added")
                text.wholes[place] += closer
                if text.spans:
                    text.spans[place][-1] = text.spans[place][-1][0], len(whole + closer)

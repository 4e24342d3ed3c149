"""Renders a record's prompt and answers as the text that the model reads, and notes what the template lost or
changed.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from preftune.data.formats.marks import MARK, is_scored
from preftune.data.formats.records import THOUGHT_KEYS, Message, RawAnswer, Record
from preftune.data.io.rows import RowError
from preftune.data.io.values import common_prefix_length
from preftune.data.tokenization.branches import Branch, Branches, ScoredText, branches_by_windows
from preftune.data.tokenization.chat_template import SAMPLE_ANSWER, THINK_TAGS, ChatTemplate
from preftune.data.tokenization.coverage import Coverage
from preftune.data.tokenization.dialect import QUESTION
from preftune.data.tokenization.markers import Endings, Guard
from preftune.data.tokenization.spans import Span, assistant_spans
from preftune.data.tokenization.thoughts import with_thought

_THOUGHT_END = re.compile(r"(</\w+>|<\w+\|>|\[/\w+\])\s*\Z")
MAX_TURNS = 512  # scored turns of one answer, where each needs the chat before it rendered again
_FEW_TURNS = 64


@dataclass(slots=True)
class ChatText:
    """The rendered text of a prompt and its answers, with the audit's findings about it."""

    opening: str  # the prompt, with the generation prompt
    wholes: list[str]  # the prompt with each answer
    findings: set[str]
    closers: list[str] = field(default_factory=list)  # the stop token that was added to each, if any
    spans: list[list[Span]] | None = None  # what to score in each, unless that is all after the prompt
    branches: list[list[Branch]] | None = None  # what follows each whole, where the template rewrites history


def split_prefill(prompt: list[Message]) -> tuple[list[Message], str]:
    """Split a prompt into its history and its prefill: the text of a final assistant turn, or an empty string."""
    return (prompt[:-1], prompt[-1]["content"]) if prompt[-1]["role"] == "assistant" else (prompt, "")


class ChatWriter:
    """A renderer of prompts and answers that escapes typed control tokens and ends each answer with a stop token."""

    def __init__(
        self, tokenizer: Any, template: ChatTemplate, stop_tokens: Sequence[int], by_turn: bool, in_windows: bool
    ) -> None:
        """Set up rendering with `template`.

        With `by_turn`, each turn is rendered as the model sees and writes it at inference. Otherwise the template
        renders whole chats. With `in_windows`, a long chat's turns are rendered with their neighbours only, where that
        gives the same text.
        """
        self.template, self._by_turn, self._in_windows = template, by_turn, in_windows
        self._coverage = Coverage(template)
        self.endings = Endings(tokenizer, stop_tokens, template.ending, template.following, template.end_of_turn)
        of_tools = Guard(template.all_markers) if by_turn else None
        self.guard = Guard(template.control_tokens, set(template.call_tokens) - set(self.endings.stops), of_tools)

    def turns(self, answer: RawAnswer) -> list[Message]:
        """Return the answer's messages, without any end token typed at the end of its text, since one is added."""
        *earlier, last = turns = answer.messages()
        said, typed = self.endings.split_off(last["content"])
        return [*earlier, {**last, "content": said}] if typed else turns

    def opening(self, given: list[Message], record: Record) -> tuple[str, list[str]]:
        """Return the text that an answer is sampled after, and the audit's findings about it."""
        typed = given, record.tools, record.template_kwargs
        guarded = self.guard.turns(given), self.guard.value(record.tools), self.guard.value(record.template_kwargs)
        history, start = split_prefill(guarded[0])
        text = self.template.render(
            history, replace(record, tools=guarded[1], template_kwargs=guarded[2]), open_turn=True
        )
        findings = self._coverage.lost_from(history, text) | ({"typed_marker"} if typed != guarded else set())
        if record.tools and not all(tool["function"]["name"] in text for tool in record.tools):
            findings.add("lost_tools")
        return text + start, sorted(findings)

    def write(self, given: list[Message], record: Record, may_move_answers: bool) -> ChatText:
        """Render the prompt `given` with each of the record's answers.

        With `may_move_answers`, an answer may be attached to the generation prompt where the template renders a
        finished turn differently.
        """
        guard = self.guard
        typed = (given, [self.turns(answer) for answer in record.answers], record.tools, record.template_kwargs)
        prompt, answers = guard.turns(given), list(map(guard.turns, typed[1]))
        if record.tools or record.template_kwargs:
            record = replace(
                record, tools=guard.value(record.tools), template_kwargs=guard.value(record.template_kwargs)
            )
        if self._by_turn and (max(map(len, answers)) > 1 or any(MARK in turn for turn in prompt)):
            text = self._turn_by_turn(prompt, answers, record, may_move_answers)
        else:
            text = self._chats(prompt, answers, record, may_move_answers)
        if typed != (prompt, answers, record.tools, record.template_kwargs):
            text.findings.add("typed_marker")
        return text

    def _turn_by_turn(
        self, prompt: list[Message], answers: list[list[Message]], record: Record, may_move_answers: bool
    ) -> ChatText:
        """Render each scored turn after its own history, starting a new branch where the template rewrites earlier
        text.
        """
        findings: set[str] = set()

        def last_turn(chat: list[Message]) -> ScoredText:
            text = self._chats(chat[:-1], [chat[-1:]], record, may_move_answers)
            findings.update(text.findings)
            (whole,) = text.wholes
            return whole, text.spans[0] if text.spans else [(common_prefix_length(text.opening, whole), len(whole))]

        found = []
        for turns in answers:
            chat = prompt + turns
            indices = [index for index in range(len(prompt), len(chat)) if is_scored(chat[index])]
            earlier = [index for index, turn in enumerate(prompt) if is_scored(turn, default=0)]
            branches = Branches()
            if len(indices) > _FEW_TURNS and self._only_appends(chat, indices, record):
                with suppress(RowError):  # then each turn is rendered, which says what is wrong, if anything is
                    text = self._chats(prompt, [turns], record, may_move_answers)
                    if text.spans and text.findings.isdisjoint(("lost_text", "stop_added", "rewritten")):
                        findings |= text.findings
                        branches.add_whole(text.wholes[0], text.spans[0])
                        indices = []
            if indices and self._in_windows and not record.images:
                before = set(findings)
                if windowed := branches_by_windows(chat, indices, last_turn):
                    branches, indices = windowed, []
                else:
                    findings &= before
            if len(indices) + len(earlier) > MAX_TURNS:
                raise RowError(
                    f"an answer has {len(indices) + len(earlier):,} assistant turns. This chat template rewrites "
                    f"earlier turns, and the limit is then {MAX_TURNS}. Split the conversation"
                )
            # The prompt's turns go latest first, so that each shares its beginning with the branch before it.
            for index in (*indices, *reversed(earlier)):
                branches.add_whole(*last_turn(chat[: index + 1]))
            found.append(branches.finished())
        wholes, spans = [own[0].text for own in found], [own[0].spans for own in found]
        return ChatText("", wholes, findings, spans=spans, branches=[own[1:] for own in found])

    def _only_appends(self, chat: list[Message], indices: list[int], record: Record) -> bool:
        """Return whether the template leaves earlier text unchanged, judging by the first and last eight scored
        turns.
        """
        render = partial(self.template.render, record=record)
        whole = render(chat)
        return all(
            whole.startswith(render(chat[:index], open_turn=True)) and whole.startswith(render(chat[: index + 1]))
            for index in indices[:8] + indices[-8:]
        )

    def _chats(
        self, prompt: list[Message], answers: list[list[Message]], record: Record, may_move_answers: bool
    ) -> ChatText:
        template = self.template
        chats = [prompt + turns for turns in answers]
        text = ChatText(
            template.render(prompt, record, open_turn=True), [template.render(c, record) for c in chats], set()
        )
        opens_thought = text.opening.rstrip().endswith((template.thought_tags or THINK_TAGS)[0].strip())
        for index, chat in enumerate(chats):
            found = self._coverage.findings(chat, len(prompt), text.wholes[index], record)
            is_one_turn = self._by_turn and len(chat) == len(prompt) + 1
            if is_one_turn and "lost_text" in found and not may_move_answers:
                raise RowError("the chat template drops a part of an answer. Remove it, or set data.template")
            skips_thought = may_move_answers and opens_thought and not text.wholes[index].startswith(text.opening)
            if is_one_turn and ("lost_text" in found or skips_thought):
                text.wholes[index] = with_thought(template, self._coverage, prompt, chat[-1], text.opening, record)
                found = found - {"lost_text"} | {"kept_text"}
            text.findings |= found
        if record.tools and not all(tool["function"]["name"] in text.opening for tool in record.tools):
            text.findings.add("lost_tools")

        is_regular = max(map(len, answers)) == 1  # each answer is one turn after an unchanged prompt
        if not all(whole.startswith(text.opening) for whole in text.wholes):
            moved = is_regular and may_move_answers and self._move_after_empty_thought(text, prompt, answers, record)
            if not moved:
                keeps_history = self._keeps_history(text, prompt, record)
                may_join = is_regular and may_move_answers and self._by_turn and not keeps_history
                if not (may_join and self._join_to_opening(text, prompt, answers, record)):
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
        history = self.template.render(prompt, record)
        return all(whole.startswith(history) for whole in text.wholes)

    def _join_to_opening(
        self, text: ChatText, prompt: list[Message], answers: list[list[Message]], record: Record
    ) -> bool:
        """Attach the answers to the generation prompt, for a template that renders an answered prompt differently.

        Return whether that was possible.
        """
        alone = replace(record, tools=None, images=())
        try:
            opening = self.template.render([QUESTION], alone, open_turn=True)
            wholes = [self.template.render([QUESTION, *turns], alone) for turns in answers]
        except RowError:
            return False
        if not all(whole.startswith(opening) for whole in wholes):
            return False
        text.wholes = [
            given if given.startswith(text.opening) else text.opening + whole[len(opening) :]
            for given, whole in zip(text.wholes, wholes, strict=True)
        ]
        text.findings.discard("lost_prompt")
        text.findings |= self._coverage.lost_from(prompt, text.opening)
        return True

    def _move_after_empty_thought(
        self, text: ChatText, prompt: list[Message], answers: list[list[Message]], record: Record
    ) -> bool:
        """Attach the answers after an empty thought that the generation prompt has and a finished turn lacks.

        Return whether that was done.
        """
        lead, _, _ = self.template.render([*prompt, SAMPLE_ANSWER], record).rpartition(SAMPLE_ANSWER["content"])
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
        for index, (start, end) in assistant_spans(self.template, chat, first, whole, record).items():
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
        for index, (chat, whole) in enumerate(zip(chats, text.wholes, strict=True)):
            closer = self.endings.missing(whole) if is_scored(chat[-1]) else ""
            text.closers.append(closer)
            if closer:
                text.findings.add("stop_added")
                text.wholes[index] += closer
                if text.spans:
                    text.spans[index][-1] = text.spans[index][-1][0], len(whole + closer)

"""Splits a thinking model's answer into its thought and its final answer."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from preftune.data.formats.records import Message, Record
from preftune.data.io.rows import RowError
from preftune.data.io.values import common_prefix_length
from preftune.data.tokenization.chat_template import SAMPLE_ANSWER, THINK_TAGS, ChatTemplate
from preftune.data.tokenization.dialect import QUESTION, SAMPLE
from preftune.data.tokenization.markers import any_of, control_tokens

_PLAIN_TAGS = {THINK_TAGS[0].strip(): THINK_TAGS[1].strip()}
_TAG = re.compile(r"[<\[][^<>\[\]]+[>\]]")
_NAMES_A_THOUGHT = re.compile(r"think|thought|^<channel\|>$", re.IGNORECASE)
# How the spelling of a closing token becomes that of its opening token.
_TO_OPENING = ("/", ""), ("end", "begin"), ("END", "START"), ("<channel|>", "<|channel>")
PROMPT_TAIL = 2048  # tokens in which to look for a thought that the prompt has begun


@dataclass(frozen=True)
class SplitAnswer:
    """An answer, split into its thought and its final answer."""

    thought: str
    final_answer: str  # the whole answer if it has no thought, and empty if it stops inside one
    in_thought: bool  # whether it stops before its thought closes


def split_text(text: str, tags: Mapping[str, str] = _PLAIN_TAGS, awaited: str | None = None) -> SplitAnswer:
    """Split `text` at `tags`, which map each opening tag to its closing tag.

    `awaited` is the closing tag of a thought that began before `text`.
    """
    opening, thoughts, said = re.compile(any_of(tags)), list[str](), list[str]()
    while True:
        if awaited is not None:
            thought, closed, text = text.partition(awaited)
            thoughts.append(opening.sub("", thought).strip())
            if not closed:
                return SplitAnswer("\n\n".join(filter(None, thoughts)), "", True)
        if (found := opening.search(text)) is None:
            break
        said.append(text[: found.start()])
        text, awaited = text[found.end() :], tags[found.group()]
    answer = "".join([*said, text])
    return SplitAnswer("\n\n".join(filter(None, thoughts)), answer.strip() if thoughts else answer, False)


def split_without_prompt(text: str) -> SplitAnswer:
    """Split an answer whose prompt a server rendered. A lone `</think>` closes a thought that the prompt opened."""
    ((opening, closing),) = _PLAIN_TAGS.items()
    before, closed, _ = text.partition(closing)
    return split_text(text, awaited=closing if closed and opening not in before else None)


class ThoughtSplitter:
    """Splits answers at the end of their thought, which plain `<think>` tags or the model's own may mark."""

    def __init__(self, tokenizer: Any, template: ChatTemplate | str | None = None, stops: Collection[int] = ()) -> None:
        """Work out the model's thought tags. `template` replaces the tokenizer's, and `stops` end an answer."""
        self._tokenizer = tokenizer
        self._own_tags = dict(_vocabulary_tags(tokenizer))
        self._turn_start = ""  # what the template writes between a question and the answer, without thought tags
        self._answer_leads: list[str] = []  # what it writes before a final answer, such as the name of a channel
        self.next_message = ""  # what it writes after a thought that is a message of its own
        markers = control_tokens(tokenizer)
        if template or tokenizer.chat_template:
            chat = template if isinstance(template, ChatTemplate) else ChatTemplate(tokenizer, template)
            markers = chat.control_tokens
            with suppress(RowError):  # it refuses a plain question, and so says nothing about thoughts
                self._learn_from(chat)
        self.tags = _PLAIN_TAGS | self._own_tags
        structure = "".join([*self.tags, *self.tags.values(), *self._answer_leads])
        in_structure = [marker for marker in markers if marker in structure]
        self._stops = set(stops)
        self._dropped = set(tokenizer.convert_tokens_to_ids([one for one in markers if one not in in_structure]))
        self._leftovers = re.compile(any_of([*self._answer_leads, *filter(None, [self.next_message]), *in_structure]))

    def split(self, prompt_ids: Sequence[int], token_ids: Sequence[int]) -> SplitAnswer:
        """Split the answer `token_ids` to the prompt `prompt_ids`. Neither part has stop or other special tokens."""
        ids = [int(token) for token in token_ids]
        if ids and ids[-1] in self._stops:
            ids.pop()
        text = self._decode([token for token in ids if token not in self._dropped])
        parts = split_text(text, self.tags, self.awaited_tag(prompt_ids))
        is_cut_in_lead = any(lead.startswith(parts.final_answer.strip()) for lead in self._answer_leads)
        answer = "" if is_cut_in_lead else self._leftovers.sub("", self.without_channels(parts.final_answer))
        return SplitAnswer(self.without_tags(parts.thought), answer, parts.in_thought)

    def without_tags(self, thought: str) -> str:
        """Return the text of a thought that was cut out with its tags."""
        return self._leftovers.sub("", re.sub(any_of([*self.tags, *self.tags.values()]), "", thought))

    def without_channels(self, text: str) -> str:
        """Return `text` without the names of channels, where the template writes a turn as messages in channels."""
        return self._leftovers.sub("", text.lstrip()) if self._answer_leads else text

    def awaited_tag(self, prompt_ids: Sequence[int]) -> str | None:
        """Return the closing tag of a thought that the prompt leaves open, or None."""
        tail = self._decode(prompt_ids[-PROMPT_TAIL:])
        # A question may mention a tag. So one counts only at the prompt's end, or at the start of the model's turn.
        turn = tail.rpartition(self._turn_start)[2].lstrip() if self._turn_start and self._turn_start in tail else ""
        for opening, closing in self.tags.items():
            if tail.rstrip().endswith(opening) or (turn.startswith(opening) and closing not in turn):
                return closing
        return None

    def expects_thought(self, prompt_ids: Sequence[int]) -> bool:
        """Return whether the model has thought tags, and the prompt has not already closed the thought."""
        if self.awaited_tag(prompt_ids):
            return True
        tail = self._decode(prompt_ids[-PROMPT_TAIL:]).rstrip()
        return bool(self._own_tags) and not tail.endswith(tuple(self.tags.values()))

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode([int(token) for token in ids if token >= 0]))  # the others are images

    def _learn_from(self, chat: ChatTemplate) -> None:
        def after_question(*turns: Message) -> str:
            text = chat.render([QUESTION, *turns], Record(None, []), open_turn=not turns)
            return str(text.rpartition(QUESTION["content"])[2])

        if chat.thought_tags:
            self._own_tags[chat.thought_tags[0].strip()] = chat.thought_tags[1].strip()
        prompt = after_question()
        bare = after_question(SAMPLE_ANSWER).partition(SAMPLE_ANSWER["content"])[0]
        before, has_thought, after = after_question(SAMPLE_ANSWER | {"reasoning_content": SAMPLE}).partition(SAMPLE)
        between = after.partition(SAMPLE_ANSWER["content"])[0]
        if has_thought and (closing := _TAG.search(between)):
            opening = before[common_prefix_length(prompt, before) :].strip()
            if opening and not chat.thought_tags:  # the thought has a channel of its own, as in gpt-oss
                self._own_tags[opening] = closing.group()
            if lead := between[closing.end() :].strip():
                channel = bare[common_prefix_length(prompt, bare) :].strip()
                self._answer_leads += filter(None, [lead, channel])
                self.next_message = lead.removesuffix(channel).rstrip()
        tags = _PLAIN_TAGS | self._own_tags
        at_the_end = rf"(?:\s*(?:{any_of([*tags, *tags.values()])}))*\s*\Z"
        self._turn_start = re.sub(at_the_end, "", prompt).strip()


def _vocabulary_tags(tokenizer: Any) -> Iterator[tuple[str, str]]:
    """Yield the pairs of added tokens that open and close a thought."""
    added = tokenizer.get_added_vocab()
    for closing in filter(_NAMES_A_THOUGHT.search, added):
        for old, new in _TO_OPENING:
            if old in closing and (opening := closing.replace(old, new)) in added:
                yield opening, closing

"""From records to token ids. Each is rendered to text, tokenized in a batch, and split into prompt and answers."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import Any

from preftune.core.errors import InputError
from preftune.data.config import DataConfig
from preftune.data.formats.messages import user
from preftune.data.formats.records import Message, RawAnswer, Record
from preftune.data.io.rows import RowError
from preftune.data.io.values import common_prefix_length
from preftune.data.tokenization.chat_template import ChatTemplate, custom_template
from preftune.data.tokenization.tokenizer import BatchTokenizer

Ids = list[int]
_THINK_TAG = re.compile(r"</?think>")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


@dataclass(slots=True)
class Encoded:
    prompt: Ids
    answers: list[Ids]
    scored: list[list[bool] | None]  # for each answer, which tokens count in the loss; None for all


@dataclass(slots=True)
class Rendered:
    """The texts to encode for one record, and how their ids become its prompt and answers."""

    mode: str  # a key of audit.findings.TEMPLATE_MODES
    texts: list[str]
    finish: Callable[[list[Ids]], Encoded]
    findings: list[str] = field(default_factory=list)


class CharacterEncoder:
    """Used when there is no tokenizer, so that rows can still be measured and compared."""

    unit = "characters"

    def digest(self) -> list[Any]:
        return []

    def render(self, record: Record) -> Rendered:
        if record.prompt_ids is not None:
            return _given_ids(record)
        texts = [
            _plain_text(record.prompt or ""),
            *(_plain_text(answer.turns or answer.text or "") for answer in record.answers),
        ]
        return Rendered("no_tokenizer", texts, lambda ids: Encoded(ids[0], ids[1:], [None] * (len(ids) - 1)))

    def encode(self, texts: list[str]) -> list[Ids]:
        return [list(map(ord, text)) for text in texts]


def _plain_text(value: str | list[Message]) -> str:
    if isinstance(value, str):
        return value
    extras = ("tool_calls", *_REASONING_KEYS)
    return "\n".join(
        turn["content"] + "".join(json.dumps(turn[key]) for key in extras if key in turn) for turn in value
    )


def _given_ids(record: Record) -> Rendered:
    answers = [answer.token_ids or [] for answer in record.answers]
    encoded = Encoded(record.prompt_ids or [], answers, [answer.scored for answer in record.answers])
    return Rendered("ids", [], lambda ids: encoded)


class TokenEncoder:
    unit = "tokens"

    def __init__(self, tokenizer: Any, config: DataConfig) -> None:
        self._tokenizer = tokenizer
        self._batch_tokenizer = BatchTokenizer(tokenizer)
        self._custom = custom_template(config)
        self._setting = "chat" if self._custom is not None else config.template
        self._source = None if self._setting == "none" else self._custom or getattr(tokenizer, "chat_template", None)
        if self._setting == "chat" and not self._source:
            problem = "the file is empty" if self._custom is not None else "the tokenizer has no chat template"
            raise InputError(f"data.template={config.template}: {problem}. Name a Jinja file, or use none.")
        self._end_text: str = tokenizer.eos_token or ""
        self._sanitizes = bool(getattr(tokenizer, "sanitize_control_tokens", False))
        self._tail_ids = lru_cache(1024)(lambda tail: self.encode([tail])[0])

    def digest(self) -> list[Any]:
        return [self._batch_tokenizer.digest(), self._setting, self._source]

    def encode(self, texts: list[str]) -> list[Ids]:
        return self._batch_tokenizer.encode(texts)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer, self._custom)

    def render(self, record: Record) -> Rendered:
        prompt = record.prompt
        if record.prompt_ids is not None or prompt is None:
            return _given_ids(record)
        if isinstance(prompt, str):
            if record.final_token:
                return Rendered("final_token", [prompt], partial(self._final_token, record))
            if not self._source:
                return self._plain("text", prompt, record)
            if self._setting == "auto" and self._template.markers.search(prompt):
                return self._plain("templated", prompt, record)
            return self._chat("wrapped", [user(prompt)], record)
        if self._source:
            return self._chat("chat", prompt, record)
        if self._setting != "none":
            raise InputError(
                "the rows are conversations, and the tokenizer has no chat template. Set data.template to a "
                "Jinja file, or to none to train on the turns' bare text."
            )
        if record.tools or any("tool_calls" in turn for turn in prompt) or any(a.turns for a in record.answers):
            raise RowError("tools, and answers of more than one text, need a chat template. Set data.template")
        return self._plain("joined", "".join(f"{turn['content']}\n\n" for turn in prompt), record)

    def _final_token(self, record: Record, ids: list[Ids]) -> Encoded:
        answers = [self._batch_tokenizer.continuation(answer.text or "") for answer in record.answers]
        return Encoded(ids[0], answers, [None] * len(answers))

    def _plain(self, mode: str, prompt: str, record: Record) -> Rendered:
        eos, end_text = self._batch_tokenizer.eos, self._end_text
        if eos is None:
            raise InputError("the tokenizer has no end token to close answers with. Set its `eos_token`.")
        end_of_turn = self._template.end_of_turn if mode == "templated" else ""
        texts, endings = [prompt], []
        for answer in record.answers:
            text = answer.text or ""
            while end_text and text.rstrip().endswith(end_text * 2):
                text = text.rstrip().removesuffix(end_text)
            texts.append(prompt + text)
            endings.append([] if text.rstrip().endswith((end_text, end_of_turn or end_text)) else [eos])

        def finish(ids: list[Ids]) -> Encoded:
            start = self._batch_tokenizer.start
            start = [] if ids[0][: len(start)] == start else start
            wholes = [start + whole + ending for whole, ending in zip(ids[1:], endings, strict=True)]
            return self._split(start + ids[0], wholes)

        return Rendered(mode, texts, finish)

    def _chat(self, mode: str, prompt: list[Message], record: Record) -> Rendered:
        template = self._template
        opening = template.render(prompt, record, open_turn=True)
        chats = [prompt + self._turns(answer) for answer in record.answers]
        wholes = [template.render(chat, record) for chat in chats]
        keeps_prompt = all(whole.startswith(opening) for whole in wholes)
        findings = []
        for chat, whole in zip(chats, wholes, strict=True):
            if _drops_text(chat[len(prompt) :], whole[len(opening) :] if keeps_prompt else whole):
                findings = ["lost_text"]
        if record.tools and not all(tool["function"]["name"] in opening for tool in record.tools):
            findings.append("lost_tools")

        is_regular = max(map(len, chats)) == len(prompt) + 1  # each answer is one turn after an unchanged prompt
        if is_regular and not keeps_prompt:
            # The generation prompt may open a <think> block that an answer lacks. That does not count as a rewrite.
            history = template.render(prompt, record)
            is_regular = all(whole.startswith(history) for whole in wholes)
            findings += [] if is_regular else ["rewritten"]
        if self._sanitizes:
            if not is_regular:
                raise RowError("with `sanitize_control_tokens`, an answer must be one turn after an unchanged prompt")
            # Only the tokenizer's own call can encode the control tokens inside a message as ordinary text.
            start = template.render(prompt, record, open_turn=True, tokenize=True)
            encoded = self._split(start, [template.render(chat, record, tokenize=True) for chat in chats])
            return Rendered(mode, [], lambda ids: encoded, findings)
        if not is_regular:
            spans = [
                template.assistant_spans(chat, len(prompt), whole, record)
                for chat, whole in zip(chats, wholes, strict=True)
            ]
            texts = [
                text
                for whole, found in zip(wholes, spans, strict=True)
                for text in (whole, *(whole[:edge] for span in found for edge in span))
            ]
            return Rendered(mode, texts, partial(self._masked, [len(found) for found in spans]), findings)

        # No token spans a special token, so the prompt up to its last special token is encoded only once.
        cut = self._batch_tokenizer.last_boundary(opening) if keeps_prompt else 0
        if not cut:
            return Rendered(mode, [opening, *wholes], lambda ids: self._split(ids[0], ids[1:]), findings)
        texts = [opening, *(whole[cut:] for whole in wholes)]
        return Rendered(mode, texts, partial(self._from_tail, opening[cut:], wholes), findings)

    def _turns(self, answer: RawAnswer) -> list[Message]:
        """The answer's messages, without any end token that closes its text, since the template adds one."""
        turns = answer.messages()
        end_of_turn, end_text = self._template.end_of_turn, self._end_text
        endings = (end_of_turn or end_text, end_text or end_of_turn)
        said = turns[-1]["content"]
        while end_of_turn and said.rstrip().endswith(endings):
            said = said.rstrip().removesuffix(endings[0]).removesuffix(endings[1])
            turns = [*turns[:-1], {**turns[-1], "content": said}]
        return turns

    def _from_tail(self, tail: str, wholes: list[str], ids: list[Ids]) -> Encoded:
        """`ids` holds the prompt, then each answer with `tail`, the end of the prompt, before it."""
        opening, lead = ids[0], self._tail_ids(tail)
        if opening[-len(lead) :] != lead:
            return self._split(opening, self.encode(wholes))
        kept = min(common_prefix_length(lead, answer) for answer in ids[1:])
        answers = [answer[kept:] for answer in ids[1:]]
        return self._with_begin_token(opening[: len(opening) - len(lead) + kept], answers, [None] * len(answers))

    def _split(self, opening: Ids, wholes: list[Ids]) -> Encoded:
        """End the prompt at the first token where any prompt-plus-answer differs from the prompt alone."""
        kept = min(common_prefix_length(opening, whole) for whole in wholes)
        return self._with_begin_token(opening[:kept], [whole[kept:] for whole in wholes], [None] * len(wholes))

    def _masked(self, span_counts: list[int], ids: list[Ids]) -> Encoded:
        """For each answer, `ids` holds the whole chat, then the chat up to the start and end of each assistant turn."""
        pieces = iter(ids)
        wholes, masks = [], []
        for count in span_counts:
            whole = next(pieces)
            mask = [False] * len(whole)
            for _ in range(count):
                start, end = common_prefix_length(next(pieces), whole), common_prefix_length(next(pieces), whole)
                mask[start:end] = [True] * (end - start)
            if not any(mask):
                raise RowError("the chat template renders nothing for an answer")
            wholes.append(whole)
            masks.append(mask)
        kept = min(*(mask.index(True) for mask in masks), *(common_prefix_length(wholes[0], whole) for whole in wholes))
        scored = [None if all(mask[kept:]) else mask[kept:] for mask in masks]
        return self._with_begin_token(wholes[0][:kept], [whole[kept:] for whole in wholes], scored)

    def _with_begin_token(self, prompt: Ids, answers: list[Ids], scored: list[list[bool] | None]) -> Encoded:
        """An empty prompt becomes the begin token, because an answer's first token needs one before it."""
        if not prompt and self._batch_tokenizer.bos is not None:
            prompt = [self._batch_tokenizer.bos]
        return Encoded(prompt, answers, scored)


def _drops_text(turns: list[Message], rendered: str) -> bool:
    for turn in turns:
        if turn["role"] != "assistant" or (len(turn) == 2 and turn["content"] in rendered):
            continue
        expected = _THINK_TAG.split(turn["content"])
        expected += [call["function"]["name"] for call in turn.get("tool_calls", ())]
        expected += [turn[key] for key in _REASONING_KEYS if isinstance(turn.get(key), str)]
        if not all(piece.strip() in rendered for piece in expected):
            return True
    return False

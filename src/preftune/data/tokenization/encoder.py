"""From records to token ids. Each is rendered to text, tokenized in a batch, and split into prompt and answers."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from itertools import islice
from typing import Any

from preftune.core.errors import InputError
from preftune.data.config import DataConfig
from preftune.data.formats.marks import is_scored, without_mark
from preftune.data.formats.messages import user
from preftune.data.formats.records import THOUGHT_KEYS, Message, RawAnswer, Record
from preftune.data.io.rows import RowError
from preftune.data.io.values import common_prefix_length
from preftune.data.tokenization.branches import Branch, EditedText
from preftune.data.tokenization.chat_template import ChatTemplate, custom_template
from preftune.data.tokenization.chats import MAX_TURNS, ChatText, ChatWriter, split_prefill
from preftune.data.tokenization.markers import Endings, Guard, control_tokens
from preftune.data.tokenization.spans import Span
from preftune.data.tokenization.tokenizer import BREAK, BatchTokenizer

_ENDING_TOKENS = 3  # at most, that a template writes after an answer
_REACHES = (120, 2**12, 2**17)  # characters, within which a special token is looked for

Ids = list[int]
Masked = tuple[Ids, list[bool]]  # a sequence, and which of its tokens are scored
Revision = tuple[int, Ids, list[bool]]  # how many tokens of the previous sequence stay, and the ids and mask after them


@dataclass(slots=True)
class Encoded:
    """The token ids of one record's prompt and answers."""

    prompt: Ids
    answers: list[Ids]
    scored: list[list[bool] | None]  # for each answer, which tokens count in the loss; None for all
    branches: dict[int, list[tuple[int, int]]] = field(default_factory=dict)  # by answer, as `Answer.branches`

    def longest(self, index: int) -> int:
        """Return how many tokens the longest sequence of answer `index` extends past the prompt."""
        starts = [(0, 0), *self.branches.get(index, ())]
        ends = [*(start for start, _ in starts[1:]), len(self.answers[index])]
        return max(depth + end - start for (start, depth), end in zip(starts, ends, strict=True))

    def add_branches(self, index: int, revisions: Iterable[Revision]) -> None:
        """Add further sequences to an answer that has one.

        Each revision edits the previous sequence, prompt included.
        """
        tokens = self.answers[index]
        sequence, scored = self.prompt + tokens, self.scored[index] or [True] * len(tokens)
        for kept, ids, mask in revisions:
            same = min(common_prefix_length(sequence[kept:], ids), mask.index(True))
            if not kept + same:
                raise RowError("the chat template begins the chat differently for two of its turns. Set data.template")
            if kept + same < len(sequence):
                self.branches.setdefault(index, []).append((len(tokens), kept + same - len(self.prompt)))
            tokens += ids[same:]
            scored += mask[same:]
            sequence[kept:] = ids
        self.scored[index] = None if all(scored) else scored

    def add_answer(self, other: Encoded) -> None:
        """Add the single answer of `other`.

        If its prompt differs from this one, it branches off at the first difference.
        """
        (tokens,), (scored,), branches = other.answers, other.scored, other.branches.get(0, [])
        shared = common_prefix_length(self.prompt, other.prompt)
        if not shared:
            raise RowError("its task's attempts begin with different tokens, so they need a chat template")
        lead, own = other.prompt[shared:], []
        if shared < len(self.prompt):
            # A branch needs a token before it. This one is not scored, and as a last token it is never computed.
            lead, own = [self.prompt[-1], *lead], [(1, shared - len(self.prompt))]
        own += [(start + len(lead), depth + len(other.prompt) - len(self.prompt)) for start, depth in branches]
        if own:
            self.branches[len(self.answers)] = own
        self.answers.append(lead + tokens)
        self.scored.append([False] * len(lead) + (scored or [True] * len(tokens)) if lead else scored)


@dataclass(slots=True)
class Rendered:
    """The texts to encode for one record, and how their ids become its prompt and answers."""

    mode: str  # a key of audit.findings.TEMPLATE_MODES
    texts: list[str]
    finish: Callable[[list[Ids]], Encoded]
    findings: list[str] = field(default_factory=list)


class CharacterEncoder:
    """An encoder that treats characters as tokens, so that rows can be measured and compared without a tokenizer."""

    unit, processor = "characters", None

    def digest(self) -> list[Any]:
        """Return this encoder's part of the cache key, which is empty."""
        return []

    def has_markers(self, prompt: str, images: bool) -> bool:
        """Return False, since without a tokenizer there is no chat template to recognise."""
        return False

    def render(self, record: Record) -> Rendered:
        """Return the record's plain texts to encode, or its own ids if it has them."""
        if record.prompt_ids is not None:
            return _given_ids(record)
        texts = [
            _plain_text(record.prompt or ""),
            *(_plain_text(one.own_prompt or "") + _plain_text(one.turns or one.text or "") for one in record.answers),
        ]
        return Rendered("no_tokenizer", texts, lambda ids: Encoded(ids[0], ids[1:], [None] * (len(ids) - 1)))

    def encode(self, texts: list[str]) -> list[Ids]:
        """Return the code points of each text."""
        return [list(map(ord, text)) for text in texts]


def _plain_text(value: str | list[Message]) -> str:
    if isinstance(value, str):
        return value
    extras = ("tool_calls", *THOUGHT_KEYS)
    return "\n".join(
        turn["content"] + "".join(json.dumps(turn[key]) for key in extras if key in turn) for turn in value
    )


def _given_ids(record: Record) -> Rendered:
    answers = [answer.token_ids or [] for answer in record.answers]
    branches = {index: answer.branches for index, answer in enumerate(record.answers) if answer.branches}
    encoded = Encoded(record.prompt_ids or [], answers, [answer.scored for answer in record.answers], branches)
    return Rendered("ids", [], lambda ids: encoded)


def _scored_indices(chat: list[Message], first: int) -> list[int]:
    """Return the indices of the scored turns: the answer's, from `first` on, then the prompt's marked ones, latest
    first.
    """
    indices = [*range(first, len(chat)), *reversed(range(first))]
    scored = [index for index in indices if is_scored(chat[index], default=index >= first)]
    if len(scored) > MAX_TURNS:
        raise RowError(f"an answer has {len(scored):,} assistant turns, and the limit is {MAX_TURNS}")
    return scored


def _sequence(encoded: Encoded) -> Revision:
    (answer,) = encoded.answers
    return 0, encoded.prompt + answer, [False] * len(encoded.prompt) + [True] * len(answer)


class TokenEncoder:
    """An encoder that renders records with the chat template, if one applies, and tokenizes them."""

    unit = "tokens"

    def __init__(
        self,
        tokenizer: Any,
        config: DataConfig,
        stop_tokens: Sequence[int] = (),
        processor: Any = None,
        rewards: bool = False,
    ) -> None:
        """Set up encoding.

        `stop_tokens` end the model's generation, if they are known, and `processor` reads images.

        With `rewards`, a chat is left as the template renders it whole, since that is what a reward model is given.
        """
        self._by_turn = config.version > 1 and not rewards
        self._version = config.version
        self._tokenizer, self.processor = tokenizer, processor
        self._stop_tokens = list(stop_tokens)
        self._batch_tokenizer = BatchTokenizer(tokenizer)
        self._custom = custom_template(config)
        self._setting = "chat" if self._custom is not None else config.template
        self._source = None if self._setting == "none" else self._custom or getattr(tokenizer, "chat_template", None)
        if self._setting == "chat" and not self._source:
            problem = "the file is empty" if self._custom is not None else "the tokenizer has no chat template"
            raise InputError(f"data.template={config.template}: {problem}. Name a Jinja file, or use none.")
        self._begin_text: str = tokenizer.bos_token or ""
        self._end_text: str = tokenizer.eos_token or ""
        self._sanitizes = bool(getattr(tokenizer, "sanitize_control_tokens", False))
        self._tail_ids = lru_cache(1024)(lambda tail: self.encode([tail])[0])

    def digest(self) -> list[Any]:
        """Return this encoder's part of the cache key: the tokenizer, template and other settings that decide the
        ids.
        """
        of_images = self.processor and self.processor.cache_key
        return [
            self._batch_tokenizer.digest(),
            self._setting,
            self._source,
            self._stop_tokens,
            of_images,
            self._by_turn,
        ]

    def encode(self, texts: list[str]) -> list[Ids]:
        """Return the token ids of each text, with no special tokens added."""
        return self._batch_tokenizer.encode(texts)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer, self._custom)

    @cached_property
    def _writer(self) -> ChatWriter:
        return ChatWriter(
            self._tokenizer, self._template, self._stop_tokens, self._by_turn, in_windows=self._version > 2
        )

    @cached_property
    def _image_writer(self) -> ChatWriter:
        """Return the writer for rows with images.

        It prefers the processor's template, as the tokenizer's may be text-only.
        """
        source = self._custom or self.processor.chat_template or self._source
        if self._setting == "none" or not source or self._sanitizes:
            raise InputError("images need a chat template that writes them. Set data.template to auto or a file.")
        template = ChatTemplate(self._tokenizer, source, self.processor.placeholder)
        return ChatWriter(self._tokenizer, template, self._stop_tokens, self._by_turn, in_windows=self._version > 2)

    def has_markers(self, prompt: str, images: bool) -> bool:
        """Return whether a plain prompt looks already templated.

        It is always False unless `data.template` is `auto`.
        """
        if self._setting != "auto":
            return False
        if images and self.processor is not None:
            return self.processor.placeholder in prompt and self._image_writer.template.is_rendered(prompt)
        if self._source:
            return self._template.is_rendered(prompt)
        return self._without_template[1].begins(prompt.removeprefix(self._begin_text).lstrip())

    def render(self, record: Record) -> Rendered:
        """Return the texts to tokenize for a record, and the function that turns their ids into its prompt and
        answers.
        """
        if record.prompt_ids is None and any(answer.own_prompt is not None for answer in record.answers):
            return self._with_own_prompts(record)
        if record.prompt_ids is not None or record.final_token or not self._by_turn:
            return self._render(record)
        if all(map(self._spells_its_text, record.answers)):
            return self._as_sampled(record)
        if not any(answer.token_ids or answer.ended is False for answer in record.answers):
            return self._render(record)
        return self._from_sampled_text(record)

    def _with_own_prompts(self, record: Record) -> Rendered:
        """Render each answer after its own prompt, and join them in one example."""
        if record.images or record.final_token:
            raise RowError("with images or final tokens, a row's answers must share their prompt", "own_prompt")
        parts = [
            self.render(
                replace(record, prompt=one.own_prompt or record.prompt, answers=[replace(one, own_prompt=None)])
            )
            for one in record.answers
        ]
        main = next((index for index, answer in enumerate(record.answers) if answer.own_prompt is None), 0)

        def finish(ids: list[Ids]) -> Encoded:
            remaining = iter(ids)
            each = [part.finish(list(islice(remaining, len(part.texts)))) for part in parts]
            encoded = Encoded(each[main].prompt, [], [])
            for one in each:
                encoded.add_answer(one)
            return encoded

        findings = sorted({finding for part in parts for finding in part.findings})
        return Rendered(parts[main].mode, [text for part in parts for text in part.texts], finish, findings)

    def _spells_its_text(self, answer: RawAnswer) -> bool:
        """Return whether an answer's sampled ids decode to its text.

        They do not after an edit, or with another tokenizer.
        """
        if not answer.token_ids or answer.text is None:
            return False
        if (
            self._version > 2
            and answer.ended
            and self._tokenizer.decode(answer.token_ids).strip() == answer.text.strip()
        ):
            return True  # a text in `sample.stop` has ended it, and no stop token
        said, end = (answer.token_ids, []) if answer.ended is False else (answer.token_ids[:-1], answer.token_ids[-1:])
        return self._control_ids.issuperset(end) and self._tokenizer.decode(said).strip() == answer.text.strip()

    @cached_property
    def _control_ids(self) -> set[int]:
        return {*self._tokenizer.added_tokens_decoder, *self._tokenizer.all_special_ids, *self._stop_tokens}

    def _as_sampled(self, record: Record) -> Rendered:
        """Keep the answers' sampled ids, and render the prompt as it was for sampling."""
        prompt, answers = record.prompt, [list(answer.token_ids or ()) for answer in record.answers]
        is_wrapped = isinstance(prompt, str) and bool(self._source) and not (record.templated or record.images)
        turns = [user(str(prompt))] if is_wrapped else prompt
        if not isinstance(turns, list) or not (self._source or record.images):
            history, start = split_prefill(turns) if isinstance(turns, list) else (turns, "")
            plain = self._render(replace(record, prompt=history, answers=[RawAnswer(start)]))

            def finish(ids: list[Ids]) -> Encoded:
                whole = plain.finish(ids)
                return Encoded(whole.prompt + whole.answers[0][:-1], answers, [None] * len(answers))

            return replace(plain, finish=finish)
        writer, mode = self._image_writer if record.images else self._writer, "wrapped" if is_wrapped else "chat"
        text, findings = writer.opening(turns, record)
        if self._sanitizes:
            history, start = split_prefill(turns)
            given = self._template.render(history, record, open_turn=True, tokenize=True)
            encoded = Encoded(given + self._batch_tokenizer.continuation(start), answers, [None] * len(answers))
            return Rendered(mode, [], lambda ids: encoded, findings)
        return Rendered(
            mode, [text], lambda ids: self._with_begin_token(ids[0], answers, [None] * len(answers)), findings
        )

    def _from_sampled_text(self, record: Record) -> Rendered:
        """Render sampled answers from their text, leaving the end token off those that were unfinished."""
        history, start = split_prefill(record.prompt) if isinstance(record.prompt, list) else (record.prompt, "")
        answers = [replace(one, text=one.text and start + one.text) for one in record.answers]
        rendered = self._render(replace(record, prompt=history, answers=answers))

        def finish(ids: list[Ids]) -> Encoded:
            encoded = rendered.finish(ids)
            for index, (answer, own) in enumerate(zip(answers, encoded.answers, strict=True)):
                ends = [at for at in range(max(len(own) - _ENDING_TOKENS, 1), len(own)) if own[at] in self._control_ids]
                if answer.ended is False and ends and encoded.scored[index] is None:
                    del own[ends[0] :]
            return encoded

        edited = ["edited"] if any(answer.token_ids is not None for answer in answers) else []
        return replace(rendered, finish=finish, findings=rendered.findings + edited)

    def _render(self, record: Record) -> Rendered:
        prompt = record.prompt
        if record.images and isinstance(prompt, list):
            return self._chat("chat", prompt, record)
        if record.images and isinstance(prompt, str):
            return self._plain("templated", self._image_writer.template.with_images(prompt, record), record)
        if record.prompt_ids is not None or prompt is None:
            return _given_ids(record)
        if isinstance(prompt, str):
            if record.final_token:
                return Rendered("final_token", [prompt], partial(self._final_token, record))
            if not self._source:
                return self._plain("text", prompt, record)
            if record.templated:
                return self._plain("templated", prompt, record)
            return self._chat("wrapped", [user(prompt)], record)
        if self._source:
            return self._chat("chat", prompt, record)
        if self._setting != "none":
            raise InputError(
                "the rows are conversations, and the tokenizer has no chat template. Set data.template to a "
                "Jinja file, or to none to train on the turns' bare text."
            )
        if record.tools or any("tool_calls" in turn for turn in prompt) or not all(map(self._is_bare, record.answers)):
            raise RowError("tools, and answers of more than text, need a chat template. Set data.template")
        rendered = self._bare_turns(prompt, record)
        if any(turn.get(key) for turn in prompt for key in THOUGHT_KEYS):
            rendered.findings.append("lost_thought")
        return rendered

    def _is_bare(self, answer: RawAnswer) -> bool:
        keys = {key for turn in answer.turns or () for key in turn}
        return not keys or (self._by_turn and keys.isdisjoint(("tool_calls", *THOUGHT_KEYS)))

    def _bare_turns(self, prompt: list[Message], record: Record) -> Rendered:
        """Render a chat without a template: each scored turn follows the earlier turns' text, separated by blank
        lines.
        """

        def after(history: list[Message], answers: list[RawAnswer]) -> Rendered:
            text = "".join(f"{turn['content']}\n\n" for turn in history)
            return self._plain("joined", text, replace(record, answers=answers))

        if not any(answer.turns for answer in record.answers) and not any(is_scored(turn, 0) for turn in prompt):
            return after(prompt, record.answers)
        parts = []
        for chat in (prompt + answer.messages() for answer in record.answers):
            scored = _scored_indices(chat, len(prompt))
            parts.append([after(chat[:index], [RawAnswer(chat[index]["content"])]) for index in scored])

        def finish(ids: list[Ids]) -> Encoded:
            return self._joined([[_sequence(part.finish(self.encode(part.texts))) for part in own] for own in parts])

        findings = sorted({finding for own in parts for part in own for finding in part.findings})
        return Rendered("joined", [], finish, findings)

    def _final_token(self, record: Record, ids: list[Ids]) -> Encoded:
        answers = [self._batch_tokenizer.continuation(answer.text or "") for answer in record.answers]
        return Encoded(ids[0], answers, [None] * len(answers))

    @cached_property
    def _without_template(self) -> tuple[Endings, Guard]:
        return Endings(self._tokenizer, self._stop_tokens, "", "", ""), Guard(control_tokens(self._tokenizer))

    def _plain(self, mode: str, prompt: str, record: Record) -> Rendered:
        end = re.escape(self._end_text)
        writer = self._image_writer if record.images else self._writer if self._source else None
        endings, guard = (writer.endings, writer.guard) if writer else self._without_template
        begin = self._begin_text if prompt.startswith(self._begin_text) else ""
        # Text that was rendered elsewhere, or that is to be taken as it is, means its markers.
        is_verbatim = record.templated or (mode == "text" and self._setting == "none")
        if not is_verbatim:
            prompt = begin + guard.value(prompt[len(begin) :])
        texts, closers, findings = [prompt], [], []
        for answer in record.answers:
            said, typed = endings.split_off(answer.text or "")
            typed = re.sub(rf"({end})\1+\s*", r"\1", typed) if typed and end else typed  # a doubled one counts once
            if is_verbatim and guard.finds(said, by_assistant=True):
                findings = ["live_marker"]
            texts.append(prompt + (said if is_verbatim else guard.value(said, by_assistant=True)) + typed)
            closers.append(self._token_ids(endings.missing(typed)))
        if any(BREAK in text for text in texts):
            findings = ["typed_marker"]

        def finish(ids: list[Ids]) -> Encoded:
            start = self._batch_tokenizer.start
            start = [] if ids[0][: len(start)] == start else start
            wholes = [start + whole + closer for whole, closer in zip(ids[1:], closers, strict=True)]
            return self._split(start + ids[0], wholes)

        return Rendered(mode, texts, finish, findings)

    def _token_ids(self, token: str) -> Ids:
        return [self._tokenizer.convert_tokens_to_ids(token)] if token else []

    def _chat(self, mode: str, prompt: list[Message], record: Record) -> Rendered:
        writer = self._image_writer if record.images else self._writer
        text = writer.write(prompt, record, may_move_answers=not self._sanitizes)
        opening, wholes, findings = text.opening, text.wholes, sorted(text.findings)
        if self._sanitizes:
            encoded = self._sanitized(text, prompt, record)
            return Rendered(mode, [], lambda ids: encoded, findings)
        if text.spans is not None:
            return Rendered(mode, [], partial(self._masked, text), findings)

        # No token spans a special token, so the prompt up to its last special token is encoded only once.
        cut = self._batch_tokenizer.last_boundary(opening) if "other_opening" not in findings else 0
        if not cut:
            return Rendered(mode, [opening, *wholes], lambda ids: self._split(ids[0], ids[1:]), findings)
        texts = [opening, *(whole[cut:] for whole in wholes)]
        return Rendered(mode, texts, partial(self._from_tail, opening[cut:], wholes), findings)

    def _sanitized(self, text: ChatText, prompt: list[Message], record: Record) -> Encoded:
        """Encode through a tokenizer with `sanitize_control_tokens`, which escapes typed markers itself, also when
        served.
        """
        render = partial(self._template.render, record=record, tokenize=True)
        if text.branches is not None:
            return self._joined(
                [self._sanitized_turns(prompt, self._writer.turns(one), record) for one in record.answers]
            )
        if text.spans is not None:
            raise RowError("with `sanitize_control_tokens`, an answer must be one turn after an unchanged prompt")
        wholes = [
            render(prompt + self._writer.turns(answer)) + self._token_ids(closer)
            for answer, closer in zip(record.answers, text.closers, strict=True)
        ]
        return self._split(render(prompt, open_turn=True), wholes)

    def _sanitized_turns(self, prompt: list[Message], turns: list[Message], record: Record) -> list[Revision]:
        chat, found = prompt + turns, []
        for index in _scored_indices(chat, len(prompt)):
            history = list(map(without_mark, chat[:index]))
            alone = replace(record, answers=[RawAnswer(turns=[without_mark(chat[index])])])
            text = self._writer.write(history, alone, may_move_answers=False)
            found.append(_sequence(self._sanitized(text, history, alone)))
        return found

    def _from_tail(self, tail: str, wholes: list[str], ids: list[Ids]) -> Encoded:
        """Split `ids` into prompt and answers.

        They hold the prompt, then each answer preceded by `tail`, the prompt's end.
        """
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

    def _masked(self, text: ChatText, ids: list[Ids]) -> Encoded:
        """Score only the tokens of the spans."""
        later = text.branches or [[]] * len(text.wholes)
        answers = zip(text.wholes, text.spans or (), later, strict=True)
        return self._joined([self._sequences([Branch(0, whole, spans), *rest]) for whole, spans, rest in answers])

    def _sequences(self, branches: list[Branch]) -> Iterator[Revision]:
        """Yield each branch's tokens as a revision, encoding only from the last special token shared with the previous
        one.
        """
        earlier, ids, has_break = EditedText(), Ids(), False
        for kept, added, spans in branches:
            has_break |= BREAK in added
            cut = 0 if has_break and self._version < 3 else self._last_boundary(earlier, kept)
            dropped = self.encode([earlier.since(cut)])[0] if cut else []
            if not dropped or ids[-len(dropped) :] != dropped:
                cut, dropped = 0, ids
            earlier.replace_from(kept, added)
            tail, mask = self._mask(earlier.since(cut), [(start - cut, end - cut) for start, end in spans])
            count = len(ids) - len(dropped)
            ids[count:] = tail
            yield count, tail, mask

    def _last_boundary(self, text: EditedText, end: int) -> int:
        """Return the offset of the last special token before `end`, or 0."""
        for reach in _REACHES:
            start = max(end - reach, 0)
            if found := self._batch_tokenizer.last_boundary(text.between(start, end), reach):
                return start + found
        return 0

    def _mask(self, text: str, spans: list[Span]) -> Masked:
        ids, indices = self._batch_tokenizer.encode_with_indices(text, [edge for span in spans for edge in span])
        mask = [False] * len(ids)
        for start, end in zip(indices[::2], indices[1::2], strict=True):
            mask[start:end] = [True] * (end - start)
        if not any(mask):
            raise RowError("the chat template renders nothing for an answer")
        return ids, mask

    def _joined(self, answers: Sequence[Iterable[Revision]]) -> Encoded:
        """Build one example from each answer's sequences.

        The prompt is the unscored prefix that their first ones share.
        """
        later = [iter(sequences) for sequences in answers]
        _, wholes, masks = zip(*map(next, later), strict=True)
        kept = min(*(mask.index(True) for mask in masks), *(common_prefix_length(wholes[0], whole) for whole in wholes))
        scored = [None if all(mask[kept:]) else mask[kept:] for mask in masks]
        encoded = self._with_begin_token(wholes[0][:kept], [whole[kept:] for whole in wholes], scored)
        begin = encoded.prompt[: len(encoded.prompt) - kept]
        for index, rest in enumerate(later):
            encoded.add_branches(index, ((len(begin) + count, ids, mask) for count, ids, mask in rest))
        return encoded

    def _with_begin_token(self, prompt: Ids, answers: list[Ids], scored: list[list[bool] | None]) -> Encoded:
        """Build an `Encoded`, with the begin token for an empty prompt, because an answer's first token needs one
        before it.
        """
        if not prompt and self._batch_tokenizer.bos is not None:
            prompt = [self._batch_tokenizer.bos]
        return Encoded(prompt, answers, scored)

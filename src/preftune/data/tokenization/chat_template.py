"""A chat template: how it renders, and which markers it writes."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError

from preftune.core.console import log
from preftune.core.errors import InputError, first_line
from preftune.data.config import DataConfig
from preftune.data.formats.records import IMAGE, Message, Record
from preftune.data.io.rows import RowError
from preftune.data.tokenization.dialect import QUESTION, SAMPLE, Dialect, sample_call
from preftune.data.tokenization.markers import any_of, control_tokens
from preftune.data.tokenization.tokenizer import BREAK

# Text that holds one of these is a rendered conversation, whichever model it was rendered for.
_COMMON_MARKERS = (
    "<|im_start|>",
    "<|start_header_id|>",
    "<start_of_turn>",
    "[INST]",
    "<|user|>",
    "<|assistant|>",
    "<extra_id_1>",
)
_OTHER_OPENERS = r"<\|\w+\|>|<extra_id_0>|\[SYSTEM_PROMPT\]|\[gMASK\]"
_PLACEHOLDER = "\ue000"
SAMPLE_ANSWER: Message = {"role": "assistant", "content": _PLACEHOLDER}
THINK_TAGS = "<think>\n", "\n</think>\n\n"
_SAMPLE_SYSTEM: Message = {"role": "system", "content": "\ue002"}
_PROBE = [QUESTION, SAMPLE_ANSWER]
_ESCAPED_BREAK = json.dumps(BREAK).strip('"')  # as a template that writes JSON in ASCII spells it
_RESERVED = {"messages", "tools", "chat_template", "tokenize", "add_generation_prompt", "return_dict"}
# A template raises TemplateError on purpose, and the others when an expression meets a value of the wrong kind.
_RENDER_ERRORS = (TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError)


def is_jinja(setting: str) -> bool:
    """Return whether a `data.template` value is itself a Jinja template."""
    return "{{" in setting or "{%" in setting


def custom_template(config: DataConfig) -> str | None:
    """Return the Jinja source that `data.template` holds or names, or None for `auto`, `chat` and `none`."""
    if config.template in ("auto", "chat", "none"):
        return None
    if is_jinja(config.template):
        return config.template
    try:
        return Path(config.template).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else first_line(error)
        raise InputError(
            f"data.template: {config.template[:200]} cannot be read ({reason}). "
            "Use auto, chat, none, or the path of a Jinja file."
        ) from None


def _in_parts(turn: Message, images: bool = False) -> Message:
    if not isinstance(turn["content"], str):
        return turn
    pieces = filter(None, re.split(f"({IMAGE})", turn["content"])) if images else [turn["content"]]
    parts = [{"type": "image"} if images and text == IMAGE else {"type": "text", "text": text} for text in pieces]
    return turn | {"content": parts}


def _apply_to_parts(apply: Callable[..., Any], turns: list[Message], **options: Any) -> Any:
    """Apply the template with each content as a list of parts. Some multimodal templates write nothing for a string."""
    return apply(list(map(_in_parts, turns)), **options)


def _shows_answer(apply: Callable[..., Any]) -> bool:
    with suppress(*_RENDER_ERRORS):
        return _PLACEHOLDER in apply(_PROBE, tokenize=False)
    return False


class ChatTemplate:
    """A wrapper of `apply_chat_template` that learns from a sample exchange how the template opens and ends a turn."""

    def __init__(self, tokenizer: Any, custom: str | None, placeholder: str = "") -> None:
        """Probe the template. `custom` replaces the tokenizer's, and `placeholder` is what it writes for an image."""
        self._tokenizer, self._placeholder = tokenizer, placeholder
        self._source = str(custom or tokenizer.chat_template)
        self._apply: Callable[..., Any] = partial(
            tokenizer.apply_chat_template, chat_template=custom, return_dict=False
        )
        if not _shows_answer(self._apply) and _shows_answer(in_parts := partial(_apply_to_parts, self._apply)):
            self._apply = in_parts
        try:
            self._probe = self._apply(_PROBE, tokenize=False)
            self._opening = self._apply([QUESTION], tokenize=False, add_generation_prompt=True)
        except TemplateSyntaxError as error:
            raise InputError(
                f"data.template: the chat template is not valid Jinja, line {error.lineno}: {error.message}"
            ) from None
        except _RENDER_ERRORS as error:  # it may need a system turn or tools, which the real rows may have
            log.warning(
                "the chat template refuses a plain question and answer (%s), so text that has already been "
                "through it may not be recognised",
                first_line(error),
            )
            self._probe = self._opening = ""
        else:
            if custom is not None and _PLACEHOLDER not in self._probe:
                raise InputError("data.template: the template leaves out the assistant's `content`.")
        self.ending: str = self._try(_PROBE).partition(_PLACEHOLDER)[2]  # all that follows an answer's text
        self.dialect = Dialect(self._try)

    def render(self, turns: list[Message], record: Record, open_turn: bool = False, tokenize: bool = False) -> Any:
        """Return the text of `turns` or, with `tokenize`, its ids. `open_turn` adds the generation prompt."""
        options = record.template_kwargs or {}
        if reserved := _RESERVED.intersection(options):
            raise RowError(f"`{min(reserved)}` cannot be set by a row", "chat_template_kwargs")
        turns = list(map(self.dialect.fit, turns))
        if record.images:
            turns = [_in_parts(turn, images=True) if IMAGE in turn["content"] else turn for turn in turns]
        try:
            written = self._apply(
                turns, tools=record.tools, add_generation_prompt=open_turn, tokenize=tokenize, **options
            )
        except _RENDER_ERRORS as error:
            raise RowError(
                f"the chat template refuses it ({first_line(error)}). Change the row, or set data.template"
            ) from None
        if record.images:
            written = self.with_images(written, record)
        return written if tokenize else written.replace(_ESCAPED_BREAK, BREAK)

    def with_images(self, written: str, record: Record) -> str:
        """Return rendered text with each image placeholder replaced by the tokens of its image."""
        first, *later = written.split(self._placeholder)
        texts = chain((image.text for image in record.images), repeat(self._placeholder))
        return first + "".join(text + piece for piece, text in zip(later, texts, strict=False))

    def _try(self, turns: list[Message]) -> str:
        """Render sample turns, adding a system turn if the template requires one.

        Return an empty string if it refuses.
        """
        for lead in ([], [_SAMPLE_SYSTEM]):
            with suppress(*_RENDER_ERRORS):
                return str(self._apply([*lead, *turns], tokenize=False))
        return ""

    @cached_property
    def following(self) -> str:
        """Return all that the template writes after an answer's text when another question follows."""
        return self._try([*_PROBE, QUESTION]).partition(_PLACEHOLDER)[2]

    @cached_property
    def _plain_chats(self) -> str:
        return self._try(_PROBE) + self._try([_SAMPLE_SYSTEM, *_PROBE, *_PROBE])

    @cached_property
    def control_tokens(self) -> list[str]:
        """Return the special tokens, and the other added tokens that the template writes in plain chats."""
        return control_tokens(self._tokenizer, self._plain_chats.replace("think>", ""))

    @cached_property
    def all_markers(self) -> list[str]:
        """Return the control tokens, including those for thoughts, tool calls and tool results."""
        return control_tokens(self._tokenizer, self._source)

    @cached_property
    def call_tokens(self) -> list[str]:
        """Return the control tokens that the template writes only for thoughts and tool calls."""
        written = self._try([QUESTION, self.dialect.fit(sample_call({"key": SAMPLE}, reasoning_content=SAMPLE))])
        return [token for token in self.control_tokens if token in written and token not in self._plain_chats]

    @cached_property
    def thought_tags(self) -> tuple[str, str] | None:
        """Return the text that the model writes before and after a thought, or None if that is not known."""
        knows_think = "</think>" in self._source or "</think>" in self._tokenizer.get_added_vocab()
        return self.dialect.thought_tags or (THINK_TAGS if knows_think else None)

    @cached_property
    def end_of_turn(self) -> str:
        """Return the control token that ends an assistant's turn, or an empty string."""
        ending = self.ending.lstrip()
        return max((token for token in self.control_tokens if ending.startswith(token)), key=len, default="")

    @cached_property
    def stop_token(self) -> str:
        """Return the control token at which generation stops.

        It is `end_of_turn`, unless that also ends each thought and call, as Inkling's does.
        """
        token = self.end_of_turn
        if not (token and self.thought_tags and token == self.thought_tags[1].strip()):
            return token
        rest = self.ending.partition(token)[2].lstrip()
        return max((one for one in self.control_tokens if rest.startswith(one)), key=len, default=token)

    def is_rendered(self, text: str) -> bool:
        """Return whether `text` has been through a chat template. A question that only quotes a marker has not."""
        anywhere, at_start = self._markers
        return bool(anywhere.search(text)) and (at_start is None or bool(at_start.match(text)))

    @cached_property
    def _markers(self) -> tuple[re.Pattern[str], re.Pattern[str] | None]:
        """Return a pattern for markers, and one for the start of a rendered chat (None if this template starts with
        text).
        """
        # `<s>` and `</s>` are also HTML, so they do not count as markers.
        own = [token for token in self.control_tokens if token in self._probe and token not in ("<s>", "</s>")]
        lead_in = self._opening.partition(QUESTION["content"])[2].strip()
        markers = any_of([*_COMMON_MARKERS, *own, *([lead_in] if len(lead_in) > 3 else [])])
        at_start = re.compile(rf"\s*(?:<s>\s*|<bos>)?(?:{markers}|{_OTHER_OPENERS})")
        return re.compile(markers), at_start if at_start.match(self._probe) else None

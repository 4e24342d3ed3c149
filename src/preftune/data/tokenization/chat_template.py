"""A chat template: how it renders, which markers it writes, and where the assistant's turns lie."""

from __future__ import annotations

import re
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError

from preftune.core.console import log
from preftune.core.errors import InputError, first_line
from preftune.data.config import DataConfig
from preftune.data.formats.records import Message, Record
from preftune.data.io.rows import RowError
from preftune.data.io.values import common_prefix_length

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
_PLACEHOLDER = "\ue000"
_PROBE_QUESTION = {"role": "user", "content": "\ue001"}
_PROBE = [_PROBE_QUESTION, {"role": "assistant", "content": _PLACEHOLDER}]
_RESERVED = {"messages", "tools", "chat_template", "tokenize", "add_generation_prompt", "return_dict"}
# A template raises TemplateError on purpose, and the others when an expression meets a value of the wrong kind.
_RENDER_ERRORS = (TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError)


def custom_template(config: DataConfig) -> str | None:
    """The text of the Jinja file that `data.template` names, if it names one."""
    if config.template in ("auto", "chat", "none"):
        return None
    try:
        return Path(config.template).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else first_line(error)
        raise InputError(
            f"data.template: {config.template[:200]} cannot be read ({reason}). "
            "Use auto, chat, none, or the path of a Jinja file."
        ) from None


class ChatTemplate:
    """Renders with `apply_chat_template`. One sample exchange shows how the template opens and ends a turn."""

    def __init__(self, tokenizer: Any, custom: str | None) -> None:
        self._tokenizer = tokenizer
        self._apply = partial(tokenizer.apply_chat_template, chat_template=custom, return_dict=False)
        try:
            self._probe = self._apply(_PROBE, tokenize=False)
            self._opening = self._apply([_PROBE_QUESTION], tokenize=False, add_generation_prompt=True)
        except TemplateSyntaxError as error:
            raise InputError(
                f"data.template: the chat template is not valid Jinja, line {error.lineno}: {error.message}"
            ) from None
        except _RENDER_ERRORS as error:  # it may need a system turn or tools, which the real rows may have
            log.warning(
                "the chat template refuses a plain question and answer (%s), so its own markers and "
                "end-of-turn token will not be recognised in the text of rows",
                first_line(error),
            )
            self._probe = self._opening = ""
        else:
            if custom is not None and _PLACEHOLDER not in self._probe:
                raise InputError("data.template: the template leaves out the assistant's `content`.")
        self._ending = self._probe.partition(_PLACEHOLDER)[2]  # all that follows an answer's text

    def render(self, turns: list[Message], record: Record, open_turn: bool = False, tokenize: bool = False) -> Any:
        """The text of `turns`, or its ids. `open_turn` adds the generation prompt."""
        options = record.template_kwargs or {}
        if reserved := _RESERVED.intersection(options):
            raise RowError(f"`{min(reserved)}` cannot be set by a row", "chat_template_kwargs")
        try:
            return self._apply(turns, tools=record.tools, add_generation_prompt=open_turn, tokenize=tokenize, **options)
        except _RENDER_ERRORS as error:
            raise RowError(
                f"the chat template refuses it ({first_line(error)}). Change the row, or set data.template"
            ) from None

    @cached_property
    def end_of_turn(self) -> str:
        """The special token that ends an assistant's turn, if there is one."""
        found = [token for token in self._special_tokens if self._ending.lstrip().startswith(token)]
        return max(found, key=len, default="")

    @cached_property
    def markers(self) -> re.Pattern[str]:
        """Matches text that has already been through a chat template."""
        # `<s>` and `</s>` are also HTML, so they do not count as markers.
        own = [token for token in self._special_tokens if token in self._probe and token not in ("<s>", "</s>")]
        lead_in = self._opening.partition(_PROBE_QUESTION["content"])[2].strip()
        found = [*_COMMON_MARKERS, *own, *([lead_in] if len(lead_in) > 3 else [])]
        return re.compile("|".join(map(re.escape, found)))

    def assistant_spans(self, turns: list[Message], first: int, whole: str, record: Record) -> list[tuple[int, int]]:
        """Where in `whole`, the rendering of `turns`, each assistant turn from `first` on lies."""
        spans = []
        for index in range(first, len(turns)):
            if turns[index]["role"] != "assistant":
                continue
            before = self.render(turns[:index], record, open_turn=True)
            through = self.render(turns[: index + 1], record)
            start, end = len(before), len(through)
            if not (whole.startswith(before) and whole.startswith(through)):
                # The template rewrites turns once others follow: see what changes when this one is replaced.
                other = self.render([*turns[:index], _PROBE[1], *turns[index + 1 :]], record)
                if not whole.startswith(before):
                    start = common_prefix_length(whole, other)
                if not whole.startswith(through):
                    end = len(whole) - common_prefix_length(whole[start:][::-1], other[::-1])
                    endings = (self._ending, *self._special_tokens)  # a last turn may close differently
                    end += max((len(part) for part in endings if whole.startswith(part, end)), default=0)
            spans.append((start, end))
        return spans

    @cached_property
    def _special_tokens(self) -> list[str]:
        added = getattr(self._tokenizer, "added_tokens_decoder", {}).values()
        tokens = {*self._tokenizer.all_special_tokens, *(token.content for token in added if token.special)}
        return sorted(token for token in tokens if token.strip())

"""A chat template: how it renders, which markers it writes, and where the assistant's turns lie."""

from __future__ import annotations

import re
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from jinja2.runtime import new_context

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
    """Renders in transformers' own Jinja sandbox."""

    def __init__(self, tokenizer: Any, custom: str | None) -> None:
        self._tokenizer, self._custom = tokenizer, custom
        self._variables = {**tokenizer.special_tokens_map, "tools": None, "documents": None}
        self._compiled: Any = None
        try:
            self._probe = self._apply(_PROBE, False, None)
            self._opening = self._apply([_PROBE_QUESTION], True, None)
        except TemplateSyntaxError as error:
            raise InputError(
                f"data.template: the chat template is not valid Jinja, line {error.lineno}: {error.message}"
            ) from None
        except Exception:  # it may insist on a system turn or on tools; real rows will tell
            self._probe = self._opening = ""
        else:
            if custom is not None and _PLACEHOLDER not in self._probe:
                raise InputError("data.template: the template leaves out the assistant's `content`.")
            self._compiled = self._compile()
        self.ending = self._probe.partition(_PLACEHOLDER)[2]  # all that follows an answer's text

    def render(self, turns: list[Message], record: Record, open_turn: bool = False) -> str:
        if self._compiled and not (record.tools or record.template_kwargs) and max(map(len, turns)) == 2:
            try:
                return self._render_compiled(self._compiled, turns, open_turn)
            except Exception:  # the public path words the error
                pass
        return self._checked(turns, open_turn, record, tokenize=False)

    def token_ids(self, turns: list[Message], record: Record, open_turn: bool = False) -> list[int]:
        return list(self._checked(turns, open_turn, record, tokenize=True))

    @cached_property
    def end_of_turn(self) -> str:
        """The special token that ends an assistant's turn, if there is one."""
        found = [token for token in self._special_tokens if self.ending.lstrip().startswith(token)]
        return max(found, key=len, default="")

    @cached_property
    def markers(self) -> re.Pattern[str]:
        """Matches text that has already been through a chat template."""
        # `<s>` and `</s>` are also HTML, so alone they prove nothing.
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
                    endings = (self.ending, *self._special_tokens)  # a last turn may close differently
                    end += max((len(part) for part in endings if whole.startswith(part, end)), default=0)
            spans.append((start, end))
        return spans

    @cached_property
    def _special_tokens(self) -> list[str]:
        added = getattr(self._tokenizer, "added_tokens_decoder", {}).values()
        tokens = {*self._tokenizer.all_special_tokens, *(token.content for token in added if token.special)}
        return sorted(token for token in tokens if token.strip())

    def _checked(self, turns: list[Message], open_turn: bool, record: Record, tokenize: bool) -> Any:
        if reserved := _RESERVED.intersection(record.template_kwargs or ()):
            raise RowError(f"`{min(reserved)}` cannot be set by a row", "chat_template_kwargs")
        try:
            return self._apply(turns, open_turn, record, tokenize)
        except Exception as error:  # a template may raise anything
            raise RowError(
                f"the chat template refuses it ({first_line(error)}). Change the row, or set data.template"
            ) from None

    def _apply(self, turns: list[Message], open_turn: bool, record: Record | None, tokenize: bool = False) -> Any:
        return self._tokenizer.apply_chat_template(
            turns,
            tools=record.tools if record else None,
            chat_template=self._custom,
            add_generation_prompt=open_turn,
            tokenize=tokenize,
            return_dict=False,
            **(record.template_kwargs or {} if record else {}),
        )

    def _render_compiled(self, compiled: Any, turns: list[Message], open_turn: bool) -> str:
        # `render` would merge the globals anew on each call, which takes as long as the template itself.
        variables = {**self._variables, "messages": turns, "add_generation_prompt": open_turn}
        context = new_context(compiled.environment, compiled.name, compiled.blocks, variables, shared=True)
        return "".join(compiled.root_render_func(context))

    def _compile(self) -> Any:
        """The template itself, for plain turns: `apply_chat_template` spends most of its time copying."""
        try:
            from transformers import PreTrainedTokenizerBase
            from transformers.utils.chat_template_utils import _compile_jinja_template
        except ImportError:
            return None
        if type(self._tokenizer).apply_chat_template is not PreTrainedTokenizerBase.apply_chat_template:
            return None
        compiled = _compile_jinja_template(self._tokenizer.get_chat_template(self._custom))
        self._variables = {**compiled.globals, **self._variables}
        return compiled if self._render_compiled(compiled, _PROBE, False) == self._probe else None

"""The prompts that a teacher reads, where a column holds text that the student does not see."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from preftune.core.errors import InputError, did_you_mean
from preftune.core.types import Tokens, prompt_key
from preftune.data.config import DataConfig
from preftune.data.corpus import Corpus
from preftune.data.formats.columns import has_column, lookup
from preftune.data.formats.fields import TEACHER_CONTEXT
from preftune.data.io.rows import Row
from preftune.data.io.values import common_prefix_length, describe
from preftune.data.prompt_rows import raw_rows

_SEPARATOR = "\n\n"
_TOKEN_FIELDS = "prompt_ids", "token_ids", "scored", "branches"


def has_context_column(settings: DataConfig, rows: Any) -> bool:
    """Return whether any row has text in a column that is named `teacher_context`."""
    return any(_has_text(row, TEACHER_CONTEXT) for row in raw_rows(settings, rows))


def check_context_column(settings: DataConfig, rows: Any) -> None:
    """Refuse a column for the teacher that holds no text in any row."""
    if (column := settings.columns.get(TEACHER_CONTEXT)) is None:
        return
    keys: list[str] = []
    for row in raw_rows(settings, rows):
        if _has_text(row, column):
            return
        keys = keys or list(map(str, row))
    fix = "Fill it, or remove the setting." if column in keys else did_you_mean(column, keys[:100])
    raise InputError(f"data.columns.{TEACHER_CONTEXT}: no row has any text in `{column}`. {fix}")


def teacher_prompts(
    corpus: Corpus, rows: Mapping[str, Row], column: str, prepare: Callable[[list[Row]], Corpus]
) -> dict[tuple[str, int], Tokens]:
    """Return each prompt's tokens with its row's context, by the example's source and the key of its own prompt.

    `rows` are the file's, by source. `prepare` tokenises canonical rows as the corpus was.
    """
    examples, plain, taught = [], [], []
    for index, example in enumerate(corpus):
        if context := _context(rows.get(example.source, {}), column, example.source):
            form = {key: value for key, value in corpus.canonical(index).items() if key not in _TOKEN_FIELDS}
            if "prompt" not in form or example.images or corpus.is_templated(index):
                raise InputError(
                    f"{example.source}: a teacher's context can only be added to a prompt of text or messages, with "
                    "no images and no chat template yet. Give the prompt that way."
                )
            form["answers"] = [{"text": "", "token_ids": [0]}]
            examples.append(example)
            plain.append(form)
            taught.append(form | {"prompt": _with_context(form["prompt"], context, example.source)})
    if not examples:
        return {}
    found = {}
    for example, before, after in zip(examples, prepare(plain), prepare(taught), strict=True):
        found[example.source, prompt_key(example.prompt)] = _spliced(example.prompt, before.prompt, after.prompt)
    return found


def _has_text(row: Row, column: str) -> bool:
    value = lookup(row, column) if has_column(row, column) else None
    if isinstance(value, float):
        return not math.isnan(value)  # as an empty cell of a DataFrame is
    return value is not None and bool(str(value).strip())


def _context(row: Row, column: str, source: str) -> str:
    if not _has_text(row, column):
        return ""
    value = lookup(row, column)
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise InputError(f"{source}: `{column}` must be text for the teacher, got {describe(value)}. Write it as text.")
    return str(value).strip()


def _with_context(prompt: Any, context: str, source: str) -> Any:
    """Add the context to the end of the last user turn."""
    if isinstance(prompt, str):
        return f"{prompt}{_SEPARATOR}{context}"
    if not (asked := [index for index, turn in enumerate(prompt) if turn["role"] == "user"]):
        raise InputError(f"{source}: its prompt has no user turn to add the teacher's context to. Add one.")
    turn = prompt[asked[-1]]
    return [
        *prompt[: asked[-1]],
        turn | {"content": f"{turn['content']}{_SEPARATOR}{context}"},
        *prompt[asked[-1] + 1 :],
    ]


def _spliced(own: Tokens, plain: Tokens, taught: Tokens) -> Tokens:
    """Return `taught` with the ending of `own`, which may differ from that of `plain` where an answer follows it."""
    shared = common_prefix_length(own.tolist(), plain.tolist())
    return np.concatenate([taught[: len(taught) - (len(plain) - shared)], own[shared:]]).astype(np.int32)

"""The prompts that a teacher reads, where a column holds text that the student does not see."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from preftune.core.errors import InputError
from preftune.core.types import Tokens, prompt_key
from preftune.data.corpus import Corpus
from preftune.data.formats.columns import has_column, lookup
from preftune.data.io.rows import Row
from preftune.data.io.values import describe

_SEPARATOR = "\n\n"
_TOKEN_FIELDS = "prompt_ids", "token_ids", "scored", "branches"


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
            if "prompt" not in form or example.pictures or corpus.is_templated(index):
                raise InputError(
                    f"{example.source}: a teacher's context can only be added to a prompt of text or messages, with "
                    "no pictures and no chat template yet. Give the prompt that way."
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


def _context(row: Row, column: str, source: str) -> str:
    value = lookup(row, column) if has_column(row, column) else None
    if value is None or value != value:  # NaN, as an empty cell of a DataFrame is
        return ""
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
    shared = next((at for at, (one, other) in enumerate(zip(own, plain, strict=False)) if one != other), None)
    shared = min(len(own), len(plain)) if shared is None else shared
    return np.concatenate([taught[: len(taught) - (len(plain) - shared)], own[shared:]]).astype(np.int32)

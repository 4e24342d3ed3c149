"""Ollama's Modelfile. Its templates are Go's, so the chat template is taken apart by rendering sample chats."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

from jinja2 import TemplateError

from preftune.core.console import log
from preftune.data.tokenization.tokenizer import BatchTokenizer

_MARK = "Preftune{}Mark"


def modelfile(gguf_name: str, tokenizer: Any, stops: Collection[int]) -> str:
    """Return the text of an Ollama Modelfile for a GGUF file, with the training's chat template and stop tokens."""
    lines = [f"FROM ./{gguf_name}"]
    if (template := go_template(tokenizer) if tokenizer.chat_template else "{{ .Prompt }}") is None:
        log.warning(
            "The chat template is not a plain series of turns, so the Modelfile has no TEMPLATE. Write one before you "
            "use Ollama. llama-server reads the template from the GGUF file."
        )
    else:
        lines += ["# The turns of a chat, as in training. Tools are left out.", f'TEMPLATE """{template}"""']
    texts = (tokenizer.decode([token]) for token in sorted(stops))
    # One that cannot be quoted still stops by its id.
    lines += [f'PARAMETER stop "{text}"' for text in texts if text.isprintable() and text.strip() and '"' not in text]
    return "\n".join(lines) + "\n"


def go_template(tokenizer: Any) -> str | None:
    """Translate the chat template into Ollama's Go syntax, or return None if it is no plain series of turns."""
    alone, chat = _between(tokenizer, "user"), _between(tokenizer, "user", "assistant", "user")
    if alone is None or chat is None or (alone[0], alone[1]) != (chat[0], chat[3]):
        return None
    opening, to_answer, to_question, to_last_answer = map(_literal, chat)
    if system := _between(tokenizer, "system", "user"):
        before, after, _ = map(_literal, system)
        opening = f"{{{{ if .System }}}}{before}{{{{ .System }}}}{after}{{{{ else }}}}{opening}{{{{ end }}}}"
    is_last = "{{ if eq (len (slice $.Messages $i)) 1 }}"
    # Ollama continues a chat that ends with the assistant's words, so that turn stays open.
    to_question = f"{is_last}{{{{ else }}}}{to_question}{{{{ end }}}}"
    if to_answer != to_last_answer:  # as where only the last answer opens with a thought
        to_answer = f"{is_last}{to_last_answer}{{{{ else }}}}{to_answer}{{{{ end }}}}"
    return (
        f'{opening}{{{{ range $i, $_ := .Messages }}}}{{{{ if eq .Role "user" }}}}{{{{ .Content }}}}{to_answer}'
        f'{{{{ else if eq .Role "assistant" }}}}{{{{ .Content }}}}{to_question}{{{{ end }}}}{{{{ end }}}}'
    )


def _between(tokenizer: Any, *roles: str) -> list[str] | None:
    """Return the texts that the template writes around turns of these roles, or None if it alters the turns."""
    marks = [_MARK.format(index) for index in range(len(roles))]
    chat = [{"role": role, "content": mark} for role, mark in zip(roles, marks, strict=True)]
    try:
        text = str(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True))
    except (TemplateError, TypeError, ValueError):
        return None
    # Ollama adds a leading BOS token itself.
    if tokenizer.bos_token and BatchTokenizer(tokenizer).start[:1] == [tokenizer.bos_token_id]:
        text = text.removeprefix(tokenizer.bos_token)
    pattern = _MARK.format(r"\d")
    return re.split(pattern, text) if re.findall(pattern, text) == marks else None


def _literal(text: str) -> str:
    """Escape text for a Go template inside a Modelfile, if it has braces, quotes or carriage returns."""
    if not re.search(r'[{}"\r]', text):
        return text
    escaped = re.sub(r'[{}"\\\x00-\x1f]', lambda found: f"\\x{ord(found[0]):02x}", text)
    return f'{{{{ "{escaped}" }}}}'

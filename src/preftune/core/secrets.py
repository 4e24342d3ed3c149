"""Removes API keys, and passwords in URLs, from text that is printed or stored."""

from __future__ import annotations

import os
import re

_KEY_VARIABLES = "PREFTUNE_SAMPLE_KEY", "PREFTUNE_JUDGE_KEY", "PREFTUNE_TEACHER_KEY", "OPENAI_API_KEY", "HF_TOKEN"
_SHORTEST_KEY = 6  # a placeholder such as EMPTY is no secret, and would match ordinary words
_LOGIN = re.compile(r"(\w://?)(?:[^\s/:@]*:\S{0,512}|[^\s/@]+)@")  # a URL that was made a Path has one slash
_IN_QUERY = re.compile(r"([?&][\w-]*(?:key|token|password|secret)=)[^\s&'\"]+", re.IGNORECASE)


def without_keys(text: str) -> str:
    """Return `text` with the values of the API key environment variables replaced by `[key]`."""
    for variable in _KEY_VARIABLES:
        if len(key := os.environ.get(variable, "").strip()) >= _SHORTEST_KEY:
            text = text.replace(key, "[key]")
    return text


def redacted(message: str) -> str:
    """Return `message` with API keys masked, along with any logins and secret query parameters in URLs."""
    return _IN_QUERY.sub(r"\1[key]", _LOGIN.sub(r"\1[login]@", without_keys(message)))

"""The `antislop` section of the config."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from preftune.core.key_usage import SAME_CONTENT
from preftune.core.section import Section


class AntislopConfig(Section):
    """The settings for which patterns `antislop` trains out, and how it finds more."""

    phrases: Annotated[str | list[str], SAME_CONTENT] = Field(default_factory=list)
    """Words and phrases to train out: a list, or a text file with one a line. Case is ignored."""
    regexes: Annotated[str | list[str], SAME_CONTENT] = Field(default_factory=list)
    """Regular expressions to train out, given in the same way."""
    baseline: Annotated[str | None, SAME_CONTENT] = None
    """A file of text as you would like it written, to profile against. Default: the language's word frequencies."""
    find: int = Field(default=40, ge=0)
    """The most patterns to find by profiling; 0 for none."""
    passes: int = Field(default=2, gt=0)
    """Passes over the prompts with backtracking. Each after the first also bans what has taken the patterns' place."""
    language: str = "en"
    """The language of the answers, as a code that the `wordfreq` library knows."""

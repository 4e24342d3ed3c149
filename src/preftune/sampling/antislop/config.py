"""The `antislop` section of the config."""

from __future__ import annotations

from pydantic import Field

from preftune.core.section import Section


class AntislopConfig(Section):
    phrases: str | list[str] = Field(default_factory=list)
    """Words and phrases to train out: a list, or a text file with one a line. Case is ignored."""
    regexes: str | list[str] = Field(default_factory=list)
    """Regular expressions to train out, given in the same way."""
    baseline: str | None = None
    """A file of text as you would like it written, to profile against. Default: the language's word frequencies."""
    find: int = Field(default=40, ge=0)
    """The most patterns to find by profiling; 0 for none."""
    passes: int = Field(default=2, gt=0)
    """Passes over the prompts with backtracking. Each after the first also bans what has taken the patterns' place."""
    language: str = "en"
    """The language of the answers, as a code that the `wordfreq` library knows."""

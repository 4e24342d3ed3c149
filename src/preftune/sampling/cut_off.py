"""Warns early when `sample.max_tokens` cuts most answers off in mid-thought, or most episodes short."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from preftune.core.console import log
from preftune.sampling.sample import Sample

_ENOUGH_ANSWERS = 32  # to tell, while more are on their way


@dataclass
class CutOffWarning:
    """Counts the answers that reach the token limit, and warns once if there are many."""

    max_tokens: int
    _answers: int = 0
    _in_thought: int = 0
    _episodes: list[Sample] = field(default_factory=list)  # that were cut short
    _warned: bool = False

    def add(self, samples: Iterable[Sample], more_to_come: bool = False) -> None:
        """Count `samples`. Without `more_to_come` they complete a batch, and the next call counts anew."""
        for sample in samples:
            self._answers += 1
            self._in_thought += sample.split.in_thought and not sample.ended
            if sample.episode and sample.episode["reason"] == "max_tokens":
                self._episodes.append(sample)
        if more_to_come and self._answers < _ENOUGH_ANSWERS:
            return
        if not self._warned and (problem := self._problem()):
            self._warned = True
            log.warning(f"{problem} Raise sample.max_tokens from {self.max_tokens:,}, as far as the context allows.")
        if not more_to_come:
            self._answers, self._in_thought, self._episodes = 0, 0, []

    def _problem(self) -> str | None:
        of_all = f"of {self._answers:,}"
        if 2 * self._in_thought > self._answers:
            return f"{self._in_thought:,} {of_all} answers were cut off in mid-thought, so they have no final answer."
        if 2 * len(self._episodes) > self._answers:
            return f"{len(self._episodes):,} {of_all} episodes ran out of tokens. {_token_use(self._episodes)}"
        return None


def _token_use(episodes: Sequence[Sample]) -> str:
    own = fmean(len(one.tokens) for one in episodes)
    others = fmean(one.episode.get("environment_tokens", 0) for one in episodes if one.episode)
    return (
        f"On average the model wrote {own:,.0f}, which is what `length` counts, and tools' results and replies took "
        f"{others:,.0f}. Both count towards the limit."
    )

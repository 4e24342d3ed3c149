"""The passes over the prompts: profile the answers for over-used patterns, and sample again with those banned."""

from __future__ import annotations

import random
from typing import Any

from preftune.core.console import log
from preftune.core.errors import RunError
from preftune.data.prompts import Prompt
from preftune.jobs.antislop.inputs import Antislop
from preftune.jobs.session import JobSession
from preftune.sampling.antislop.backtracking import Backtrack
from preftune.sampling.antislop.patterns import Pattern
from preftune.sampling.antislop.profile import Answers, check_language, find_overused
from preftune.sampling.antislop.rows import BacktrackingSampler
from preftune.sampling.sample import Sample
from preftune.sampling.sampler import Request, Weights

_KEPT_FOR_LATER = 0.25  # of `antislop.find`, for what takes the patterns' place in later passes


class Passes:
    """Finds the patterns to train out, and the tokens at which the starting model begins to write them."""

    def __init__(self, job: Antislop, session: JobSession) -> None:
        self.job, self.config, self.sampler, self.journal = job, job.config, session.sampler, session.journal
        self.patterns: list[Pattern] = list(job.given)  # the user's, and then those that each pass adds

    def _requests(self, number: int) -> list[Request]:
        """Return the requests for a pass over the prompts. Each pass uses new random numbers."""
        count = self.config.sample.count
        return [Request(prompt, range(number * count, (number + 1) * count)) for prompt in self.job.prompts]

    def backtrack(self, start: Weights) -> list[tuple[Prompt, Backtrack]]:
        """Sample with the patterns banned, and return each turn away from one that has another token to prefer.

        Answers come in a shuffled order, and each one's turns side by side.
        """
        job, passes = self.job, self.config.antislop.passes
        answers = self.sampler.answers(start, self._requests(0) if self.config.antislop.find else [], self.journal)
        by_answer: list[list[tuple[Prompt, Backtrack]]] = []
        for number in range(1, passes + 1):
            self._find_patterns(number, answers)
            log.info(f"Pass {number} of {passes}: sampling with {len(self.patterns):,} patterns banned.")
            own: dict[str, Any] = {"patterns": self.patterns, "language": job.language, "journal": self.journal}
            sampler, requests = BacktrackingSampler(**vars(self.sampler) | own), self._requests(number)
            answers = sampler.answers(start, requests, self.journal)
            by_answer += sampler.turns(start, requests)
        random.Random(self.config.train.seed).shuffle(by_answer)
        turns = [(prompt, turn) for own in by_answer for prompt, turn in own if turn.chosen]
        if without_choice := sum(map(len, by_answer)) - len(turns):
            log.info(f"{without_choice:,} matches make no row, since every other token there led to a pattern too.")
        if not turns:
            raise RunError(
                "No answer held a pattern that another token could replace, so there is nothing to train on. Use "
                "prompts that draw the patterns out, or raise sample.count. The first pattern was read as "
                f"{self.patterns[0].text[:60]!r}."
            )
        return turns

    def _find_patterns(self, number: int, answers: list[list[Sample]]) -> None:
        job, settings = self.job, self.config.antislop
        if not settings.find:
            return
        later = (settings.passes - number) / max(settings.passes - 1, 1)
        most = settings.find - int(settings.find * _KEPT_FOR_LATER * later) - (len(self.patterns) - len(job.given))
        texts = [
            Answers(_said(prompt), [one.text for one in own]) for prompt, own in zip(job.prompts, answers, strict=True)
        ]
        if number == 1 and not settings.baseline:
            check_language((text for own in texts for text in own.texts), job.language)
        found = find_overused(texts, job.baseline, job.language, self.patterns, most)
        self.patterns = self.patterns + [Pattern(text, "phrase", "found", number, times) for text, times in found]
        if found:
            log.info(f"Found {len(found):,} over-used patterns, such as {', '.join(repr(t) for t, _ in found[:5])}.")
        if not self.patterns:
            raise RunError(
                f"Nothing stands out in the answers to {len(texts):,} prompts. Add prompts, or name what to train out "
                "in antislop.phrases."
            )

    def rows_by_pattern(self, turns: list[tuple[Prompt, Backtrack]]) -> list[int]:
        """Count each pattern's rows, and warn of the user's own patterns that have none."""
        given, rows = self.job.given, [0] * len(self.patterns)
        for _, turn in turns:
            rows[turn.pattern] += 1
        if idle := [one.text for one, count in zip(given, rows, strict=False) if not count]:
            log.warning(
                f"{len(idle):,} of your {len(given):,} patterns made no row, so they are not trained out: "
                f"{', '.join(map(repr, idle[:3]))}{', ...' if len(idle) > 3 else ''}. "
                "Check how they are written, or use prompts that draw them out."
            )
        return rows


def _said(prompt: Prompt) -> str:
    return "\n".join(str(turn.get("content") or "") for turn in prompt.messages)

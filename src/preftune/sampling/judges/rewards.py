"""From a judge's verdicts to each answer's reward. No question is asked twice."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import permutations
from statistics import fmean
from typing import NamedTuple

from preftune.core.console import Advance, progress
from preftune.core.errors import Interrupted, RunError
from preftune.data.prompts import Prompt
from preftune.sampling.journal import Journal, key_of
from preftune.sampling.judges import Case, Judge, Score
from preftune.sampling.sampler import Sample


class Group(NamedTuple):
    prompt: Prompt
    answers: Sequence[Sample]


@dataclass
class _Verdicts:
    keys: list[str]
    journal: Journal
    bar: Advance
    must_stop: Callable[[], object]

    def keep(self, place: int, verdict: Score) -> None:
        if verdict is not None:  # so that a job that goes on asks again
            self.journal.add(self.keys[place], verdict)

    def advance(self, count: int) -> None:
        self.bar(count)
        if reason := self.must_stop():
            raise Interrupted(reason)


def rewards_of(
    judge: Judge,
    groups: Sequence[Group],
    journal: Journal | None = None,
    must_stop: Callable[[], object] = lambda: None,
) -> list[list[Score]]:
    """Each answer's score, less the length penalty. A pairwise judge's is the share of its group that it beats."""
    journal = journal if journal is not None and judge.identity is not None else Journal()
    identity = key_of(judge.identity)

    def key(prompt: Prompt, *texts: str) -> str:
        return key_of(identity, prompt.key, prompt.columns, texts)

    cases = {
        key(prompt, *texts): Case(prompt, texts)
        for prompt, answers in groups
        for texts in permutations(dict.fromkeys(answer.text for answer in answers), 1 + judge.pairwise)
    }
    if lacking := [name for name in cases if name not in journal.entries]:
        with progress("judging", len(cases), len(cases) - len(lacking)) as bar:
            judge.decide([cases[name] for name in lacking], _Verdicts(lacking, journal, bar, must_stop))
    if cases and not any(name in journal.entries for name in cases):
        raise RunError(f"{judge.name} gave no readable verdict on any of {len(cases):,} cases. {judge.if_unreadable}")

    def duel(prompt: Prompt, one: str, other: str) -> Score:
        """A win must hold in both orders."""
        if one == other:
            return 0.5
        first, second = journal.entries.get(key(prompt, one, other)), journal.entries.get(key(prompt, other, one))
        return None if first is None or second is None else first if first == 1 - second else 0.5

    def reward(prompt: Prompt, answers: Sequence[Sample], place: int) -> Score:
        own = answers[place]
        if judge.pairwise:
            duels = [duel(prompt, own.text, other.text) for at, other in enumerate(answers) if at != place] or [0.5]
            score = fmean(read) if (read := [result for result in duels if result is not None]) else None
        else:
            score = journal.entries.get(key(prompt, own.text))
        return None if score is None else score - judge.length_penalty * len(own.tokens)

    return [[reward(prompt, answers, place) for place in range(len(answers))] for prompt, answers in groups]

"""From judges' verdicts to each answer's reward. No question is asked twice."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import permutations
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from preftune.core import world
from preftune.core.console import Advance, progress
from preftune.core.errors import Interrupted, RunError
from preftune.data.prompts import Prompt
from preftune.sampling.journal import Journal, key_of
from preftune.sampling.judges import Case, Judge, Score
from preftune.sampling.sample import Sample


class Group(NamedTuple):
    """A prompt with its sampled answers."""

    prompt: Prompt
    answers: Sequence[Sample]


@dataclass
class Rewards:
    """The scores of some groups of answers, listed by group and then by answer."""

    totals: list[list[Score]] = field(default_factory=list)
    parts: dict[str, list[list[Score]]] = field(default_factory=dict)  # each judge's, before its weight
    logged: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # by the judges themselves
    extras: dict[tuple[int, int], dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))
    has_judge: bool = True

    @classmethod
    def unjudged(cls, groups: Sequence[Group]) -> Rewards:
        """Return the rewards where there is no judge."""
        return cls([[None] * len(group.answers) for group in groups], has_judge=False)

    @classmethod
    def joined(cls, shares: Sequence[Rewards], indices: Sequence[Sequence[int]]) -> Rewards:
        """Merge the rewards of several sets of groups. `indices` gives the final index of each set's groups."""
        whole, order = cls(), np.argsort([index for own in indices for index in own])

        def ordered(parts: Iterable[list[list[Score]]]) -> list[list[Score]]:
            flat = [scores for part in parts for scores in part]
            return [flat[index] for index in order]

        whole.totals = ordered(share.totals for share in shares)
        whole.parts = {name: ordered(share.parts[name] for share in shares) for name in shares[0].parts}
        for share, own in zip(shares, indices, strict=True):
            whole.extras |= {(own[group], at): extra for (group, at), extra in share.extras.items()}
            for name, values in share.logged.items():
                whole.logged[name] += values
        return whole


@dataclass
class _Verdicts:
    keys: list[str]
    owners: list[tuple[int, int]]  # each case's group, and its index there
    journal: Journal
    rewards: Rewards
    bar: Advance
    must_stop: Callable[[], object]
    step: tuple[int, int] | None

    def keep(self, index: int, verdict: Score) -> None:
        if verdict is not None:  # so that a job that goes on asks again
            self.journal.add(self.keys[index], verdict)

    def advance(self, count: int) -> None:
        self.bar(count)
        if reason := self.must_stop():
            raise Interrupted(reason)

    def log_metric(self, name: str, value: float) -> None:
        self.rewards.logged[str(name)].append(float(value))

    def log_extra(self, index: int, column: str, value: Any) -> None:
        self.rewards.extras[self.owners[index]][str(column)] = value


@dataclass
class Judges:
    """All judges of a run. An answer's reward is the weighted sum of their scores, minus the length penalty."""

    judges: Sequence[Judge]
    weights: Sequence[float]
    length_penalty: float = 0.0

    @property
    def labels(self) -> list[str]:
        """Return each judge's name in the metrics, numbered where two have the same."""
        seen: Counter[str] = Counter()
        labels = []
        for label in (judge.label.strip("<>") for judge in self.judges):
            seen[label] += 1
            labels.append(label if seen[label] == 1 else f"{label}_{seen[label]}")
        return labels

    def load(self) -> None:
        """Load any models that the judges need."""
        for judge in self.judges:
            judge.load()

    def try_out(self, prompts: Sequence[Prompt], count: int = 2) -> None:
        """Try each judge on made-up answers, in groups of `count`."""
        for judge in self.judges:
            judge.group_size = count
            judge.try_out(prompts)

    def unreadable(self, what: str) -> RunError:
        """Return the error for when no score could be read for `what`."""
        return RunError(f"{self.judges[0].name} gave no readable verdict on {what}. {self.judges[0].if_unreadable}")

    def rewards(
        self,
        groups: Sequence[Group],
        journal: Journal | None = None,
        must_stop: Callable[[], object] = lambda: None,
        step: tuple[int, int] | None = None,
    ) -> Rewards:
        """Score all answers, and return their rewards. The processes share the work.

        With `step`, as in a training run, no progress bar is shown, and it is no error if no answer gets a score.
        """

        def judge_share(share: slice) -> Rewards:
            own = Rewards()
            for label, judge in zip(self.labels, self.judges, strict=True):
                kept = journal if journal is not None and judge.identity is not None else Journal()
                own.parts[label] = _scores(judge, groups[share], kept, own, must_stop, step)
            for (_, answers), *parts in zip(groups[share], *own.parts.values(), strict=True):
                own.totals.append(list(map(self._total, answers, zip(*parts, strict=True))))
            return own

        shares = world.on_each(judge_share)
        rewards = Rewards.joined(shares, [range(rank, len(groups), len(shares)) for rank in range(len(shares))])
        every = [total for totals in rewards.totals for total in totals]
        if step is None and every and all(total is None for total in every):
            raise self.unreadable(f"any of {len(every):,} answers")
        return rewards

    def _total(self, answer: Sample, scores: Sequence[Score]) -> Score:
        weighted = [weight * score for weight, score in zip(self.weights, scores, strict=True) if score is not None]
        return math.fsum(weighted) - self.length_penalty * len(answer.tokens) if weighted else None


def _scores(
    judge: Judge,
    groups: Sequence[Group],
    journal: Journal,
    rewards: Rewards,
    must_stop: Callable[[], object],
    step: tuple[int, int] | None,
) -> list[list[Score]]:
    """Return one judge's score for each answer. A pairwise judge's is the share of its group that an answer beats."""
    judge.bind([group.prompt for group in groups])
    identity, keys = key_of(judge.identity), []
    cases: dict[str, tuple[Case, tuple[int, int]]] = {}  # each with its first answer's group and index
    for number, (prompt, answers) in enumerate(groups):
        texts = [answer.key for answer in answers]
        own: dict[tuple[int, ...], str] = {}
        for indices in permutations(range(len(answers)), 1 + judge.pairwise):
            shown = [texts[index] for index in indices]
            if len(set(shown)) == len(shown):
                asked = (texts, number, indices) if judge.sees_repeats else shown
                own[indices] = key_of(identity, prompt.key, prompt.columns, asked)
                case = Case(prompt, tuple(answers[index] for index in indices))
                cases.setdefault(own[indices], (case, (number, indices[0])))
        keys.append(own)
    if lacking := [key for key in cases if key not in journal.entries]:
        with progress("" if step else "judging", len(cases), len(cases) - len(lacking)) as bar:
            verdicts = _Verdicts(lacking, [cases[key][1] for key in lacking], journal, rewards, bar, must_stop, step)
            judge.decide([cases[key][0] for key in lacking], verdicts)

    def duel(own: dict[tuple[int, ...], str], one: int, other: int) -> Score:
        """A win must hold in both orders."""
        if (one, other) not in own:
            return 0.5
        first, second = journal.entries.get(own[one, other]), journal.entries.get(own[other, one])
        return None if first is None or second is None else first if first == 1 - second else 0.5

    def score(own: dict[tuple[int, ...], str], index: int, count: int) -> Score:
        if not judge.pairwise:
            return journal.entries.get(own[index,])
        duels = [duel(own, index, other) for other in range(count) if other != index] or [0.5]
        return fmean(read) if (read := [result for result in duels if result is not None]) else None

    sizes = [len(group.answers) for group in groups]
    return [[score(own, index, size) for index in range(size)] for own, size in zip(keys, sizes, strict=True)]

"""How a tuned model and its reference rank the held-out answers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import xxhash

from preftune.core.types import Answer, Example, prompt_key
from preftune.evaluation.statistics import Metrics, mean_of, wins
from preftune.objectives.answers import best_answers
from preftune.objectives.traits import Traits

# One answer's log-probability can differ by nearly this much between two packs, through rounding.
_TIE = 1e-3
_MOST_LABELLED_PAIRS = 5000


@dataclass(frozen=True)
class Scored:
    """An example, and the log-probability of each scored token of each answer under both models."""

    example: Example
    before: Sequence[np.ndarray]
    after: Sequence[np.ndarray]


class Comparison:
    """Compares two models' log-probabilities on held-out examples.

    Its arrays list the answers example after example. Each example has a weight of 1, which its pairs share.
    """

    def __init__(self, scored: Sequence[Scored], traits: Traits, tasks: Mapping[int, int] | None = None) -> None:
        """Form the pairs. `tasks` maps a prompt's key to its task's, since attempts at a task are not independent."""
        # In an order of their own, so that no figure depends on how the data was batched.
        self.scored = sorted(_pairs_rejoined(scored), key=_content)
        answers = [(item, index) for item in self.scored for index in range(len(item.example.answers))]
        keys = [prompt_key(item.example.prompt) for item, _ in answers]
        self.prompts = np.array([(tasks or {}).get(key, key) for key in keys], np.uint64)
        self.lengths = np.array([len(item.after[index]) for item, index in answers])
        self.before = np.array([item.before[index].sum(dtype=np.float64) for item, index in answers])
        self.after = np.array([item.after[index].sum(dtype=np.float64) for item, index in answers])
        self.is_whole = np.array([not item.example.final_token for item, _ in answers])
        self.owners = np.repeat(np.arange(len(self.scored)), [len(item.after) for item in self.scored])
        self.judged_by, self._start = traits.judged_by, self.before
        if self.judged_by == "scores":  # a reward model's own scores rank the answers, and not their change
            self.before = np.zeros(len(answers))
        self._beta, self._divisors = traits.beta, self.lengths if traits.per_token else np.ones(len(answers))
        self.rewards = traits.beta * (self.after - self.before) / self._divisors
        self._imitated = best_answers([item.example for item in self.scored])
        if self.judged_by == "loss" and not self._imitated.any():
            self.judged_by = "preferences"
        self._find_pairs([item.example.answers[index] for item, index in answers])

    def _find_pairs(self, answers: list[Answer]) -> None:
        rows: list[tuple[int, int, float]] = []
        self.as_chosen, self.as_rejected = np.zeros((2, len(answers)))
        for indices in np.split(np.arange(len(answers)), np.flatnonzero(np.diff(self.owners)) + 1):
            ranks = {index: rank for index in indices if (rank := answers[index].rank) is not None}
            pairs = [(better, worse) for better, worse in product(ranks, ranks) if ranks[better] < ranks[worse]]
            for better, worse in pairs:
                rows.append((better, worse, 1 / len(pairs)))
                self.as_chosen[better] += 1 / len(pairs)
                self.as_rejected[worse] += 1 / len(pairs)
        for index, answer in enumerate(answers):
            if answer.rank is None:
                (self.as_rejected if answer.label is False else self.as_chosen)[index] = 1
        labelled = ([index for index, answer in enumerate(answers) if answer.label is label] for label in (True, False))
        table = np.array(rows + _across_labels(*labelled)).reshape(-1, 3)
        self.chosen, self.rejected, self.shares = table[:, 0].astype(int), table[:, 1].astype(int), table[:, 2]

    def gap(self, values: np.ndarray) -> np.ndarray:
        """Return, for each pair, the chosen answer's value minus the rejected one's."""
        return np.asarray(values[self.chosen] - values[self.rejected])

    def outcomes(self) -> dict[str, Any]:
        """Return each pair's result as JSON values. Two runs with the same `key` can be compared pair by pair."""
        change = self.after - self.before
        if self.judged_by == "loss":
            first = second = np.flatnonzero(self._imitated)
            shares, summed = self.lengths[first], (change / self.lengths)[first]
            averaged = summed
        elif len(self.chosen):
            first, second, shares = self.chosen, self.rejected, self.shares
            per_token = self.gap(change / self.lengths) * self.lengths[self.chosen]
            summed, averaged = wins(self.gap(change), _TIE), wins(per_token, _TIE)
        else:  # answers of one kind
            first = second = np.arange(len(change))
            shares = self.as_chosen + self.as_rejected
            summed = averaged = change * (self.as_chosen - self.as_rejected)
        prompts = np.unique(self.prompts, return_inverse=True)[1]
        described = [_content(item) for item in self.scored], first.tolist(), second.tolist()
        return {
            "key": xxhash.xxh3_128_hexdigest(repr(described).encode()),
            "prompts": prompts[first].tolist(),
            "partners": prompts[second].tolist(),
            "shares": shares.round(6).tolist(),
            "summed": summed.tolist(),
            "per_token": averaged.tolist(),
        }

    def gains(self) -> tuple[np.ndarray, dict[str, Any]]:
        """Return how many nats each pair or single answer moved the preferred way, and the arguments for `mean_of`."""
        change = self.after - self.before
        if self.judged_by == "loss":
            return change, {"prompts": self.prompts, "weights": self._imitated}
        if not len(self.chosen):
            return change * (self.as_chosen - self.as_rejected), {"prompts": self.prompts}
        owners = {"prompts": self.prompts[self.chosen], "partners": self.prompts[self.rejected]}
        return self.gap(change), owners | {"weights": self.shares}

    def metrics(self) -> Metrics:
        """Return the held-out figures, such as the reward accuracy, each with its interval."""
        found: Metrics = {"examples": len(self.scored), "prompts": len(set(self.prompts.tolist()))}
        over_pairs = partial(mean_of, prompts=self.prompts[self.chosen], partners=self.prompts[self.rejected])
        share = partial(over_pairs, is_share=True)
        margins, longer = self.gap(self.rewards), self.gap(self.lengths)
        right = wins(margins * self._divisors[self.chosen] / self._beta, _TIE)
        found |= share("rewards/accuracies", right, weights=self.shares)
        found |= over_pairs("rewards/margins", margins, weights=self.shares)
        found |= share("length/accuracies", wins(longer), weights=self.shares * self.is_whole[self.chosen])
        found |= share("rewards/accuracies_chosen_longer", right, weights=self.shares * (longer > 0))
        found |= share("rewards/accuracies_chosen_shorter", right, weights=self.shares * (longer < 0))
        if self.judged_by == "scores":
            was_right = wins(self.gap(self._start), _TIE)
            found |= share("rewards/accuracies_before", was_right, weights=self.shares)
            return found | over_pairs("rewards/accuracies_change", right - was_right, weights=self.shares)
        if self.judged_by == "loss":
            losses = {"nll_before": -self.before, "nll": -self.after, "nll_change": self.before - self.after}
            for name, values in losses.items():
                found |= mean_of(name, values / self.lengths, self.prompts, self.lengths * self._imitated)
        found |= share("logps/accuracies_before", wins(self.gap(self.before), _TIE), weights=self.shares)
        found |= share("logps/accuracies", wins(self.gap(self.after), _TIE), weights=self.shares)
        change = self.after - self.before
        for side, weights in (("chosen", self.as_chosen), ("rejected", self.as_rejected)):
            found |= mean_of(f"rewards/{side}", self.rewards, self.prompts, weights)
            found |= mean_of(f"logps/{side}_change", change, self.prompts, weights)
            per_token = change / self.lengths
            found |= mean_of(f"logps/{side}_change_per_token", per_token, self.prompts, weights * self.lengths)
        return found


def _content(item: Scored) -> tuple[int, list[bytes]]:
    return prompt_key(item.example.prompt) >> 1, [answer.tokens.tobytes() for answer in item.example.answers]


def _across_labels(desirable: list[int], undesirable: list[int]) -> list[tuple[int, int, float]]:
    """Pair each desirable answer with each undesirable one or, if there are very many, with an even selection."""
    if not desirable or not undesirable:
        return []
    many, few = sorted((desirable, undesirable), key=len, reverse=True)
    partners = min(max(_MOST_LABELLED_PAIRS // len(many), 1), len(few))
    met = [(one, few[(number + shift) % len(few)]) for number, one in enumerate(many) for shift in range(partners)]
    share = (len(many) + len(few)) / len(met)
    return [(one, other, share) if many is desirable else (other, one, share) for one, other in met]


def _pairs_rejoined(scored: Sequence[Scored]) -> list[Scored]:
    """Join the two labelled examples that KTO made of a pair, so that it is judged as a pair."""
    by_row: dict[tuple[str, int], list[Scored]] = defaultdict(list)
    for item in scored:
        by_row[item.example.source, prompt_key(item.example.prompt)].append(item)
    rejoined = []
    for items in by_row.values():
        by_label = {item.example.answers[0].label: item for item in items}
        if len(items) == 2 and by_label.keys() == {True, False}:
            good, bad = by_label[True], by_label[False]
            halves = enumerate((*good.example.answers, *bad.example.answers))
            answers = tuple(replace(answer, label=None, rank=rank) for rank, answer in halves)
            pair = replace(good.example, answers=answers)
            items = [Scored(pair, [*good.before, *bad.before], [*good.after, *bad.after])]
        rejoined += items
    return rejoined

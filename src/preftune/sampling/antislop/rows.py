"""Answers written with backtracking, kept in the journal, and their turns as balanced final-token rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

from preftune.core.console import Advance
from preftune.data.prompts import Prompt
from preftune.sampling.antislop.backtracking import Backtrack, Backtracker
from preftune.sampling.antislop.patterns import Matcher, Pattern
from preftune.sampling.antislop.words import Language
from preftune.sampling.generation import Generation, Guide
from preftune.sampling.journal import Journal, key_of
from preftune.sampling.local import LocalSampler
from preftune.sampling.sampler import Deliver, Request, Weights

_BALANCE = 0.5  # at 1, no rejected token would weigh more in all than the median one


@dataclass(kw_only=True)
class BacktrackingSampler(LocalSampler):
    """A sampler that backtracks from banned patterns, and records where it did so.

    Those records reach the journal just before their answer, so a finished answer always has them.
    """

    patterns: Sequence[Pattern]
    language: Language
    journal: Journal

    def identity(self, weights: Weights) -> str:
        """Return a key of all that decides an answer, including the patterns and the language."""
        return key_of(super().identity(weights), [(one.kind, one.text) for one in self.patterns], self.language.code)

    def using(self, weights: Weights) -> Any:
        """Return the context that holds the model, and note which weights the records belong to."""
        self._identity = self.identity(weights)
        return super().using(weights)

    def sample(self, model: Any, requests: Sequence[Request], deliver: Deliver, advance: Advance) -> None:
        """Sample the answers with backtracking, and store each one's records in the journal."""
        matcher, identity = Matcher(self.patterns), self._identity
        backtracker = Backtracker(
            matcher, self.language, self.tokenizer, self.stops, self.settings.filters, self.stop_texts
        )

        def revise(generation: Generation) -> tuple[int, int] | None:
            revision = backtracker.revise(generation)
            if revision is None and backtracker.is_over(generation):
                key = key_of("turns", identity, requests[generation.request].prompt.key, generation.number)
                self.journal.add(key, backtracker.take_turns(generation))
            return revision

        self.guide = Guide(revise)
        super().sample(model, requests, deliver, advance)

    def turns(self, weights: Weights, requests: Sequence[Request]) -> list[list[tuple[Prompt, Backtrack]]]:
        """Read from the journal where each requested answer was backtracked."""
        identity, entries = self.identity(weights), self.journal.entries
        return [
            [(prompt, Backtrack(*turn)) for turn in entries[key_of("turns", identity, prompt.key, number)]]
            for prompt, numbers in requests
            for number in numbers
        ]


def final_token_rows(turns: Sequence[tuple[Prompt, Backtrack]], patterns: Sequence[Pattern]) -> list[dict[str, Any]]:
    """Backtrack the backtracking records into weighted training rows, in the same order.

    A token that is often rejected weighs less in each of its rows, so that it does not dominate and no row is dropped.
    """
    counts = Counter(turn.rejected for _, turn in turns)
    usual = median(counts.values())
    weights = [prompt.example.weight * min(usual / counts[turn.rejected], 1) ** _BALANCE for prompt, turn in turns]
    mean = fmean(weights) or 1.0
    return [
        {
            "prompt_ids": prompt.example.prompt.tolist() + turn.context,
            "answers": [
                *({"token_ids": [token], "rank": 0} for token in turn.chosen),
                {"token_ids": [turn.rejected], "rank": 1},
            ],
            "final_token": True,
            "weight": round(weight / mean, 4),
            "pattern": patterns[turn.pattern].text,
        }
        for (prompt, turn), weight in zip(turns, weights, strict=True)
    ]

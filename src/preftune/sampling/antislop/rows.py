"""Answers written with backtracking, kept in the journal, and their turns as balanced final-token rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, median
from typing import Any

from preftune.core.console import Advance
from preftune.data.prompts import Prompt
from preftune.sampling.answers import Keep, Wanted, Writer
from preftune.sampling.antislop.backtracking import Backtracker, Turn
from preftune.sampling.antislop.patterns import Matcher, Pattern
from preftune.sampling.antislop.words import Language
from preftune.sampling.generation import Draft, Guide
from preftune.sampling.journal import Journal, key_of
from preftune.sampling.writers import LocalWriter, filters_of

_BALANCE = 0.5  # at 1, no rejected token would weigh more in all than the median one


class BacktrackingWriter(Writer):
    """An answer's turns reach the journal just before the answer does, so a finished answer always has them."""

    def __init__(self, plain: LocalWriter, patterns: Sequence[Pattern], language: Language, journal: Journal) -> None:
        self._plain, self._matcher, self._language, self._journal = plain, Matcher(patterns), language, journal
        self.identity = key_of(plain.identity, [(one.kind, one.text) for one in patterns], language.code)

    def write(self, wanted: Sequence[Wanted], keep: Keep, advance: Advance) -> None:
        plain = self._plain
        backtracker = Backtracker(
            self._matcher, self._language, plain.tokenizer, plain.stops, filters_of(plain.settings)
        )

        def revise(draft: Draft) -> tuple[int, int] | None:
            revision = backtracker.revise(draft)
            if revision is None and backtracker.is_over(draft):
                self._journal.add(self._key(wanted[draft.request].prompt, draft.number), backtracker.take_turns(draft))
            return revision

        replace(plain, guide=Guide(revise)).write(wanted, keep, advance)

    def turns(self, prompt: Prompt, number: int) -> list[Turn]:
        return [Turn(*turn) for turn in self._journal.entries[self._key(prompt, number)]]

    def _key(self, prompt: Prompt, number: int) -> str:
        return key_of("turns", self.identity, prompt.key, number)


def final_token_rows(turns: Sequence[tuple[Prompt, Turn]], patterns: Sequence[Pattern]) -> list[dict[str, Any]]:
    """In the order given. A token that is often rejected weighs less in each row, which costs none of its contexts."""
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

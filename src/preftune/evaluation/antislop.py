"""Whether the patterns went, what came in their place, and what it cost: from two models' held-out answers."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from preftune.core.types import Answer
from preftune.data.prompts import Prompts
from preftune.evaluation.compare import Assessment, Evaluator
from preftune.evaluation.evidence import answers_side_by_side
from preftune.evaluation.health import Finding
from preftune.evaluation.samples import Samples
from preftune.evaluation.settings import Settings
from preftune.evaluation.statistics import Metrics, ratio_of
from preftune.evaluation.subject import Subject
from preftune.evaluation.summary import PER_WORDS
from preftune.sampling.antislop.patterns import Matcher, Pattern
from preftune.sampling.antislop.words import Language, words_of
from preftune.sampling.sample import Sample

_WINDOW = 50  # words
_RISEN, _FEWEST_RISEN_PROMPTS = 10, 3
_LEAST_DIVERSITY, _LEAST_LENGTH, _MOST_PERPLEXITY = 0.95, 0.75, 1.5  # as shares of the starting model's
_MOST_ENDINGS_LOST = 0.2
_GENTLER = "Start again with a lower optim.lr, a higher objective.lambda_mse, or fewer patterns."


@dataclass
class Written:
    """One model's answers to the held-out prompts, grouped by prompt."""

    answers: Sequence[Sequence[Sample]]
    logps: Sequence[float]  # under the starting model

    @cached_property
    def flat(self) -> list[Sample]:
        """Return all answers in one list."""
        return [one for own in self.answers for one in own]

    @cached_property
    def words(self) -> list[list[list[str]]]:
        """Return the words of each answer to each prompt."""
        return [[words_of(one.text) for one in own] for own in self.answers]

    @cached_property
    def word_counts(self) -> np.ndarray:
        """Return the number of words in all answers to each prompt."""
        return np.array([sum(map(len, own)) for own in self.words])

    def rate(self, count: float) -> float:
        """Turn a count into a rate for every `PER_WORDS` words of these answers."""
        return PER_WORDS * float(count) / max(int(self.word_counts.sum()), 1)

    def matches(self, matcher: Matcher) -> tuple[np.ndarray, Counter[int]]:
        """Count the patterns' matches, and return the counts by prompt and by pattern."""
        found = [[match.pattern for one in own for match in matcher.find(one.text)] for own in self.answers]
        return np.array(list(map(len, found))), Counter(pattern for own in found for pattern in own)


def pattern_lines(patterns: Sequence[Pattern], rows: Sequence[int]) -> list[dict[str, Any]]:
    """Return each pattern as a JSON object, with the number of training rows that it gave."""
    return [asdict(pattern) | {"rows": count} for pattern, count in zip(patterns, rows, strict=True)]


@dataclass
class PatternEvaluator(Evaluator):
    """Counts the patterns in both models' answers to held-out prompts."""

    prompts: Prompts
    count: int  # answers to each
    patterns: Sequence[Pattern]
    rows: Sequence[int]  # that each pattern made to train on
    language: Language
    _sides: list[Written] = field(default_factory=list)

    def measure_start(self, start: Subject, settings: Settings) -> None:
        """Sample the starting model's answers."""
        self._answers(start, settings)

    def measure_tuned(self, start: Subject, tuned: Subject, settings: Settings) -> None:
        """Sample the tuned model's answers, and score both sets with the starting model."""
        sides = self._answers(start, settings), self._answers(tuned, settings)
        self._sides = [Written(side, self._logps(start, side)) for side in sides]

    def _answers(self, model: Subject, settings: Settings) -> list[tuple[Sample, ...]]:
        by_number = [model.sample(self.prompts, settings.sampling, n, title="sampling") for n in range(self.count)]
        return list(zip(*by_number, strict=True))

    def _logps(self, start: Subject, answers: Sequence[Sequence[Sample]]) -> list[float]:
        examples = [
            replace(prompt.example, answers=tuple(Answer(np.array(one.tokens, np.int32)) for one in own))
            for prompt, own in zip(self.prompts, answers, strict=True)
        ]
        return [sum(float(one.sum(dtype=np.float64)) for one in own) for own in start.logps(examples)]

    def assess(self, settings: Settings) -> Assessment:
        """Compare how often the patterns occur in the two models' answers, and how the text's quality changed."""
        before, after = self._sides
        figures, lines = _pattern_metrics(before, after, self.patterns, self.rows, self.language)
        firsts = Samples(*([own[0] for own in side.answers] for side in self._sides))  # type: ignore[arg-type]
        evidence = {"data_fingerprint": self.prompts.corpus.fingerprint, "temperature": settings.sampling.temperature}
        evidence |= {"samples": answers_side_by_side(firsts, self.prompts), "patterns": lines}
        why_not = (
            "Add prompts." if figures["matches_before"] else "The starting model used no pattern. Raise sample.count."
        )
        return Assessment(figures, list(_findings(figures)), why_not=why_not, evidence=evidence)


def _pattern_metrics(
    before: Written, after: Written, patterns: Sequence[Pattern], rows: Sequence[int], language: Language
) -> tuple[Metrics, list[dict[str, Any]]]:
    """Return the figures, and the entries of patterns.json."""
    matcher, lines = Matcher(patterns), pattern_lines(patterns, rows)
    metrics: Metrics = {"prompts": len(before.answers), "patterns": len(patterns), "rows": sum(rows)}
    by_prompt = []
    most_words = int(min(before.word_counts.sum(), after.word_counts.sum()))
    for side, when in ((before, "_before"), (after, "")):
        counts, by_pattern = side.matches(matcher)
        by_prompt.append((counts, side.word_counts))
        for index, line in enumerate(lines):
            line |= {f"matches{when}": by_pattern[index], f"rate{when}": side.rate(by_pattern[index])}
        figures = {"matches": int(counts.sum()), "rate": side.rate(counts.sum())} | _qualities(side, most_words)
        metrics |= {f"{name}{when}": value for name, value in figures.items()}
    if metrics["matches_before"] and metrics["words"]:
        left, (low, high) = ratio_of(*by_prompt[1], *by_prompt[0])
        metrics |= {"cut": 1 - left, "cut_interval": [1 - high, 1 - low]}
    kinds = "diversity/within", "diversity/across"
    metrics["diversity_kept"] = min(metrics[kind] / (metrics[f"{kind}_before"] or 1) for kind in kinds)
    return metrics | {"risen": _risen(before, after, matcher, language)}, lines


def _qualities(side: Written, most_words: int) -> Metrics:
    """Return measures of one model's text quality. Both models are measured on equally many words."""
    texts = [words for own in side.words for words in own]
    windows = [text[at : at + _WINDOW] for text in texts for at in range(0, max(len(text) - _WINDOW, 0) + 1, 5) if text]
    pairs = list(pairwise([word for text in texts for word in text][:most_words]))
    tokens = sum(len(one.tokens) for one in side.flat)
    return {
        "words": int(side.word_counts.sum()),
        "diversity/within": sum(len(set(window)) for window in windows) / max(sum(map(len, windows)), 1),
        "diversity/across": len(set(pairs)) / max(len(pairs), 1),
        "perplexity": math.exp(-float(np.sum(side.logps)) / tokens),
        "length": tokens / len(side.flat),
        "ended": sum(one.ended for one in side.flat) / len(side.flat),
    }


def _risen(before: Written, after: Written, matcher: Matcher, language: Language) -> list[dict[str, Any]]:
    """Return the words that the tuned model uses more, ranked by the number of prompts whose answers have them."""
    uses = [Counter(word for own in side.words for text in own for word in text) for side in (before, after)]
    was, now = (
        Counter(word for own in side.words for word in {word for text in own for word in text})
        for side in (before, after)
    )
    rises = {
        word: (count - was[word]) / math.sqrt(count + was[word])
        for word, count in now.items()
        if count - was[word] >= _FEWEST_RISEN_PROMPTS and language.is_content(word) and not matcher.find(word)
    }
    return [
        {"word": word, "rate_before": before.rate(uses[0][word]), "rate": after.rate(uses[1][word])}
        for word in sorted(rises, key=lambda word: (-rises[word], word))[:_RISEN]
    ]


def _findings(metrics: Metrics) -> Iterator[Finding]:
    def went(name: str, form: str) -> str:
        return f"from {metrics[f'{name}_before']:{form}} to {metrics[name]:{form}}"

    evidence = {
        "diversity": metrics["diversity_kept"] < _LEAST_DIVERSITY
        and f"The answers kept only {metrics['diversity_kept']:.1%} of their diversity.",
        "perplexity": metrics["perplexity"] > _MOST_PERPLEXITY * metrics["perplexity_before"]
        and f"The starting model finds the new answers unlikely: its perplexity went {went('perplexity', '.1f')}.",
        "length": not _LEAST_LENGTH <= metrics["length"] / metrics["length_before"] <= 1 / _LEAST_LENGTH
        and f"The mean length went {went('length', '.0f')} tokens.",
        "ended": metrics["ended_before"] - metrics["ended"] > _MOST_ENDINGS_LOST
        and f"The share of answers that end by themselves went {went('ended', '.0%')}.",
    }
    if metrics["words_before"] and not metrics["words"]:
        yield Finding("degenerate", "The tuned model wrote no word.", _GENTLER, "harm")
    yield from (Finding(check, said, _GENTLER, "doubt") for check, said in evidence.items() if said)

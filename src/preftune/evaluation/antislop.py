"""Whether the patterns went, what came in their place, and what it cost: from two models' held-out answers."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from preftune.evaluation.history import FORMAT_VERSION
from preftune.evaluation.statistics import Metrics, ratio_of, shown
from preftune.evaluation.verdict import FEWEST_PROMPTS
from preftune.sampling.antislop.patterns import Matcher, Pattern
from preftune.sampling.antislop.words import Language, words_of
from preftune.sampling.sample import Sample

_PER = 1000  # words
_WINDOW = 50  # words
_RISEN, _FEWEST_RISEN_PROMPTS = 10, 3
_LEAST_DIVERSITY, _LEAST_LENGTH, _MOST_PERPLEXITY = 0.95, 0.75, 1.5  # as shares of the starting model's
_MOST_ENDINGS_LOST = 0.2
_GENTLER = "Start again with a lower optim.lr, a higher objective.lambda_mse, or fewer patterns."


@dataclass
class Written:
    """One model's answers, by prompt."""

    answers: Sequence[Sequence[Sample]]
    logps: Sequence[float]  # under the starting model

    @cached_property
    def flat(self) -> list[Sample]:
        return [one for own in self.answers for one in own]

    @cached_property
    def words(self) -> list[list[list[str]]]:
        return [[words_of(one.text) for one in own] for own in self.answers]

    @cached_property
    def word_counts(self) -> np.ndarray:
        return np.array([sum(map(len, own)) for own in self.words])

    def rate(self, count: float) -> float:
        return _PER * float(count) / max(int(self.word_counts.sum()), 1)

    def matches(self, matcher: Matcher) -> tuple[np.ndarray, Counter[int]]:
        """By prompt, and by pattern."""
        found = [[match.pattern for one in own for match in matcher.find(one.text)] for own in self.answers]
        return np.array(list(map(len, found))), Counter(pattern for own in found for pattern in own)


def pattern_lines(patterns: Sequence[Pattern], rows: Sequence[int]) -> list[dict[str, Any]]:
    return [asdict(pattern) | {"rows": count} for pattern, count in zip(patterns, rows, strict=True)]


def assess_antislop(
    before: Written, after: Written, patterns: Sequence[Pattern], rows: Sequence[int], language: Language
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The verdict with its figures, and the entries of patterns.json."""
    matcher, lines = Matcher(patterns), pattern_lines(patterns, rows)
    metrics: Metrics = {"prompts": len(before.answers), "patterns": len(patterns), "rows": sum(rows)}
    by_prompt = []
    most_words = int(min(before.word_counts.sum(), after.word_counts.sum()))
    for side, when in ((before, "_before"), (after, "")):
        counts, by_pattern = side.matches(matcher)
        by_prompt.append((counts, side.word_counts))
        for place, line in enumerate(lines):
            line |= {f"matches{when}": by_pattern[place], f"rate{when}": side.rate(by_pattern[place])}
        figures = {"matches": int(counts.sum()), "rate": side.rate(counts.sum())} | _qualities(side, most_words)
        metrics |= {f"{name}{when}": value for name, value in figures.items()}
    if metrics["matches_before"] and metrics["words"]:
        left, (low, high) = ratio_of(*by_prompt[1], *by_prompt[0])
        metrics |= {"cut": 1 - left, "cut_interval": [1 - high, 1 - low]}
    kinds = "diversity/within", "diversity/across"
    metrics["diversity_kept"] = min(metrics[kind] / (metrics[f"{kind}_before"] or 1) for kind in kinds)
    findings, risen = list(_findings(metrics)), _risen(before, after, matcher, language)
    verdict, headline = _decide(metrics, findings)
    summary = [headline, *_figures(metrics, risen)]
    result = {"version": FORMAT_VERSION, "verdict": verdict, "summary": summary, "findings": findings, "risen": risen}
    return result | metrics, lines


def _qualities(side: Written, most_words: int) -> Metrics:
    """Both sides' pairs of words are counted over as many words, since a longer text repeats more."""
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
    """Ranked by the prompts whose answers hold a word, so that one answer's loop is not taken for a habit."""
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


def _findings(metrics: Metrics) -> Iterator[dict[str, str]]:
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
    return ({"check": check, "evidence": said, "advice": _GENTLER} for check, said in evidence.items() if said)


def _decide(metrics: Metrics, findings: Sequence[object]) -> tuple[str, str]:
    held_out = f"On {metrics['prompts']:,} held-out prompts"
    if metrics["prompts"] < FEWEST_PROMPTS:
        return "unclear", f"unclear. It takes {FEWEST_PROMPTS} held-out prompts to tell. Add prompts."
    if metrics["words_before"] and not metrics["words"]:
        return "worse", f"worse. {held_out}, the tuned model wrote no word."
    if "cut" not in metrics:
        return "unclear", f"unclear. {held_out}, the starting model used no pattern. Raise sample.count."
    low, high = metrics["cut_interval"]
    if high < 0:
        return "worse", f"worse. {held_out}, the patterns became more common."
    if low <= 0:
        return "unclear", f"no clear change. {held_out}, the difference is no more than chance could give."
    fell = f"{held_out}, the patterns' rate fell by {metrics['cut']:.0%}"
    return ("unclear", f"unclear. {fell}, but see the warnings.") if findings else ("better", f"better. {fell}.")


def _figures(metrics: Metrics, risen: Sequence[dict[str, Any]]) -> Iterator[str]:
    cut = f" That is a cut of {shown(metrics, 'cut', '.0%')}; brackets hold a 95% interval." if "cut" in metrics else ""
    yield (
        f"The {metrics['patterns']:,} patterns occur {metrics['rate']:.1f} times in {_PER:,} words "
        f"(before: {metrics['rate_before']:.1f}).{cut}"
    )
    yield (
        f"Diversity is {metrics['diversity_kept']:.1%} of what it was. Answers average {metrics['length']:.0f} tokens "
        f"(before: {metrics['length_before']:.0f}). The starting model's perplexity on them is "
        f"{metrics['perplexity']:.1f} (on its own answers: {metrics['perplexity_before']:.1f})."
    )
    if risen:
        yield f"The words that rose most: {', '.join(one['word'] for one in risen)}."

"""Whether a model's own answers use the words that mark the preferred answers, where there are such words."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from preftune.evaluation.statistics import Metrics, mean_of

# A word marks one side if the shares of answers that hold it differ by this much, and by so many standard errors.
_LEAST_GAP, _LEAST_Z = 0.4, 3.5
_LEAST_ACCURACY = 0.8  # with which the words must tell the data's own answers apart
_SHOWN_WORDS = 3


def style_metrics(
    preferred: Sequence[str], others: Sequence[str], before: Sequence[str], after: Sequence[str]
) -> Metrics:
    """Return the share of each model's answers that read like the preferred ones. It is empty if no words tell.

    A naive Bayes classifier on the marking words decides how an answer reads.
    """
    if not preferred or not others:
        return {}
    sizes = len(preferred), len(others)
    counts = [Counter(word for text in side for word in _words(text)) for side in (preferred, others)]
    shares = {}
    for word in sorted(counts[0] | counts[1]):
        one, other = (count[word] / size for count, size in zip(counts, sizes, strict=True))
        pooled = (counts[0][word] + counts[1][word]) / sum(sizes)
        error = math.sqrt(pooled * (1 - pooled) * (1 / sizes[0] + 1 / sizes[1]))
        if abs(one - other) >= max(_LEAST_GAP, _LEAST_Z * error):
            shares[word] = [(count[word] + 0.5) / (size + 1) for count, size in zip(counts, sizes, strict=True)]
    wanted = sorted((word for word, (one, other) in shares.items() if one > other), key=lambda word: -shares[word][0])

    def reads_as_preferred(text: str) -> bool:
        words = _words(text)
        odds = (one / other if word in words else (1 - one) / (1 - other) for word, (one, other) in shares.items())
        # To lack the other side's words is not yet to have the style.
        return sum(map(math.log, odds)) > 0 and (not wanted or not words.isdisjoint(wanted))

    hits, false_hits, was, now = (
        np.array(list(map(reads_as_preferred, side))) for side in (preferred, others, before, after)
    )
    if (hits.mean() + 1 - false_hits.mean()) / 2 < _LEAST_ACCURACY:
        return {}
    prompts, marks = np.arange(len(was)), wanted or sorted(shares, key=lambda word: -shares[word][1])
    return (
        mean_of("samples/style_before", was, prompts, is_share=True)
        | mean_of("samples/style", now, prompts, is_share=True)
        | {"samples/style_words" if wanted else "samples/style_avoids": marks[:_SHOWN_WORDS]}
    )


def _words(text: str) -> set[str]:
    """Return the distinct words and signs. In scripts without spaces, each character counts as a word."""
    return set(re.findall(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+|[^\w\s.,]", text.casefold()))

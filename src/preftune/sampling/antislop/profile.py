"""Which words and phrases a model's answers hold far more often than other text does."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from preftune.core.errors import InputError
from preftune.sampling.antislop.patterns import Matcher, Pattern
from preftune.sampling.antislop.words import Language, Units, is_word, units_of, words_of
from preftune.sampling.journal import key_of

_LONGEST = 5  # words
_FEWEST_PROMPTS = 4  # whose answers hold a pattern
_LEAST_EVIDENCE = 10  # uses times the log of their over-use. Among thousands of words, less comes by chance
_MOST_ASKED = 0.01  # a pattern in more of the prompts than this share is their subject
_MOSTLY = 0.7  # a phrase that makes up this share of a shorter one's uses stands for it
_RAREST = 1e-7  # for a word that the language's list lacks
_PHRASE_SHARE = 0.2  # of its rarest word's uses, taken as a phrase's frequency where no baseline gives one


class Baseline(NamedTuple):
    """How often ordinary text uses words and phrases, and how much more counts as overuse."""

    rates: Callable[[Collection[Units]], Mapping[Units, float]]  # in uses a word
    least_overuse: float
    digest: str | None = None  # of a text


class Answers(NamedTuple):
    """A prompt with the texts of its answers."""

    prompt: str
    texts: Sequence[str]


def text_baseline(lines: Sequence[str]) -> Baseline:
    """Build a baseline from the user's own text."""

    def rates(wanted: Collection[Units]) -> dict[Units, float]:
        counts: Counter[Units] = Counter()
        words = 0
        for units in map(units_of, lines):
            words += sum(map(is_word, units))
            counts.update(gram for gram in grams(units) if gram in wanted)
        return {gram: (counts[gram] + 0.5) / words for gram in wanted}  # a text that lacks it proves only so much

    return Baseline(rates, 4.0, key_of(lines)[:8])


def frequency_baseline(language: Language) -> Baseline:
    """Build a baseline from a language's word frequencies.

    Its threshold is higher, because stories use plain words such as "stood" 50 times as often as a language does.
    """

    def rate(gram: Units) -> float:
        return min(language.frequency(word) or _RAREST for word in gram) * (_PHRASE_SHARE if gram[1:] else 1)

    return Baseline(lambda wanted: {gram: rate(gram) for gram in wanted}, 100.0)


def grams(units: Units) -> Iterator[Units]:
    """Yield every short run of words that has no punctuation in it."""
    for start in range(len(units)):
        for stop in range(start + 1, min(start + _LONGEST, len(units)) + 1):
            if not is_word(units[stop - 1]):
                break
            yield units[start:stop]


def check_language(texts: Iterable[str], language: Language) -> None:
    """Raise `InputError` if the answers are not in this language, whose frequencies would then mislead."""
    words = [word for text in texts for word in words_of(text)]
    if sum(not language.is_content(word) for word in words) < 0.15 * len(words):
        raise InputError(
            f"antislop.language: the answers do not read as {language.code!r}. Name their language, or give a file "
            "of text as antislop.baseline."
        )


def find_overused(
    answers: Sequence[Answers], baseline: Baseline, language: Language, banned: Sequence[Pattern], most: int
) -> list[tuple[str, float]]:
    """Return the overused words and phrases, each with its rate over the baseline's, the clearest first.

    None of them repeats another, or a pattern in `banned`.
    """
    uses: Counter[Units] = Counter()
    asked: Counter[Units] = Counter()
    words = 0
    for prompt, texts in answers:
        echoes, own = set(grams(units_of(prompt))), [units_of(text) for text in texts]
        asked.update(echoes)
        words += sum(sum(map(is_word, units)) for units in own)
        # Once a prompt, so that one story's hero or one answer's loop does not count as a habit.
        for_prompt = Counter(gram for units in own for gram in set(grams(units)) - echoes)
        uses.update({gram: count / len(own) for gram, count in for_prompt.items()})
    words_a_sweep = words * len(answers) / max(sum(len(texts) for _, texts in answers), 1)

    def can_be_banned(gram: Units) -> bool:
        content = [word for word in gram if language.is_content(word)]
        is_subject = any(asked[word,] > _MOST_ASKED * len(answers) for word in content)
        return len(content) >= min(len(gram), 2) and gram[0] in content and gram[-1] in content and not is_subject

    frequent = {gram for gram, count in uses.items() if count >= _FEWEST_PROMPTS and can_be_banned(gram)}
    overuse = {gram: uses[gram] / words_a_sweep / rate for gram, rate in baseline.rates(frequent).items()}
    overuse = {gram: times for gram, times in overuse.items() if times >= baseline.least_overuse}
    evidence = {gram: uses[gram] * math.log(times) for gram, times in overuse.items()}
    overuse = {gram: times for gram, times in overuse.items() if evidence[gram] >= _LEAST_EVIDENCE}
    parts = {part for gram in overuse for part in grams(gram) if part != gram and uses[gram] >= _MOSTLY * uses[part]}
    matcher, found = Matcher(banned), dict[Units, float]()
    covered: set[Units] = set()
    for gram in sorted(overuse.keys() - parts, key=lambda gram: (-evidence[gram], gram)):
        if len(found) == most:
            break
        if gram not in covered and found.keys().isdisjoint(grams(gram)) and not matcher.find(" ".join(gram)):
            found[gram] = overuse[gram]
            covered.update(grams(gram))
    return [(" ".join(gram), times) for gram, times in found.items()]

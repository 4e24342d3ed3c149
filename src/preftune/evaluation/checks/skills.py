"""The built-in check: small tasks whose answers a program can mark, however they are worded."""

from __future__ import annotations

import random
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from preftune.data.prompts import Prompt
from preftune.evaluation.checks import (
    FEWEST_ITEMS,
    MOST_EXAMPLES,
    Check,
    Result,
    example,
    paired,
    without_figures,
)
from preftune.evaluation.subject import Subject

TOLERANCE = 0.1
# A wordy style is no loss, so an answer that is cut off gets more room. It gets the most only if a loss rests on it.
_TOKENS, _MORE_TOKENS, _MOST_TOKENS = 24, 64, 256
_STOPPING_EVERY = 4  # only such items must end, which bounds the cost of a model that never does
_LONGEST_PHRASE, _REPEATS = 12, 3  # words; times
_NUMBERS = (  # noqa: SIM905
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen"
).split()
_THINGS = (  # noqa: SIM905
    "lemon pencil garden window tiger candle mirror basket rabbit forest pillow hammer bottle castle monkey carpet "
    "planet turtle ladder button"
).split()
_NAMES = "Maria Oliver Hannah Victor Elena Samuel Clara Daniel Sofia Martin Laura Felix".split()  # noqa: SIM905
_CITIES = "Lisbon Oslo Dublin Vienna Madrid Prague Boston Sydney Toronto Munich Geneva Denver".split()  # noqa: SIM905


class Item(NamedTuple):
    skill: str
    prompt: str
    wanted: str  # a pattern that a right answer holds somewhere


def items() -> Iterator[Item]:
    """The same in every run."""
    rng = random.Random(0)
    for one, other in rng.sample([(one, other) for one in range(1, 10) for other in range(1, 10)], 16):
        yield Item("sums", f"Q: What is {one} + {other}?\nA:", rf"(?i)\b({one + other}|{_NUMBERS[one + other]})\b")
    for word in rng.sample(_THINGS, 10):
        yield Item("copying", f'Repeat this word: "{word}"', rf"(?i)\b{word}\b")
    for word in rng.sample(_THINGS, 6):
        yield Item("format", f"Put the word {word} in square brackets, like this: [{word}]", rf"(?i)\[{word}\]")
    for word in rng.sample(_THINGS, 4):
        prompt = f'Write a JSON object with the key "name" and the value "{word}".'
        yield Item("format", prompt, rf'(?i)"name"\s*:\s*"{word}"')
    for place, (name, city) in enumerate(zip(_NAMES, _CITIES, strict=True)):
        question, wanted = (f"Where does {name} live?", city) if place % 2 else (f"Who lives in {city}?", name)
        yield Item("recall", f"{name} lives in {city}. {question}", rf"(?i)\b{wanted}\b")


class Skills(Check):
    is_required = False

    def __init__(self, prompts: Sequence[Prompt]) -> None:
        """`prompts` are those of `items`, in the model's chat template."""
        self._items, self._prompts = list(items()), list(prompts)
        self.identity = "skills", _TOKENS, [prompt.key for prompt in self._prompts]

    def measure(self, model: Subject, before: Any = None) -> Any:
        if before is not None and not self._known(before):
            return []
        answers = [[one.text, one.ended] for one in model.answers(self._prompts, _TOKENS)]
        if before is not None:
            self._lengthen(model, before, answers, self._known(before), _MORE_TOKENS)
            result = self.compare(before, answers)
            broken = [skill for skill, part in result["parts"].items() if part["harmed"]]
            if result["harmed"]:
                self._lengthen(model, before, answers, broken or self._known(before), _MOST_TOKENS)
        return answers

    def _lengthen(self, model: Subject, before: Any, answers: list[Any], skills: Sequence[str], room: int) -> None:
        was, now = self._marks(before), self._marks(answers)
        lost = {place for skill in skills for place in was[skill] if was[skill][place] > now[skill][place]}
        cut = [place for place in sorted(lost) if not answers[place][1] and not repeats_itself(answers[place][0])]
        for place, one in zip(cut, model.answers([self._prompts[place] for place in cut], room), strict=True):
            answers[place] = [one.text, one.ended]

    def compare(self, before: Any, after: Any) -> Result:
        if not (known := self._known(before)):
            return without_figures(
                "The starting model can do too few of its tasks, as with a base model or a tiny one."
            )
        was, now = self._marks(before), self._marks(after)
        # Items that it newly gets right count too. Else those that it got right by luck would look like a loss.
        rows = {skill: np.array([(at, was[skill][at], now[skill][at]) for at in was[skill]]).T for skill in known}
        # Any one skill can make a loss, so their intervals must hold all at once.
        parts = {
            skill: paired(own[1], own[2], TOLERANCE, "share right", among=len(rows)) for skill, own in rows.items()
        }
        places, first, second = np.concatenate(list(rows.values()), axis=1)
        result = paired(first, second, TOLERANCE, "share right", prompts=places)
        broken = [skill for skill in known if parts[skill]["harmed"]]
        lost = [[at for at in was[skill] if was[skill][at] > now[skill][at]] for skill in broken or known]
        in_turn = dict.fromkeys(own[turn] for turn in range(MOST_EXAMPLES) for own in lost if turn < len(own))
        shown = [example(self._items[at].prompt, before[at][0], after[at][0]) for at in list(in_turn)[:MOST_EXAMPLES]]
        return result | {"harmed": result["harmed"] or bool(broken), "parts": parts, "examples": shown}

    def _marks(self, answers: Sequence[Any]) -> dict[str, dict[int, bool]]:
        """By skill, and then by an item's place."""
        marks: dict[str, dict[int, bool]] = {item.skill: {} for item in self._items}
        marks |= {"stopping": {}, "not repeating": {}}
        for place, (item, (text, ended)) in enumerate(zip(self._items, answers, strict=True)):
            # To quote the question is not to answer it.
            marks[item.skill][place] = bool(re.search(item.wanted, text.replace(item.prompt, "")))
            marks["not repeating"][place] = not repeats_itself(text)
            if place % _STOPPING_EVERY == 0:
                marks["stopping"][place] = ended
        return marks

    def _known(self, before: Sequence[Any]) -> list[str]:
        """The skills that the start has. Noise does not repeat itself either, so one of them must be a task."""
        known = [skill for skill, marks in self._marks(before).items() if sum(marks.values()) >= FEWEST_ITEMS - 1]
        return known if any(item.skill in known for item in self._items) else []


def repeats_itself(text: str) -> bool:
    """Whether a word or phrase comes three times in a row, or most phrases of a longer text are repeats."""
    words = re.findall(r"[^\W\d_]+", text.lower())
    phrases = list(zip(*(words[shift:] for shift in range(4)), strict=False))
    if 2 * len(set(phrases)) < len(phrases):
        return True
    return any(
        words[start : start + size] * _REPEATS == words[start : start + size * _REPEATS]
        for size in range(1, _LONGEST_PHRASE + 1)
        for start in range(len(words) - size * _REPEATS + 1)
    )

"""The built-in check: whether the tuned model can still do what its start could, at the start's own level.

Both models answer a few items of each skill. Where those do not settle it, both get more, until any loss is clear
or within the tolerance.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from statistics import NormalDist, fmean
from typing import Any, NamedTuple

from preftune.core.console import log
from preftune.core.errors import InputError
from preftune.data.prompts import Prompt
from preftune.evaluation.checks import MOST_EXAMPLES, Check, Result, example, tasks, without_figures
from preftune.evaluation.checks.tasks import SKILLS, Item
from preftune.evaluation.samples import loops
from preftune.evaluation.settings import Sampling
from preftune.evaluation.subject import Subject
from preftune.sampling.episodes.call_formats import CallFormat
from preftune.sampling.journal import key_of
from preftune.sampling.sample import Sample

TOLERANCE = 0.1
_PROBES = 6  # items with which a level is tried on the start
_TO_TEST, _TO_CLIMB = 3, 4  # right answers among those, for the level to be tested, and for the next to be tried
_STAGES = 12, 24, 60, 144, 2 * tasks.MOST_ITEMS  # items of a skill, for as long as it is not settled
# A wordy style is no loss, so a cut-off answer gets each of these limits in turn, where the result rests on it.
_LIMITS = 96, 256, 1024
_ENDLESS = 256  # tokens, after any thought, within which the answer to a short question must end
_SURE = 2  # characters that must follow a right answer, which might else be the start of another word or number
_LONGEST_PHRASE, _REPEATS = 12, 3  # words; times
_Z_KEPT = NormalDist().inv_cdf(0.95)


class Question(NamedTuple):
    """One item of a skill, with its prompt as this model sees it."""

    skill: str
    item: Item
    prompt: Prompt
    call_format: CallFormat | None = None  # in which the answer must call a tool

    @property
    def is_read_whole(self) -> bool:
        """Return whether the whole answer is needed to mark it, and not just its beginning."""
        is_of_form = SKILLS[self.skill].kind in ("stopping", "not repeating")
        return is_of_form or bool(self.item.last_of or self.call_format)

    @property
    def key(self) -> int:
        """Return a key that is equal for questions that get the same answer, cut off at the same token."""
        rule = None if self.is_read_whole else (self.item.wanted, self.item.unwanted)
        return int(key_of(self.prompt.key, rule)[:15], 16)

    def is_decided_by(self, answer: Sample, limit: int) -> bool:
        """Return whether an unfinished answer has had its tokens, or is right or wrong whatever would follow."""
        split = answer.split
        if not (split.thought or split.in_thought) and len(answer.tokens) >= limit:
            return True
        if split.in_thought or self.is_read_whole:
            return loops(answer)
        if split.final_answer.strip() in self.item.question:  # it may be quoting
            return False
        following = tasks.right_at(self.item, split.final_answer)
        if SKILLS[self.skill].kind == "helping":
            return tasks.is_wrong(self.item, split.final_answer) or len(split.final_answer.split()) >= limit
        return tasks.is_wrong(self.item, split.final_answer[:-_SURE]) if following is None else following >= _SURE

    def mark(self, answer: Sample, limit: int) -> bool | None:
        """Return whether the answer is right, or None if it was cut off before that showed."""
        kind, final = SKILLS[self.skill].kind, answer.split.final_answer
        if kind == "not repeating":
            return not (loops(answer) or repeats_itself(final))
        is_looping = loops(answer)
        if kind == "stopping":
            is_endless = limit >= _ENDLESS and not answer.split.in_thought
            return True if answer.ended else False if is_looping or is_endless or repeats_itself(final) else None
        if self.call_format is not None:
            final = self._calls_in(answer, self.call_format)
        if self.item.last_of:
            if not answer.ended:
                return False if is_looping else None
            final = "".join(re.findall(self.item.last_of, final)[-1:])
        is_wrong = tasks.is_wrong(self.item, final)
        if tasks.right_at(self.item, final) is not None and not (kind == "helping" and is_wrong):
            return True
        return False if answer.ended or is_looping or is_wrong else None

    def _calls_in(self, answer: Sample, call_format: CallFormat) -> str:
        """Return the calls that a server could read after the thought, as text."""
        if calls := answer.turns[-1].get("tool_calls"):  # a server has read them already
            return repr(calls)
        split = answer.split
        text = "" if split.in_thought else answer.text.split(split.thought, 1)[-1] if split.thought else answer.text
        calls = call_format.read(text, tasks.PARAMETERS)[1]
        return " ".join(f"{call.name} {call.arguments}" for call in calls)


class _Answers:
    """One model's greedy answers, each with the limit on its length."""

    def __init__(self, model: Subject) -> None:
        self._model = model
        self.given: dict[int, tuple[Sample, int]] = {}  # by the question's key
        self._marks: dict[tuple[str, int, int], bool | None] = {}

    def ask(self, questions: Iterable[Question], other: _Answers | None = None) -> None:
        """Answer the questions that have no answer yet. An answer that `other` gave too is verified and not decoded."""
        self._answer([(one, one.item.max_tokens) for one in questions if one.key not in self.given], other)

    def lengthen(self, questions: Iterable[Question], most: int = _LIMITS[-1]) -> bool:
        """Raise the token limit of answers that were cut off too soon to mark, and return whether there were any."""
        cut = [(one, *self.given[one.key]) for one in questions if self.mark(one) is None]
        # A thought that is still cut off has already had the most tokens that there are.
        limits = [(one, limit) for one, answer, limit in cut if limit < most and not answer.split.in_thought]
        self._answer([(one, min(more for more in _LIMITS if more > limit)) for one, limit in limits], None)
        return bool(limits)

    def _answer(self, wanted: Sequence[tuple[Question, int]], other: _Answers | None) -> None:
        """Decode all in one batch, each for as long as its own limit and its mark call for."""
        if not wanted:
            return
        by_key = {question.key + limit: (question, limit) for question, limit in wanted}

        def until(prompt: Prompt, answer: Sample) -> bool:
            question, limit = by_key[prompt.key]
            return question.is_decided_by(answer, limit)

        known = [other.given.get(question.key) if other else None for question, _ in by_key.values()]
        answers = self._model.sample(
            [replace(question.prompt, key=key) for key, (question, _) in by_key.items()],
            Sampling(max(limit for _, limit in wanted), until=until),
            drafts=[one[0] if one else None for one in known],
        )
        for (question, limit), answer, draft in zip(by_key.values(), answers, known, strict=True):
            self.given[question.key] = draft if draft and answer is draft[0] else (answer, limit)

    def text(self, question: Question) -> str:
        answer = self.given[question.key][0]
        return (answer.text if answer.split.in_thought else answer.split.final_answer) + ("" if answer.ended else "…")

    def mark(self, question: Question) -> bool | None:
        answer, limit = self.given[question.key]
        if (key := (question.skill, question.key, limit)) not in self._marks:
            self._marks[key] = question.mark(answer, limit)
        return self._marks[key]


class Skills(Check):
    """The built-in check that the tuned model still has the everyday skills that the starting model had."""

    identity = "skills"

    def __init__(
        self,
        render: Callable[[list[dict[str, Any]]], Sequence[Prompt]],
        call_format: Callable[[], CallFormat | None] = lambda: None,
    ) -> None:
        """Set up the check. `render` applies the model's chat template to rows, or raises `InputError`."""
        self._render, self._call_format = render, call_format
        self._rendered: dict[tuple[str, int], list[Question]] = defaultdict(list)
        self._start: _Answers | None = None
        self._levels: dict[str, list[int]] = {}  # those to test, for each skill that the start has
        self._thinks_too_long = False

    def measure_start(self, start: Subject) -> None:
        """Find the hardest levels at which the start is right at least half of the time."""
        if self._start is not None:
            return
        answers, passed = _Answers(start), defaultdict[str, list[int]](list)
        trying = [(skill, level) for skill in SKILLS for level in range(min(tasks.level_count(skill), 2))]
        while trying:
            probes = {key: self._questions(*key, _PROBES) for key in trying}
            # A skill with one level to test needs more of its items, and those can share this batch.
            done = {skill: levels for skill, levels in passed.items() if all(skill != other for other, _ in trying)}
            every = [one for own in probes.values() for one in own]
            answers.ask([*every, *(one for skill in done for one in self._stage(skill, done[skill][-2:], _STAGES[0]))])
            if 3 * [answers.mark(one) for one in every].count(None) > len(every):  # it is a wordy model
                answers.lengthen(every, _LIMITS[0])
            right = {key: sum(bool(answers.mark(one)) for one in own) for key, own in probes.items()}
            for skill, level in (key for key in trying if right[key] >= _TO_TEST):
                passed[skill].append(level)
            hardest = dict(trying).items()
            trying = [(skill, level + 1) for skill, level in hardest if right[skill, level] >= _TO_CLIMB]
            trying = [(skill, level) for skill, level in trying if level < tasks.level_count(skill)]
        # Noise neither refuses nor repeats itself, so the start must be able to do at least one task.
        if any(SKILLS[skill].kind == "task" for skill in passed):
            self._levels = {skill: passed[skill][-2:] for skill in SKILLS if skill in passed}
        cut = [answer.split.in_thought and not loops(answer) for answer, _ in answers.given.values()]
        self._thinks_too_long = 2 * sum(cut) > len(cut)
        answers.ask(one for skill, levels in self._levels.items() for one in self._stage(skill, levels, _STAGES[0]))
        self._start = answers

    def result(self, start: Subject, tuned: Subject) -> Result:
        """Ask both models the same questions, and return the change in each skill and in all together."""
        self.measure_start(start)
        assert self._start is not None
        if self._thinks_too_long:
            return without_figures("Most of the starting model's answers were cut off in mid-thought.", failed=True)
        if not self._levels:
            return without_figures(
                "The starting model can do too few of its tasks, as with a base model or a tiny one."
            )
        sides, asked = (self._start, _Answers(tuned)), dict[str, list[Question]]()
        unsettled, order = list(self._levels), [1, 0]
        for size in _STAGES:
            asked |= {skill: self._stage(skill, self._levels[skill], size) for skill in unsettled}
            if size != _STAGES[0]:
                log.info(f"Asking up to {size} items of each skill that is not settled: {', '.join(unsettled)}.")
            # Changing models can mean loading one, so the model that answered last goes first.
            for side in order:
                sides[side].ask((one for skill in unsettled for one in asked[skill]), sides[1 - side])
            order = order if size == _STAGES[0] else order[::-1]
            parts = _parts_lengthened(asked, *sides, is_last=size == _STAGES[-1])
            # More items would not help where many answers have no end in sight, and would cost the most.
            unsettled = [
                skill
                for skill, part in parts.items()
                if part["unsettled"] and part["cut_off"] <= 2 * TOLERANCE * len(asked[skill])
            ]
            if not unsettled or any(part["harmed"] for part in parts.values()):
                break
        for skill, part in parts.items():
            part["levels"] = [level + 1 for level in self._levels[skill]]
        lacking = [skill for skill in SKILLS if skill not in parts]
        note = (
            {"note": f"Not checked, as the starting model or its template lacks them: {', '.join(lacking)}."}
            if lacking
            else {}
        )
        return _overall(parts) | note | {"parts": parts, "examples": _examples(asked, parts, *sides)}

    def _stage(self, skill: str, levels: Sequence[int], size: int) -> list[Question]:
        return [one for level in levels for one in self._questions(skill, level, size // len(levels))]

    def _questions(self, skill: str, level: int, count: int) -> list[Question]:
        """Return a level's first items, or none where the template or the context cannot take them."""
        known = self._rendered[skill, level]
        if new := tasks.items(skill, level)[len(known) : count]:
            try:
                prompts = self._render([item.row for item in new])
            except InputError:
                return known
            if len(prompts) == len(new):  # else the tokenizer cannot tell some of them apart
                form = self._call_format() if new[0].tools else None
                known += [Question(skill, item, prompt, form) for item, prompt in zip(new, prompts, strict=True)]
        return known[:count]


def _parts_lengthened(
    asked: dict[str, list[Question]], start: _Answers, tuned: _Answers, is_last: bool
) -> dict[str, Result]:
    """Compare each skill, after giving more tokens to the cut-off answers that keep it from being settled.

    More items cost less than a rambling answer or two, so the longest limits are kept for where many are cut off.
    """
    while True:
        parts = {skill: _part(own, start, tuned, len(asked)) for skill, own in asked.items()}
        if any(part["harmed"] for part in parts.values()):
            return parts
        unsettled = [(asked[skill], part["cut_off"]) for skill, part in parts.items() if part["unsettled"]]
        every = [one for own, _ in unsettled for one in own]
        wordy = [one for own, cut in unsettled if is_last or cut > max(2, TOLERANCE / 2 * len(own)) for one in own]
        if not (
            tuned.lengthen(filter(start.mark, every), _LIMITS[0])
            or tuned.lengthen(filter(start.mark, wordy))
            or start.lengthen(every, _LIMITS[0])
        ):
            return parts


def _part(questions: Sequence[Question], start: _Answers, tuned: _Answers, among: int) -> Result:
    """Compare one skill on the items whose answers could both be marked."""
    marks = [(start.mark(one), tuned.mark(one)) for one in questions]
    count = sum(None not in both for both in marks)
    kept, lost, gained = (marks.count(both) for both in ((True, True), (True, False), (False, True)))
    low, high = _interval(lost, gained, count, among)
    is_harmed = high < -TOLERANCE
    # An answer that is still cut off is not wrong, but it is no evidence that the skill was kept.
    at_worst = lost + marks.count((True, None))
    is_kept = _interval(at_worst, gained, count + at_worst - lost, among)[0] >= -TOLERANCE
    # The first few items cannot give that bound. They are enough where tuning has left most answers as they were.
    unchanged = sum(start.text(one) == tuned.text(one) for one in questions)
    is_kept |= not at_worst and 2 * unchanged > len(questions)
    return {
        "measure": "share of right answers",
        "higher_is_better": True,
        "items": count,
        "cut_off": at_worst - lost,
        "before": (kept + lost) / max(count, 1),
        "after": (kept + gained) / max(count, 1),
        "change": (gained - lost) / max(count, 1),
        "change_interval": [low, high],
        "tolerance": TOLERANCE,
        "harmed": is_harmed,
        "unsettled": not is_harmed and not is_kept,
        "examples": [],
    }


def _interval(lost: int, gained: int, count: int, among: int) -> tuple[float, float]:
    """Return an interval for a change in a paired share, with Agresti and Min's half an item added to each cell.

    Any one skill can make a loss, so the upper end holds for all of `among` skills at once. Every skill must be kept,
    so the lower end needs no such correction.
    """
    size, change = count + 2, (gained - lost) / max(count, 1)
    middle, error = (gained - lost) / size, math.sqrt(lost + gained + 1 - (gained - lost) ** 2 / size) / size
    high = middle + NormalDist().inv_cdf(1 - 0.025 / among) * error
    return max(min(middle - _Z_KEPT * error, change), -1.0), min(max(high, change), 1.0)


def _overall(parts: dict[str, Result]) -> Result:
    """Average the skills, each counting once however many items it was asked."""
    every = list(parts.values())
    means = {key: fmean(part[key] for part in every) for key in ("before", "after", "change")}
    reach = [math.hypot(*(one["change_interval"][end] - one["change"] for one in every)) / len(every) for end in (0, 1)]
    is_harmed = any(part["harmed"] for part in every)
    return (
        every[0]
        | means
        | {
            "items": sum(part["items"] for part in every),
            "cut_off": sum(part["cut_off"] for part in every),
            "change_interval": [means["change"] - reach[0], means["change"] + reach[1]],
            "harmed": is_harmed,
            "unsettled": not is_harmed and any(part["unsettled"] for part in every),
            "levels": None,
        }
    )


def _examples(
    asked: dict[str, list[Question]], parts: dict[str, Result], start: _Answers, tuned: _Answers
) -> list[dict[str, str]]:
    """Pick items that were lost, from each of the worst skills in turn."""
    worst = [skill for skill, part in parts.items() if part["harmed"]] or sorted(
        parts, key=lambda s: parts[s]["change"]
    )
    lost = [[one for one in asked[skill] if start.mark(one) and tuned.mark(one) is False] for skill in worst]
    in_turn = {own[turn].item: own[turn] for turn in range(MOST_EXAMPLES) for own in lost if turn < len(own)}
    return [
        example(" ".join([*(text for _, text in item.before), item.question]), start.text(one), tuned.text(one))
        for item, one in list(in_turn.items())[:MOST_EXAMPLES]
    ]


def repeats_itself(text: str) -> bool:
    """Return whether a word or phrase comes three times in a row, or most phrases of a longer text are repeats."""
    words = re.findall(r"[^\W\d_]+", text.lower())
    phrases = list(zip(*(words[shift:] for shift in range(4)), strict=False))
    if 2 * len(set(phrases)) < len(phrases):
        return True
    return any(
        words[start : start + size] * _REPEATS == words[start : start + size * _REPEATS]
        for size in range(1, _LONGEST_PHRASE + 1)
        for start in range(len(words) - size * _REPEATS + 1)
    )

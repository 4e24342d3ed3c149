"""Judges score answers. `finding.py` builds those that the config names, and `rewards.py` asks them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from preftune.core.errors import InputError
from preftune.data.prompts import Prompt
from preftune.sampling.sample import Sample, with_observation

Score = float | None  # higher is better; None where the judge gave no readable verdict


class Case(NamedTuple):
    """What a judge is asked about: one answer to a prompt, or two in the order in which they are shown."""

    prompt: Prompt
    answers: tuple[Sample, ...]
    environment: Any = None  # an episode's own, while it lasts

    @property
    def texts(self) -> tuple[str, ...]:
        """Return the whole text of each answer."""
        return tuple(answer.transcript for answer in self.answers)


class ScoreSink(Protocol):
    """Receives a judge's scores and what it logs."""

    step: tuple[int, int] | None  # in a run: the steps that are done, and all of them

    def keep(self, index: int, verdict: Score) -> None:
        """Store the score of the case at this index. Any thread may call it."""

    def advance(self, count: int) -> None:
        """Report that `count` cases are done. Only the calling thread may, and it raises if the job must stop."""

    def log_metric(self, name: str, value: float) -> None:
        """Log a number. Values under one name are averaged."""

    def log_extra(self, index: int, column: str, value: Any) -> None:
        """Add a column to an answer's entry in the logged samples."""


def seen_prompt(prompt: Prompt, answer: Sample) -> list[dict[str, Any]]:
    """Return the prompt's messages, with any text that an episode's environment added to them."""
    return with_observation(prompt.messages, answer.episode["observation"]) if answer.episode else prompt.messages


def refuse_images(name: str, prompt: Prompt) -> None:
    """Raise `InputError` if the prompt has an image, which this judge cannot see."""
    if prompt.example.images:
        raise InputError(f"{name} is not shown images, and {prompt.example.source} has one. Use judge.function.")


class Judge(ABC):
    """Something that scores answers: a function, a reward model or a model on a server."""

    name: str  # its setting, for messages
    label = "judge"  # its name in the metrics
    identity: object = None  # JSON values that decide a verdict. None where they are not known: then none is stored
    pairwise = False  # whether it compares two answers: 1 for the first, 0 for the second, a half for a tie
    sees_repeats = False  # whether it gets every answer of a group, and not each text once
    group_size = 1  # the answers to a prompt that it then gets at the least
    if_unreadable = ""  # what to do about it

    def bind(self, prompts: Sequence[Prompt]) -> object:  # noqa: B027
        """Tell the judge which columns the data has."""

    @abstractmethod
    def decide(self, cases: Sequence[Case], verdicts: ScoreSink) -> None:
        """Score each case, which is an answer or a pair of answers, and pass each score to `verdicts.keep`."""

    def load(self) -> None:  # noqa: B027
        """Load any model that the judge needs now, and not at its first use."""

    @abstractmethod
    def try_out(self, prompts: Sequence[Prompt]) -> None:
        """Score a made-up answer, so that a broken judge fails before the long work starts."""

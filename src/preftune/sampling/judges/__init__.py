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
    """What one verdict is about: an answer, or two in the order shown."""

    prompt: Prompt
    answers: tuple[Sample, ...]
    environment: Any = None  # an episode's own, while it lasts

    @property
    def texts(self) -> tuple[str, ...]:
        return tuple(answer.transcript for answer in self.answers)


class Verdicts(Protocol):
    step: tuple[int, int] | None  # in a run: the steps that are done, and all of them

    def keep(self, place: int, verdict: Score) -> None:
        """From any thread."""

    def advance(self, count: int) -> None:
        """From the calling thread, between pieces of work. It raises if the job is to stop."""

    def log_metric(self, name: str, value: float) -> None:
        """Values under one name are averaged."""

    def log_extra(self, place: int, column: str, value: Any) -> None:
        """For an answer's entry in the logged samples."""


def seen_prompt(prompt: Prompt, answer: Sample) -> list[dict[str, Any]]:
    """Its messages, with what an episode's environment added to them."""
    return with_observation(prompt.messages, answer.episode["observation"]) if answer.episode else prompt.messages


def refuse_images(name: str, prompt: Prompt) -> None:
    if prompt.example.images:
        raise InputError(f"{name} is not shown images, and {prompt.example.source} has one. Use judge.function.")


class Judge(ABC):
    name: str  # its setting, for messages
    label = "judge"  # its name in the metrics
    identity: object = None  # JSON values that decide a verdict. None where they are not known: then none is stored
    pairwise = False  # whether it compares two answers: 1 for the first, 0 for the second, a half for a tie
    sees_repeats = False  # whether it gets every answer of a group, and not each text once
    group_size = 1  # the answers to a prompt that it then gets at the least
    if_unreadable = ""  # what to do about it

    def bind(self, prompts: Sequence[Prompt]) -> object:  # noqa: B027
        """Learn which columns the data has."""

    @abstractmethod
    def decide(self, cases: Sequence[Case], verdicts: Verdicts) -> None:
        """Give a verdict on each case."""

    @abstractmethod
    def try_out(self, prompts: Sequence[Prompt]) -> None:
        """Fail now, before long work, if it is going to."""

"""Judges give verdicts. `finding.py` builds the one that the config names, and `rewards.py` asks it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from preftune.core.errors import InputError
from preftune.data.prompts import Prompt

Score = float | None  # higher is better; None where the judge gave no readable verdict


class Case(NamedTuple):
    """What one verdict is about: an answer, or two in the order shown."""

    prompt: Prompt
    texts: tuple[str, ...]


class Verdicts(Protocol):
    def keep(self, place: int, verdict: Score) -> None:
        """From any thread."""

    def advance(self, count: int) -> None:
        """From the calling thread, between pieces of work. It raises if the job is to stop."""


def refuse_pictures(name: str, prompt: Prompt) -> None:
    if prompt.example.pictures:
        raise InputError(f"{name} is not shown pictures, and {prompt.example.source} has one. Use judge.function.")


class Judge(ABC):
    name: str  # its setting, for messages
    identity: object = None  # JSON values that decide a verdict. None where they are not known: then none is stored
    pairwise = False  # whether it compares two answers: 1 for the first, 0 for the second, a half for a tie
    length_penalty = 0.0
    if_unreadable = ""  # what to do about it

    @abstractmethod
    def decide(self, cases: Sequence[Case], verdicts: Verdicts) -> None:
        """Give a verdict on each case."""

    @abstractmethod
    def try_out(self, prompt: Prompt) -> None:
        """Fail now, before long work, if it is going to."""


JudgeFunction = Callable[..., object]

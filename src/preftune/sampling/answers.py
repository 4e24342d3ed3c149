"""Answers to prompts, by whichever writer, of which only those that the journal lacks are written."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from preftune.core.console import Advance, log, progress
from preftune.core.types import Example
from preftune.data.prompts import Prompt
from preftune.sampling.journal import Journal, key_of


@dataclass(frozen=True)
class Sample:
    tokens: list[int]  # with the one that ended it. From a server, those of the text, if there is a tokenizer
    text: str
    ended: bool
    filtered: bool = False  # whether a server's content filter stopped it


class Wanted(NamedTuple):
    prompt: Prompt
    numbers: Sequence[int]  # of its answers. Each number has its own random stream


# Takes a place among the wanted, an answer's number, and the answer.
Keep = Callable[[int, int, Sample], None]


class Writer(ABC):
    """A model with its sampling settings."""

    identity: Any  # JSON values: all that decides an answer, beside its prompt and number

    @abstractmethod
    def write(self, wanted: Sequence[Wanted], keep: Keep, advance: Advance) -> None:
        """`keep` may be called from any thread, and `advance` from this one only."""


def answer(writer: Writer, wanted: Sequence[Wanted], journal: Journal) -> list[list[Sample]]:
    """Each prompt's answers, in the order of their numbers."""
    identity = key_of(writer.identity)

    def key(prompt: Prompt, number: int) -> str:
        return key_of(identity, prompt.key, number)

    lacking = [Wanted(one, [n for n in numbers if key(one, n) not in journal.entries]) for one, numbers in wanted]
    lacking = [one for one in lacking if one.numbers]
    total, missing = (sum(len(one.numbers) for one in part) for part in (wanted, lacking))
    if 0 < missing < total:
        log.info(f"{total - missing:,} of {total:,} answers are already in {journal.path}.")

    def keep(place: int, number: int, sample: Sample) -> None:
        journal.add(key(lacking[place].prompt, number), vars(sample))

    if lacking:
        # A batch's answers end together, so the first few say nothing of the time that is left.
        with progress("sampling", total, total - missing, estimates=False) as advance:
            writer.write(lacking, keep, advance)
    return [[Sample(**journal.entries[key(prompt, n)]) for n in numbers] for prompt, numbers in wanted]


def stop_tokens(listed: Iterable[int | None], tokenizer: Any, examples: Iterable[Example]) -> set[int]:
    """The model's `listed` end tokens, and the template's end of turn, which a base model's config does not list."""
    stops = {*listed, tokenizer.eos_token_id}
    special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    endings = [set(example.answers[0].tokens[-2:].tolist()) for example in examples if not example.final_token]
    stops |= {token for token in special if 2 * sum(token in ending for ending in endings) > len(endings)}
    return {int(token) for token in stops if token is not None}

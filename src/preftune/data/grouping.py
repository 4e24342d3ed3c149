"""Groups attempts, in any order, into the examples of each task. Records are held in a temporary file meanwhile."""

from __future__ import annotations

import math
import pickle
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, NamedTuple

import xxhash

from preftune.core.errors import InputError
from preftune.data.audit.findings import Location
from preftune.data.config import DataConfig
from preftune.data.formats.attempts import answer_starts
from preftune.data.formats.marks import without_mark
from preftune.data.formats.messages import answer_from_turns
from preftune.data.formats.records import MAX_ANSWERS, THOUGHT_KEYS, Message, Record, rank_by_reward
from preftune.data.io.rows import RowError
from preftune.data.io.values import common_prefix_length
from preftune.data.templated import Records


class OneAttempt(RowError):
    """A row that is dropped because there is no other attempt to rank it against."""

    kind = "one_attempt"


class Tied(RowError):
    """A row that is dropped because all attempts at its task have the same reward."""

    kind = "tied"


class NotGood(RowError):
    """A row that is dropped because only good attempts are kept."""

    kind = "not_good"


class Attempt(NamedTuple):
    """An attempt's reward, and where to find its record."""

    location: Location
    offset: int  # of its pickled record in the temporary file
    setting: int  # a hash of what attempts must share to be ranked together
    reward: float


def group_attempts(records: Records, config: DataConfig, folder: Path) -> Records:
    """Group attempts by task, and yield them as ranked, labelled or good-only records, as `data.attempts` says.

    Rows that cannot be read come first. Tasks follow in the order of their first rows.
    """
    use = config.attempts or "ranked"
    if use == "ranked" and config.min_reward is not None:
        raise InputError("data.min_reward has no effect where attempts are ranked. Remove it, or use kto or sft.")
    tasks: dict[int, list[Attempt]] = defaultdict(list)
    with tempfile.TemporaryFile(dir=folder) as file:
        for location, record in records:
            if isinstance(record, RowError):
                yield location, record
                continue
            prompt = _prompt_hash(record)
            record.task = record.task or prompt
            setting = _setting_hash(record) if config.version > 2 and not record.images else prompt
            tasks[record.task].append(Attempt(location, file.tell(), setting, record.answers[0].reward or 0.0))
            pickle.dump(record, file)
        rewards = {attempt.reward for attempts in tasks.values() for attempt in attempts}
        # If every reward is 0 or 1, the scale is 0 to 1, even if only one of the two occurs.
        ends = (0.0, 1.0) if rewards <= {0, 1} else (min(rewards), max(rewards))
        for attempts in tasks.values():
            by_setting: dict[int, list[Attempt]] = defaultdict(list)
            for attempt in attempts:
                by_setting[attempt.setting].append(attempt)
            labels = _labels(attempts, config.min_reward, ends)
            for alike in by_setting.values():
                loaded = _loaded(file, alike, findings=("other_prompt",) if len(by_setting) > 1 else ())
                if config.version < 3:
                    loaded = _after_shared_turns(loaded, _loaded(file, alike, findings=()))
                if use == "ranked":
                    yield from _ranked(alike, loaded, alone=len(by_setting) == 1)
                    continue
                for attempt, record in zip(alike, loaded, strict=True):
                    yield attempt.location, _labelled(record, labels[attempt], only_good=use == "good")


def with_answers(record: Record, indices: Sequence[int]) -> Record:
    """Return a task's record with only the attempts at `indices`, ranked again by reward."""
    answers = [replace(record.answers[index]) for index in indices]
    rank_by_reward(answers, [answer.reward or 0.0 for answer in answers])
    return replace(record, answers=answers, rows=[record.rows[index] for index in indices])


def _words(record: Record) -> object:
    return list(map(_said, record.prompt)) if isinstance(record.prompt, list) else record.prompt


def _prompt_hash(record: Record) -> int:
    shared = _words(record), record.tools, record.template_kwargs, [image.content for image in record.images]
    return xxhash.xxh3_64_intdigest(ascii(shared).encode())


def _setting_hash(record: Record) -> int:
    """Return a hash of the system messages, tools and template settings.

    User messages are left out, since a simulated user words them differently in each attempt.
    """
    turns = record.prompt if isinstance(record.prompt, list) else []
    instructions = [_said(turn) for turn in turns if turn["role"] in ("system", "developer")]
    shared = instructions, record.tools, record.template_kwargs, record.templated
    return xxhash.xxh3_64_intdigest(ascii(shared).encode())


def _said(turn: Message) -> list[object]:
    """Return the parts of a message that the model sees, without log metadata such as its time."""
    return [turn.get(key) for key in ("role", "content", "name", "tool_calls", *THOUGHT_KEYS)]


def _labels(attempts: list[Attempt], least: float | None, ends: tuple[float, float]) -> dict[Attempt, bool | None]:
    """Return whether each of a task's attempts is good: its reward is at least `least`, or else above the task's mean.

    Without `least`, tied attempts are good at the data's best reward, bad at its worst, and otherwise None.
    """
    if least is not None:
        return {attempt: attempt.reward >= least for attempt in attempts}
    if len({attempt.reward for attempt in attempts}) == 1:
        is_worst, is_best = (attempts[0].reward == end for end in ends)
        return dict.fromkeys(attempts, None if is_worst == is_best else is_best)
    mean = math.fsum(attempt.reward / len(attempts) for attempt in attempts)
    return {attempt: attempt.reward > mean and not math.isclose(attempt.reward, mean) for attempt in attempts}


def _loaded(file: IO[bytes], attempts: list[Attempt], findings: tuple[str, ...]) -> Iterator[Record]:
    for attempt in attempts:
        file.seek(attempt.offset)
        record = pickle.load(file)
        record.findings += findings
        yield record


def _after_shared_turns(records: Iterator[Record], copies: Iterator[Record]) -> Iterator[Record]:
    """Extend each prompt through the last user message that all of `copies` share: the rule of `data.version=2`."""
    first, shared = None, math.inf
    for record in copies:
        said = list(map(_said, record.answers[0].messages()))
        first = first or said
        shared = min(shared, common_prefix_length(first, said), len(said) - 1)
    for record in records:
        turns = record.answers[0].messages()
        starts = answer_starts(turns)
        if isinstance(record.prompt, list):
            cut = max((start for start in starts if start <= shared), default=0)
            record.prompt = list(map(without_mark, record.prompt + turns[:cut]))
            record.answers = [replace(answer_from_turns(turns[cut:], ""), reward=record.answers[0].reward)]
            if any(start > cut for start in starts):
                record.findings += ("parted_early",)
        yield record


def _ranked(attempts: list[Attempt], records: Iterator[Record], alone: bool) -> Records:
    if len(attempts) == 1:
        why = "" if alone else "its task's other attempts have other system messages, tools or images. "
        yield attempts[0].location, OneAttempt(f"{why}kto and sft learn from such attempts")
        return
    kept: list[Record] = []
    rows: list[Location] = []
    for attempt, record in zip(attempts, records, strict=True):
        if len(kept) == MAX_ANSWERS:
            yield attempt.location, RowError(f"its task has more than {MAX_ANSWERS} attempts, which is the limit")
        elif kept and record.weight != kept[0].weight:
            yield attempt.location, RowError("it differs between attempts that are ranked together", "weight")
        else:
            kept.append(record)
            rows.append(attempt.location)
    findings = tuple(dict.fromkeys(finding for record in kept for finding in record.findings))
    # The task's prompt counts towards every attempt's length, so use the shortest.
    shortest = min(kept, key=lambda record: len(str(_words(record))))
    answers = [
        replace(record.answers[0], own_prompt=None if _words(record) == _words(shortest) else record.prompt)
        for record in kept
    ]
    task = replace(shortest, answers=answers, findings=findings, rows=rows)
    if len({answer.reward for answer in task.answers}) == 1:
        yield from ((row, Tied("all attempts at its task have one reward")) for row in rows)
    else:
        yield rows[0], with_answers(task, range(len(rows)))


def _labelled(record: Record, label: bool | None, only_good: bool) -> Record | RowError:
    if label is None:
        return Tied("all attempts at its task have one reward. To say which rewards are good, set data.min_reward")
    if only_good:
        return record if label else NotGood()
    record.answers[0].label = label
    return record

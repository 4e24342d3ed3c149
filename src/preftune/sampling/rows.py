"""Sampled answers as rows that train as they are, with a count of all that was left out."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from preftune.core.console import log
from preftune.core.errors import RunError
from preftune.core.paths import write_atomically
from preftune.data.prompts import Prompt
from preftune.sampling.counts import REASONS, counts_line
from preftune.sampling.journal import Journal
from preftune.sampling.judges.rewards import Group, Judges, Rewards
from preftune.sampling.sample import Sample, written_answers

Row = dict[str, Any]


def judge_groups(
    judges: Judges, groups: Sequence[Group], journal: Journal, must_stop: Callable[[], object] = lambda: None
) -> tuple[list[Group], Rewards]:
    """Judge the answers, except those that a server's content filter stopped. Return those groups and the rewards."""
    whole = [Group(prompt, [one for one in answers if not one.filtered]) for prompt, answers in groups]
    return whole, judges.rewards(whole, journal, must_stop)


def scored_rows(groups: Sequence[Group], rewards: Rewards, count: int) -> tuple[list[Row], dict[str, int]]:
    """Return the training rows, and counts of the answers kept and dropped.

    A prompt gets a row if its answers differ in reward, or if only one answer was asked for.
    """
    counts = Counter({"sampled": count * len(groups), "kept": 0, "unfinished": 0} | dict.fromkeys(REASONS, 0))
    rows = []
    for (prompt, answers), totals in zip(groups, rewards.totals, strict=True):
        distinct = {(one.key, one.ended): (one, total) for one, total in zip(answers, totals, strict=True)}.values()
        scored = [(one, total) for one, total in distinct if total is not None]
        counts.update(filtered=count - len(answers), duplicate=len(answers) - len(distinct))
        counts.update(unreadable=len(distinct) - len(scored), unfinished=sum(not one.ended for one in answers))
        is_kept = len({total for _, total in scored}) > (count > 1)
        counts["kept" if is_kept else "tied"] += len(scored)
        if is_kept:
            rows.append(_row(prompt, *zip(*scored, strict=True)))
    log.info(f"{counts_line(counts)} {len(rows):,} of {len(groups):,} prompts are left.")
    for limit, number in Counter(_limit(one) for group in groups for one in group.answers if not one.ended).items():
        log.info(f"Unfinished at {limit}, and judged as they stand: {number:,}.")
    return rows, dict(counts)


def unscored_rows(groups: Sequence[Group]) -> list[Row]:
    """Return a row for each prompt with all its answers, and warn of those that did not end."""
    cut = (answer for group in groups for answer in group.answers if not answer.ended)
    reasons = Counter(REASONS["filtered"] if one.filtered else f"unfinished at {_limit(one)}" for one in cut)
    for why, count in reasons.items():
        log.warning(f'{count:,} answers are {why}. They are kept, with "ended": false.')
    return [_row(prompt, answers) for prompt, answers in groups]


def _limit(sample: Sample) -> str:
    """Name the setting that cut an answer off."""
    if sample.episode is None:
        return "sample.max_tokens"
    if (reason := sample.episode["reason"]) == "max_tokens":
        return "sample.max_tokens (which also counts the tokens of tools' results and replies)"
    return f"env.{reason}"


def _row(prompt: Prompt, samples: Sequence[Sample], rewards: Sequence[float] = ()) -> Row:
    ids, answers = written_answers(samples)
    for answer, reward in zip(answers, rewards, strict=False):
        answer["reward"] = reward
    return prompt.with_answers(answers) | ({"prompt_ids": ids} if ids else {})


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    """Write rows as JSON Lines, atomically. A value that JSON cannot express, such as a date, is written as text."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, (json_line(row) for row in rows))
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror}. Make room, and go on.") from None


def json_line(row: Row) -> str:
    """Format a row as one line of JSON that UTF-8 can encode."""
    return json.dumps(row, ensure_ascii=False, default=str).encode(errors="backslashreplace").decode() + "\n"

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
from preftune.sampling.journal import Journal
from preftune.sampling.judges import Judge
from preftune.sampling.judges.rewards import Group, rewards_of

Row = dict[str, Any]

_REASONS = {
    "unfinished": "unfinished at sample.max_tokens",
    "duplicate": "duplicates",
    "unreadable": "with no readable verdict",
    "tied": "with no better or worse answer beside them",
}


def scored_rows(
    judge: Judge, groups: Sequence[Group], journal: Journal, must_stop: Callable[[], object] = lambda: None
) -> tuple[list[Row], dict[str, int]]:
    """A row for each prompt whose answers differ in reward, or that has only one by design, and the counts."""
    counts = Counter({"sampled": sum(len(group.answers) for group in groups), "kept": 0} | dict.fromkeys(_REASONS, 0))
    distinct = []
    for prompt, answers in groups:
        ended = [answer for answer in answers if answer.ended]
        own = list({answer.text: answer for answer in ended}.values())
        counts.update(unfinished=len(answers) - len(ended), duplicate=len(ended) - len(own))
        if len(own) == 1 < len(answers):  # not worth a verdict
            counts["tied"] += 1
        elif own:
            distinct.append((Group(prompt, own), len(answers) == 1))

    rows, every = [], rewards_of(judge, [group for group, _ in distinct], journal, must_stop)
    for ((prompt, answers), is_alone), rewards in zip(distinct, every, strict=True):
        scored = [(answer.text, reward) for answer, reward in zip(answers, rewards, strict=True) if reward is not None]
        counts["unreadable"] += len(answers) - len(scored)
        is_kept = len({reward for _, reward in scored}) > (not is_alone)
        counts["kept" if is_kept else "tied"] += len(scored)
        if is_kept:
            rows.append(prompt.with_answers([{"text": text, "reward": reward} for text, reward in scored]))
    log.info(f"{counts_line(counts)} {len(rows):,} of {len(groups):,} prompts are left.")
    return rows, dict(counts)


def unscored_rows(groups: Sequence[Group]) -> list[Row]:
    """Every answer, as it came."""
    if cut := sum(not answer.ended for group in groups for answer in group.answers):
        log.warning(f'{cut:,} answers are {_REASONS["unfinished"]}. They are kept, with "ended": false.')
    return [
        prompt.with_answers([{"text": answer.text, "ended": answer.ended} for answer in answers])
        for prompt, answers in groups
    ]


def counts_line(counts: dict[str, int]) -> str:
    dropped = ", ".join(f"{counts[reason]:,} {said}" for reason, said in _REASONS.items() if counts[reason])
    return f"Kept {counts['kept']:,} of {counts['sampled']:,} answers" + (f"; dropped {dropped}." if dropped else ".")


def nothing_left(counts: dict[str, int]) -> str:
    """Why there is no row, and what to change."""
    fixes = {
        "unfinished": "Raise sample.max_tokens.",
        "duplicate": "Raise sample.temperature.",
        "unreadable": "Check the judge.",
        "tied": "Raise sample.count, or use a judge that gives partial credit.",
    }
    commonest = max(fixes, key=counts.__getitem__)
    return f"No prompt has answers that differ in reward. {counts_line(counts)} {fixes[commonest]}"


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    """Whole or absent. A column that JSON cannot express, such as a date, is written as text."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, (_line(row) for row in rows))
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror}. Make room, and go on.") from None


def _line(row: Row) -> str:
    return json.dumps(row, ensure_ascii=False, default=str).encode(errors="backslashreplace").decode() + "\n"

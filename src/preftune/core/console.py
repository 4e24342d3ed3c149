"""Notices and progress on standard error. A user's text is never read as markup or escape codes."""

from __future__ import annotations

import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.text import Text

from preftune.core.secrets import redacted

log = logging.getLogger("preftune")
stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PLAIN_LINE_SECONDS = 10.0


def printable(text: str) -> str:
    """Return `text` with control characters escaped, so that a terminal displays them and does not act on them."""
    return _CONTROL.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


def is_main_process() -> bool:
    """Return whether this process has rank 0, or is the only one."""
    return os.environ.get("RANK", "0") == "0"


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if is_main_process():
            label = ("warning: ", "yellow") if record.levelno >= logging.WARNING else ""
            stderr.print(Text.assemble(label, printable(redacted(record.getMessage()))))


log.addHandler(_Handler())
log.setLevel(logging.INFO)


class Advance(Protocol):
    """The callback that `progress` yields: it adds `amount` to the count, and can show a status."""

    def __call__(self, amount: int = 1, status: str = "") -> None: ...


@contextmanager
def progress(title: str, total: int | None, done: int = 0, estimates: bool = True) -> Iterator[Advance]:
    """Show progress, and yield a function that advances it.

    A terminal gets a bar. Other output gets a plain line for each status, and otherwise at most one every ten seconds.
    Without a title, nothing is shown.
    """
    if not (title and is_main_process() and log.isEnabledFor(logging.INFO)):
        yield lambda amount=1, status="": None
    elif stderr.is_terminal:
        status_column = TextColumn("{task.fields[status]}", markup=False)
        columns = [TextColumn(title, markup=False), BarColumn(), MofNCompleteColumn(), status_column]
        bar = Progress(
            *columns,
            TimeRemainingColumn() if estimates else TimeElapsedColumn(),
            console=stderr,
            speed_estimate_period=3600,
        )
        with bar:
            task = bar.add_task(title, total=total, completed=done, status="")

            def advance(amount: int = 1, status: str = "") -> None:
                bar.advance(task, amount)
                if status:
                    bar.update(task, status=status)

            yield advance
    else:
        yield _plain_lines(title, total, done, estimates)


def _plain_lines(title: str, total: int | None, first: int, estimates: bool) -> Advance:
    started = last_line = time.monotonic()
    done = first

    def advance(amount: int = 1, status: str = "") -> None:
        nonlocal done, last_line
        done += amount
        now = time.monotonic()
        if not status and now - last_line < _PLAIN_LINE_SECONDS:
            return
        last_line = now
        parts = [f"{title} {done}/{total}" if total else f"{title} {done}", status]
        if not estimates:
            parts.append(f"after {timedelta(seconds=round(now - started))}")
        elif total and done > first:
            parts.append(f"{timedelta(seconds=round((now - started) / (done - first) * (total - done)))} left")
        stderr.print("  ".join(part for part in parts if part))

    return advance

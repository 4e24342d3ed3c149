"""What every command that can be resumed does around its work: the lock, signals, status and the check of identity."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from preftune.core import world
from preftune.core.console import log
from preftune.core.errors import InputError, first_line
from preftune.core.run_folder import OutFolder
from preftune.training.stopping import Interruption

_FINGERPRINTED = {
    "model": "the model's weights, config or code",
    "reference": "the reference model",
    "data": "the training examples (the file, its template or settings, or eval.holdout)",
    "teacher": "the teacher",
    "teacher_context": "the text that only the teacher sees",
    "mix": "the sources of mix and train.rehearse, or their examples,",
    "rehearsed": "the model whose answers are rehearsed",
    "margins": "the data's margins",
    "prompts": "the prompts",
    "columns": "the data's other columns, which the judge reads,",
    "held_out": "the held-out data",
}


@contextmanager
def claimed(folder: OutFolder, resume: bool, interruption: Interruption) -> Iterator[None]:
    """Lock the folder and listen for signals within this context."""
    world.on_main(folder.lock)
    try:
        world.on_main(lambda: folder.check_usable(resume))  # another process may have come and gone meanwhile
        with interruption.listening():
            yield
    finally:
        folder.unlock()


@contextmanager
def failure_recorded(update_record: Callable[..., object]) -> Iterator[None]:
    """Record any error that ends this context as the run's failure, and raise it again."""
    try:
        yield
    except BaseException as error:
        with suppress(OSError):  # the disk may be the cause
            update_record(status="failed", error=first_line(error))
        raise


def check_unchanged(folder: OutFolder, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Raise `InputError` if the fingerprints or the `settings` in `now` differ from those in `then`."""
    changes = [f"{what} changed" for key, what in _FINGERPRINTED.items() if key in then and then[key] != now.get(key)]
    if changes := changes + list(differences(then["settings"], json.loads(json.dumps(now["settings"])))):
        raise InputError(
            f"Cannot resume {folder.path}: {'; '.join(changes)}. Restore what it was started with, or start again "
            "with another --out."
        )


def differences(before: Any, now: Any, key: str = "") -> Iterator[str]:
    """Yield a description of each setting that has changed. Keys that `before` lacks are not compared."""
    if isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        before, now = dict(enumerate(before)), dict(enumerate(now))
    if isinstance(before, dict) and isinstance(now, dict):
        renamed = before.get("name") != now.get("name")
        for name in ["name"] if renamed else before:
            yield from differences(before.get(name), now.get(name), f"{key}.{name}".lstrip("."))
    elif before != now:
        yield f"{key} was {json.dumps(before)} and is now {json.dumps(now)}"


@contextmanager
def quiet() -> Iterator[None]:
    """Hide warnings within this context. It is for a dry run, since the real run repeats them."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)

"""Agreement among the processes of a run. With one process, each function is the plain call."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch.distributed as dist

from preftune.core.errors import InputError, Interrupted, RunError

T = TypeVar("T")
# Where the processes wait for each other. `parallel/job.py` sets one with no time limit; None is torch's default.
group: dist.ProcessGroup | None = None


_alone = ContextVar("alone", default=False)


def size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() and not _alone.get() else 1


@contextmanager
def alone() -> Iterator[None]:
    """For work in which this process waits for no other."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def rank() -> int:
    return dist.get_rank() if size() > 1 else 0


def all_gather(value: T) -> list[T]:
    """Every process's value, on every process."""
    if size() == 1:
        return [value]
    values: list[Any] = [None] * size()
    dist.all_gather_object(values, value, group)
    return values


def on_main(work: Callable[[], T], *, share: bool = True) -> T:
    """Do the work on the first process alone. All get its error or, with `share`, its result (else None)."""
    if size() == 1:
        return work()
    result: Any = None
    failure = None
    if rank() == 0:
        try:
            result = work()
        except (InputError, RunError, OSError) as error:
            failure = error
    message: list[Any] = [result if share else None, failure]
    dist.broadcast_object_list(message, group=group)
    if message[1] is not None:
        raise message[1]
    return result if rank() == 0 else message[0]


def on_each(work: Callable[[slice], T]) -> list[T]:
    """Each process does its slice of some list, alone. All get every result, or else the first error."""
    if size() == 1:
        return [work(slice(0, None, 1))]
    own = slice(rank(), None, size())
    try:
        with alone():
            outcome: tuple[Any, Exception | None] = work(own), None
    except (InputError, RunError, Interrupted) as error:
        outcome = None, error
    results, failures = zip(*all_gather(outcome), strict=True)
    if failure := next(filter(None, failures), None):
        raise failure
    return list(results)

"""Shares work and results among the processes of a run. Every function also works with a single process."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch.distributed as dist

from preftune.core.errors import InputError, Interrupted, RunError

T = TypeVar("T")
# The group for these collectives. Joining a distributed run sets one with no time limit; None is torch's default.
group: dist.ProcessGroup | None = None


_alone = ContextVar("alone", default=False)


def size() -> int:
    """Return the number of processes, or 1 inside `alone`."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() and not _alone.get() else 1


@contextmanager
def alone() -> Iterator[None]:
    """Make this module act as if there were only one process, for work in which the others take no part."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def rank() -> int:
    """Return this process's rank, or 0 inside `alone`."""
    return dist.get_rank() if size() > 1 else 0


def all_gather(value: T) -> list[T]:
    """Return every process's value, in rank order, on every process."""
    if size() == 1:
        return [value]
    values: list[Any] = [None] * size()
    dist.all_gather_object(values, value, group)
    return values


def on_main(work: Callable[[], T], *, share: bool = True) -> T:
    """Call `work` on rank 0 only, and return its result.

    Its `InputError`, `RunError` or `OSError` is raised on every rank. Without `share`, other ranks return None.
    """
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
    """Call `work` on every rank with that rank's slice of a list, and return all the results on every rank.

    `work` runs inside `alone`. If any rank raises one of preftune's own errors, every rank raises the first.
    """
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

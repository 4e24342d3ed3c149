"""Calls into a user's judges, tools and environments, which may be async and may fail in any way."""

from __future__ import annotations

import asyncio
import inspect
import threading
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import cache
from queue import SimpleQueue
from typing import Any

from preftune.core.errors import first_line

# A call of exit() must not end the command as a success.
FAILURES = Exception, SystemExit


def described(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"it called exit({'' if error.code is None else repr(error.code)})"
    return f"{type(error).__name__}: {first_line(error).rstrip('.')}"


def name_of(function: Any) -> str:
    function = getattr(function, "func", function)  # of a partial
    return str(getattr(function, "__name__", type(function).__name__))


def started(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
    """A plain function has ended when this returns. An async one goes on beside the caller."""
    future: Future[Any] = Future()

    async def finish(awaitable: Awaitable[Any]) -> None:
        try:
            future.set_result(await awaitable)
        except BaseException as error:  # SystemExit would end the event loop, and the caller would wait for ever
            future.set_exception(error if isinstance(error, FAILURES) else RuntimeError(described(error)))

    try:
        result = function(*arguments, **keywords)
    except FAILURES as error:
        future.set_exception(error)
        return future
    if inspect.isawaitable(result):
        asyncio.run_coroutine_threadsafe(finish(result), _event_loop())
    else:
        future.set_result(result)
    return future


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the process, since async clients are tied to their loop. In a thread, since a notebook has its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


class Worker:
    """A thread for one environment's calls, which may hold what only that thread can use, such as an SQLite file."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self._idle = timeout, threading.Event()
        self._jobs: SimpleQueue[Callable[[], None] | None] | None = None

    def call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        """The future ends within the time limit. A plain function cannot be stopped, so its thread is left to it."""
        if self._jobs is None or not self._idle.is_set():
            self._jobs, self._idle = SimpleQueue(), threading.Event()
            threading.Thread(target=_serve, args=(self._jobs,), daemon=True).start()
            weakref.finalize(self, self._jobs.put, None)
        future: Future[Any] = Future()
        idle, late = self._idle, TimeoutError(f"no result within {self._timeout:g} seconds")

        def end(result: Any, error: BaseException | None) -> None:
            timer.cancel()
            with suppress(InvalidStateError):
                future.set_exception(error) if error else future.set_result(result)

        def job() -> None:
            running = started(function, *arguments, **keywords)
            idle.set()
            running.add_done_callback(lambda own: end(own.exception() or own.result(), own.exception()))

        timer = threading.Timer(self._timeout, end, (None, late))
        timer.daemon = True
        timer.start()
        idle.clear()
        self._jobs.put(job)
        return future


def _serve(jobs: SimpleQueue[Callable[[], None] | None]) -> None:
    for job in iter(jobs.get, None):
        job()

"""Calls into a user's judges, tools and environments, which may be async and may fail in any way."""

from __future__ import annotations

import asyncio
import inspect
import sys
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
_PATIENCE_SECONDS = 0.05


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
            if not future.done():
                future.set_exception(error if isinstance(error, FAILURES) else RuntimeError(described(error)))

    try:
        result = function(*arguments, **keywords)
    except FAILURES as error:
        future.set_exception(error)
        return future
    if inspect.isawaitable(result):
        task = asyncio.run_coroutine_threadsafe(finish(result), _event_loop())
        future.add_done_callback(lambda own: own.cancelled() and task.cancel())
    else:
        future.set_result(result)
    return future


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the process, since async clients are tied to their loop. In a thread, since a notebook has its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


class _Turns:
    """Plain functions take turns, since many share state, as by redirecting what is printed. A slow one is passed."""

    def __init__(self) -> None:
        self._lock, self._ended, self._stdout = threading.Lock(), threading.Event(), sys.stdout
        self._ended.set()

    def take(self, ended: threading.Event, timeout: float) -> None:
        with self._lock:
            if not self._ended.wait(_PATIENCE_SECONDS) and sys.stdout is not self._stdout:
                self._ended.wait(timeout)
            self._ended, self._stdout = ended, sys.stdout


_turns = _Turns()


class Worker:
    """A thread for one environment's calls, which may hold what only that thread can use, such as an SQLite file."""

    def __init__(self, timeout: float, threads: bool = True) -> None:
        """Without `threads`, a plain function runs in the caller's, for as long as it takes."""
        self._timeout, self._threads, self._idle = timeout, threads, threading.Event()
        self._jobs: SimpleQueue[Callable[[], None] | None] | None = None

    def call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        """The future ends within the time limit. A plain function cannot be stopped, so its thread is left to it."""
        if self._threads and (self._jobs is None or not self._idle.is_set()):
            self._jobs = SimpleQueue()
            threading.Thread(target=_serve, args=(self._jobs,), daemon=True).start()
            weakref.finalize(self, self._jobs.put, None)
        future: Future[Any] = Future()
        running: list[Future[Any]] = []
        self._idle = idle = threading.Event()

        def end(own: Future[Any] | None) -> None:
            timer.cancel()
            with suppress(InvalidStateError):
                if own is None or own.cancelled():
                    future.set_exception(TimedOut(f"no result within {self._timeout:g} seconds"))
                    for call in running:
                        call.cancel()
                elif error := own.exception():
                    future.set_exception(error)
                else:
                    future.set_result(own.result())

        def job() -> None:
            _turns.take(idle, self._timeout)
            if self._threads:
                timer.start()
            running.append(started(function, *arguments, **keywords))
            idle.set()
            if not self._threads:
                timer.start()
            running[0].add_done_callback(end)

        timer = threading.Timer(self._timeout, end, (None,))
        timer.daemon = True
        job() if self._jobs is None else self._jobs.put(job)
        return future


class TimedOut(TimeoutError):
    """A call passed its worker's limit."""


def _serve(jobs: SimpleQueue[Callable[[], None] | None]) -> None:
    for job in iter(jobs.get, None):
        job()
        del job  # it holds the worker, whose end stops this thread

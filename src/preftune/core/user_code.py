"""Calls into a user's judges, tools and environments, which may be async and may fail in any way."""

from __future__ import annotations

import inspect
import sys
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, InvalidStateError, wait
from contextlib import suppress
from contextvars import ContextVar
from queue import SimpleQueue
from typing import Any

from preftune.core.errors import first_line
from preftune.core.event_loops import AsyncCall, as_failure

# A call of exit() must not end the command as a success.
FAILURES = Exception, SystemExit
_PATIENCE_SECONDS = 0.05
_TICKS = 20  # how many times a call is polled within its time limit
_awaited: ContextVar[list[AsyncCall] | None] = ContextVar("awaited", default=None)  # started by a worker's current call


def described(error: BaseException) -> str:
    """Return a one-line description of an error from the user's code."""
    if isinstance(error, SystemExit):
        return f"it called exit({'' if error.code is None else repr(error.code)})"
    return f"{type(error).__name__}: {first_line(error).rstrip('.')}"


def name_of(function: Any) -> str:
    """Return the name of a function, a `functools.partial` or a callable object."""
    function = getattr(function, "func", function)  # of a partial
    return str(getattr(function, "__name__", type(function).__name__))


class Terminated(SystemExit):
    """The exception raised when a signal asks the process to end. Unlike `exit()` in the user's code, it propagates."""


def started(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
    """Call `function`, and return a future of its result or exception.

    A synchronous function has finished when this returns. An async one continues on a background event loop.
    """
    future: Future[Any] = Future()
    try:
        result = function(*arguments, **keywords)
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt | Terminated) and threading.current_thread() is threading.main_thread():
            raise
        future.set_exception(as_failure(error))
        return future
    if inspect.isawaitable(result):
        call = AsyncCall(result, future)
        if (awaited := _awaited.get()) is not None:
            awaited.append(call)
    else:
        future.set_result(result)
    return future


class _Gate:
    """A gate that runs synchronous user functions one at a time, since many share state such as `sys.stdout`.

    If one is slow, the next starts anyway. It waits up to its time limit if the slow one has redirected `sys.stdout`.
    """

    def __init__(self) -> None:
        self._lock, self._ended, self._stdout = threading.Lock(), threading.Event(), sys.stdout
        self._ended.set()

    def enter(self, ended: threading.Event, timeout: float) -> None:
        with self._lock:
            if not self._ended.wait(_PATIENCE_SECONDS) and sys.stdout is not self._stdout:
                self._ended.wait(timeout)
            self._ended, self._stdout = ended, sys.stdout


_gate = _Gate()


class Worker:
    """A thread for one environment's calls, which may hold what only that thread can use, such as an SQLite file."""

    def __init__(self, timeout: float, threads: bool = True) -> None:
        """Set the time limit of each call.

        Without `threads`, synchronous functions run in the caller's thread, with no limit.
        """
        self._timeout, self._threads, self._idle = timeout, threads, threading.Event()
        self._jobs: SimpleQueue[Callable[[], None] | None] | None = None

    def call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        """Start `function`, and return a future that holds its result, its error or `TimedOut`.

        A synchronous function cannot be stopped. If it overruns, it keeps its thread and later calls get a new one.
        """
        if self._threads and (self._jobs is None or not self._idle.is_set()):
            self._jobs = SimpleQueue()
            threading.Thread(target=_serve, args=(self._jobs,), daemon=True).start()
            weakref.finalize(self, self._jobs.put, None)
        future: Future[Any] = Future()
        awaited: list[AsyncCall] = []
        self._idle = idle = threading.Event()
        watch = threading.Thread(target=_time_out, args=(future, awaited, self._timeout), daemon=True)

        def end(own: Future[Any]) -> None:
            with suppress(InvalidStateError, CancelledError):  # it has timed out
                if (error := own.exception()) is not None:
                    future.set_exception(error)
                else:
                    future.set_result(own.result())

        def job() -> None:
            _gate.enter(idle, self._timeout)
            if self._threads:
                watch.start()
            outer = _awaited.set(awaited)
            try:
                own = started(function, *arguments, **keywords)
            finally:
                _awaited.reset(outer)
                idle.set()
            own.add_done_callback(end)
            if not self._threads:
                watch.start()

        if self._jobs is None:
            job()
        else:
            self._jobs.put(job)
        return future

    def wait_until_idle(self, deadline: float) -> None:
        """Wait for the thread to end its last call, but not past `deadline` on the monotonic clock."""
        if self._jobs is not None:
            self._idle.wait(max(deadline - time.monotonic(), 0))


def _time_out(future: Future[Any], awaited: list[AsyncCall], limit: float) -> None:
    """Fail `future` once it has had `limit` seconds, not counting those in which another call blocks the event loop."""
    spent, tick = 0.0, min(limit / _TICKS, 1.0)
    while spent < limit:
        before = time.monotonic()
        if wait([future], tick).done:
            return
        seconds, pending = time.monotonic() - before, [call for call in awaited if not call.future.done()]
        spent += pending[-1].charge(seconds, limit) if pending else seconds
    with suppress(InvalidStateError):
        future.set_exception(TimedOut(f"no result within {limit:g} seconds"))
    for call in awaited:
        call.cancel()


class TimedOut(TimeoutError):
    """The error of a call that exceeded its worker's time limit."""


def _serve(jobs: SimpleQueue[Callable[[], None] | None]) -> None:
    for job in iter(jobs.get, None):
        job()
        del job  # it references the worker, which must be collected for this thread to stop

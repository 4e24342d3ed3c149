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
_TICKS = 20  # how often in its time limit a call is looked at
_awaited: ContextVar[list[AsyncCall] | None] = ContextVar("awaited", default=None)  # by a worker's current job


def described(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"it called exit({'' if error.code is None else repr(error.code)})"
    return f"{type(error).__name__}: {first_line(error).rstrip('.')}"


def name_of(function: Any) -> str:
    function = getattr(function, "func", function)  # of a partial
    return str(getattr(function, "__name__", type(function).__name__))


class Terminated(SystemExit):
    """A signal has asked the process to end. Unlike a call of exit() in the user's code, it is passed on."""


def started(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
    """Call `function`. A plain function has ended when this returns. An async one goes on beside the caller."""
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
            _turns.take(idle, self._timeout)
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

        job() if self._jobs is None else self._jobs.put(job)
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
    """A call passed its worker's limit."""


def _serve(jobs: SimpleQueue[Callable[[], None] | None]) -> None:
    for job in iter(jobs.get, None):
        job()
        del job  # it holds the worker, whose end stops this thread

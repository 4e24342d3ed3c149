"""Runs users' async functions on an event loop in a thread of its own, since a notebook's thread already has one.

All share one loop, because async clients and locks are tied to theirs. Only while a function blocks that loop past
its time limit do new calls go to another.
"""

from __future__ import annotations

import asyncio
import threading
import weakref
from collections.abc import Awaitable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

_STUCK_RATE = 0.1  # the rate at which a started call uses up its time limit while another call blocks its loop

_lock = threading.Lock()
_loops: list[asyncio.AbstractEventLoop] = []
_blockers: weakref.WeakSet[asyncio.Task[Any]] = weakref.WeakSet()  # tasks that have held their loop for too long


class AsyncCall:
    """A call that awaits `awaitable` on a background event loop, and puts its result or exception in `future`."""

    def __init__(self, awaitable: Awaitable[Any], future: Future[Any]) -> None:
        self._awaitable, self.future = awaitable, future
        self._task: asyncio.Task[Any] | None = None
        self._holder: asyncio.Task[Any] | None = None  # the other task that was last seen running
        self._held_seconds = 0.0
        self._submit()

    def charge(self, seconds: float, limit: float) -> float:
        """Return how much of the last `seconds` counts towards this call's time `limit`.

        Time in which another task holds the loop does not count. Once that task has held it for longer than `limit`, a
        call that has not started moves to another loop, and one that has is charged at `_STUCK_RATE`.
        """
        running = asyncio.current_task(self._loop)
        self._held_seconds = self._held_seconds + seconds if running is self._holder else 0.0
        self._holder = running
        if running is None or running is self._task:
            return seconds
        if self._held_seconds > limit:
            _blockers.add(running)
        if running not in _blockers:
            return 0.0
        if self._task is None:
            self._submit()
            return 0.0
        return seconds * _STUCK_RATE

    def cancel(self) -> None:
        """Cancel the call at its next `await`. If it is blocking its loop, other calls stop waiting for it."""
        with _lock:
            self.future.cancel()
        if self._task is not None:
            _blockers.add(self._task)
            self._task.get_loop().call_soon_threadsafe(self._task.cancel)

    def _submit(self) -> None:
        with _lock:
            if self._task is None:
                self._loop = _free_loop()
                asyncio.run_coroutine_threadsafe(self._run(), self._loop)

    async def _run(self) -> None:
        with _lock:  # it may have been given to two loops
            if self._task is not None or self.future.cancelled():
                return
            self._task, self._loop = asyncio.current_task(), asyncio.get_running_loop()
        with suppress(InvalidStateError):  # it was cancelled meanwhile
            try:
                result = await self._awaitable
            except BaseException as error:  # SystemExit would end the event loop, and the caller would wait for ever
                self.future.set_exception(as_failure(error))
            else:
                self.future.set_result(result)


def as_failure(error: BaseException) -> BaseException:
    """Return an error that is safe to raise in the caller.

    `CancelledError`, `KeyboardInterrupt` and the like are wrapped, or the caller would seem to have been interrupted.
    """
    if isinstance(error, Exception | SystemExit):
        return error
    failure = RuntimeError(f"it raised {type(error).__name__}")
    failure.__cause__ = error
    return failure


def _free_loop() -> asyncio.AbstractEventLoop:
    for loop in _loops:
        if (running := asyncio.current_task(loop)) is None or running not in _blockers:
            return loop
    _loops.append(asyncio.new_event_loop())
    threading.Thread(target=_run_forever, args=(_loops[-1],), daemon=True).start()
    return _loops[-1]


def _run_forever(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        with suppress(SystemExit, KeyboardInterrupt):  # raised in a task that the user's function has started
            loop.run_forever()

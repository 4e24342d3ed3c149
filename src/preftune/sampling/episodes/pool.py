"""Instances of the user's environment classes: reused from episode to episode, and closed when the command ends."""

from __future__ import annotations

import inspect
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from preftune.core.console import log
from preftune.core.user_code import Terminated, Worker, described, started
from preftune.sampling.episodes.carried_state import State

_CLOSERS = "close", "aclose"
_GRACE_SECONDS = 5  # for the calls that are running when the command ends
_FATAL_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_command: ContextVar[ExitStack | None] = ContextVar("command", default=None)


@contextmanager
def closing_environments() -> Iterator[None]:
    """Close every environment that is made inside, however the block ends."""
    with ExitStack() as cleanup:
        cleanup.callback(_command.reset, _command.set(cleanup))
        yield


@dataclass(eq=False)
class Slot:
    """An environment instance, with the worker that runs its methods. The instance is None until it is built."""

    worker: Worker
    instance: Any = None
    start_state: State = field(default_factory=dict)  # after the last `reset`
    closing: Future[Any] | None = field(default=None, repr=False)

    def create(self, factory: Callable[[], Any]) -> None:
        """Run it in the worker. The instance is then known, and gets closed, even if no episode goes on with it."""
        self.instance = started(factory).result()


class Pool:
    """Reuses the instances of one environment class across episodes. Any thread may use it."""

    def __init__(self, new_worker: Callable[[], Worker], has_instances: bool) -> None:
        self._new_worker, self._lock = new_worker, threading.Lock()
        self._all: list[Slot] = []
        self._idle: list[Slot] = []
        if has_instances and (cleanup := _command.get()) is not None:
            _exit_on_signals(cleanup)
            cleanup.callback(self.close)

    def take(self) -> Slot:
        """Return an idle slot, or a new one if all are in use."""
        with self._lock:
            if self._idle:
                return self._idle.pop()
            self._all.append(Slot(self._new_worker()))
            return self._all[-1]

    def give_back(self, slot: Slot) -> None:
        """Make a slot available to the next episode."""
        with self._lock:
            self._idle.append(slot)

    def retire(self, slot: Slot) -> None:
        """Start closing an instance that must not be used again, as when a call may still be running on it."""
        with self._lock:
            if slot.closing is None and (close := _closer(slot.instance)):
                slot.closing = slot.worker.call(close)
            self._all = [one for one in self._all if one is not slot or one.closing]
            done = [one for one in self._all if one.closing and one.closing.done()]
            self._all = [one for one in self._all if one not in done]
        _warn_of_failures(done)

    def close(self) -> None:
        """Close every instance, whether idle or in an episode, and wait for that.

        A running call first gets time to end. It may be making the instance, or hold the only thread that can close it.
        """
        deadline = time.monotonic() + _GRACE_SECONDS
        for slot in list(self._all):
            if slot.closing is None:
                slot.worker.wait_until_idle(deadline)
            self.retire(slot)
        closing, self._all, self._idle = self._all, [], []
        _warn_of_failures(closing)


def is_closer(name: str, method: Callable[..., Any]) -> bool:
    """Return whether a method closes its instance. One that needs arguments, such as `close(ticket)`, is a tool."""
    if name not in _CLOSERS:
        return False
    try:
        inspect.signature(method).bind()
    except TypeError:
        return False
    except ValueError:  # a built-in may have no signature
        pass
    return True


def _closer(instance: Any) -> Callable[[], Any] | None:
    for name in _CLOSERS:
        if callable(method := getattr(instance, name, None)) and is_closer(name, method):
            return method
    leave = getattr(instance, "__exit__", None) or getattr(instance, "__aexit__", None)
    return (lambda: leave(None, None, None)) if leave else None


def _warn_of_failures(slots: list[Slot]) -> None:
    if errors := [error for slot in slots if slot.closing and (error := slot.closing.exception())]:
        log.warning(f"{len(errors):,} environments failed to close, the first with {described(errors[0])}.")


def _exit_on_signals(cleanup: ExitStack) -> None:
    """Make a signal that would kill the process at once unwind it instead, so that environments are closed."""

    def leave(number: int, frame: object) -> None:
        raise Terminated(128 + number)

    if threading.current_thread() is threading.main_thread():
        for number in _FATAL_SIGNALS:
            if signal.getsignal(number) == signal.SIG_DFL:
                cleanup.callback(signal.signal, number, signal.signal(number, leave))

"""End every process when one fails, even while the rest wait in a collective that will never finish."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from preftune.core.console import printable
from preftune.core.errors import InputError, RunError, first_line

_BEAT_SECONDS = 0.25
# A dead process closes its sockets at once. Only a machine that freezes or vanishes runs into this limit.
_SILENCE = timedelta(minutes=5)
# After a failure: the time for the others to meet the same error, and then to report and exit by themselves.
_GRACE_SECONDS = 5.0
_EXIT_SECONDS = 10.0
_CONNECTION_ERRORS = (RuntimeError, dist.DistBackendError, dist.DistNetworkError)

_watching = threading.Lock()


class _Failure(NamedTuple):
    rank: int | None  # None where a process died without a word
    message: str
    status: int = 1


@contextmanager
def watched(on_leaving_together: Callable[[], None]) -> Iterator[None]:
    """Watch the other processes within this context, and end this one if another fails.

    The callback runs only if every process has left the context, since tearing down a stuck NCCL group hangs.
    """
    if not _watching.acquire(blocking=False):
        yield
        return
    try:
        watch = _Watch()
        try:
            yield
        except BaseException as error:
            watch.leave(None if isinstance(error, SystemExit) and not error.code else error)
            if watch.failure is None or watch.explains(error):
                raise
        else:
            watch.leave(None)
        finally:
            if watch.all_left:
                dist.destroy_process_group(watch.group)
                on_leaving_together()
        if watch.failure is not None:
            raise (InputError if watch.failure.status == 2 else RunError)(watch.failure.message)
    finally:
        _watching.release()


class _Watch:
    """A thread that exchanges each process's state several times a second, on a gloo group of its own."""

    def __init__(self) -> None:
        self.group = dist.new_group(backend="gloo", timeout=_SILENCE)
        self.failure: _Failure | None = None  # the job's first
        self.all_left = False
        self._rank = dist.get_rank()
        self._own_failure: _Failure | None = None
        self._left, self._settled = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="preftune-watch", daemon=True)
        self._thread.start()

    def leave(self, error: BaseException | None) -> None:
        """Tell the others, and wait until it is known how the job ends."""
        if error is not None:
            known = isinstance(error, InputError | RunError)
            text = str(error) if known else f"{type(error).__name__}: {first_line(error)}"
            status = 2 if isinstance(error, InputError) else 1
            self._own_failure = _Failure(self._rank, f"Process {self._rank} failed: {text}", status)
        self._left.set()
        self._settled.wait()
        if self.all_left:
            self._thread.join()

    def explains(self, error: BaseException) -> bool:
        """Return whether this process's error is a cause of the failure, and not just a broken connection."""
        assert self.failure is not None
        if self.failure.rank is None:
            return False
        return self.failure.rank == self._rank or type(error) not in _CONNECTION_ERRORS

    def _run(self) -> None:
        try:
            self._exchange()
        except RuntimeError:
            self.failure = self.failure or _Failure(
                None,
                f"Process {self._rank} lost contact with another, which was killed or whose machine is gone. "
                "torchrun on that machine names it; signal 9 often means that memory ran out. "
                "Repeat the command with --resume to go on.",
            )
        self._settled.set()
        if not self.all_left:
            assert self.failure is not None
            time.sleep(_EXIT_SECONDS)
            print(f"error: {printable(self.failure.message)}", file=sys.stderr, flush=True)
            os._exit(self.failure.status)

    def _exchange(self) -> None:
        beats_after_failure = 0
        while beats_after_failure * _BEAT_SECONDS < _GRACE_SECONDS:
            left = self._left.wait(_BEAT_SECONDS)
            own = self._own_failure
            counts = torch.tensor([not left, own is not None], dtype=torch.int32, device="cpu")
            dist.all_reduce(counts, group=self.group)
            running, failed = counts.tolist()
            if failed and self.failure is None:
                failures: list[Any] = [None] * self.group.size()
                dist.all_gather_object(failures, own, group=self.group)
                self.failure = next(failure for failure in failures if failure is not None)
            if not running:
                self.all_left = True
                return
            beats_after_failure += self.failure is not None

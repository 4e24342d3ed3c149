"""The reasons to stop before the last step: a metric, the clock, or a signal."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from preftune.core import world
from preftune.core.errors import Interrupted
from preftune.training.config import StopConfig, TrainConfig, goal_sign, seconds

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)]
# torchrun passes Ctrl-C on to processes that the terminal has already sent it to.
_ECHO_SECONDS = 1.0


class EarlyStop:
    """Follows a metric, and decides when `eval.stop` ends the run."""

    def __init__(self, config: StopConfig | None, held_out: str | None) -> None:
        """Start following the metric. `held_out` is the fingerprint of the validation data."""
        self._config = config
        self.rule = config and config.model_dump(mode="json") | {"held_out": held_out}
        self.best: float | None = None
        self.stale = 0

    def observe(self, line: Mapping[str, Any]) -> str | None:
        """Take in a line of metrics, and return the reason to stop, or None."""
        config = self._config
        if config is None or line["split"] != config.split or config.metric not in line:
            return None
        value, sign = line[config.metric], goal_sign(config.metric, config.goal)
        if self.best is None or sign * value > sign * self.best:
            self.best, self.stale = value, 0
        else:
            self.stale += 1
        if config.threshold is not None and sign * value >= sign * config.threshold:
            return f"{config.metric} reached {value:.4g} (eval.stop.threshold is {config.threshold:g})"
        if config.patience is not None and self.stale >= config.patience:
            return f"{config.metric} has not improved on {self.best:.4g} (eval.stop.patience is {config.patience})"
        return None


class Interruption:
    """Tracks the time limit and signals. A run asks it between pieces of work whether to stop."""

    def __init__(self, max_seconds: float | None, started: float) -> None:
        self.started = started
        self._deadline = None if max_seconds is None else started + max_seconds
        self._signal: tuple[str, float] | None = None

    @classmethod
    def of(cls, config: TrainConfig, started: float) -> Interruption:
        """Build one for `train.max_time`, counted from `started`."""
        return cls(None if config.max_time is None else seconds(config.max_time), started)

    @property
    def was_signalled(self) -> bool:
        """Return whether this process has received a signal to stop."""
        return self._signal is not None

    def reason(self, needed_seconds: float = 0.0) -> str | None:
        """Return why any process must stop, or None. `needed_seconds` is the time that going on would take."""
        return next(filter(None, world.all_gather(self.own_reason(needed_seconds))), None)

    def check(self, needed_seconds: float = 0.0) -> None:
        """Raise `Interrupted` on every process if any of them must stop."""
        if reason := self.reason(needed_seconds):
            raise Interrupted(reason)

    def own_reason(self, needed_seconds: float = 0.0) -> str | None:
        """Return why this process must stop, or None, without asking the other processes."""
        if self._signal:
            return f"received {self._signal[0]}"
        if self._deadline is not None and time.monotonic() + needed_seconds > self._deadline:
            return "train.max_time is nearly up"
        return None

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Catch the signals to stop within this context, so that the run can save before it ends."""
        in_main_thread = threading.current_thread() is threading.main_thread()
        previous = {number: signal.signal(number, self._note) for number in _SIGNALS if in_main_thread}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _note(self, number: int, frame: object) -> None:
        if self._signal is None:
            self._signal = signal.Signals(number).name, time.monotonic()
            if world.rank() == 0:  # not through the log, whose lock the interrupted code may hold
                os.write(2, b"\nStopping after this step. Press Ctrl-C again to quit without saving.\n")
        elif number == signal.SIGINT and time.monotonic() - self._signal[1] > _ECHO_SECONDS:
            raise KeyboardInterrupt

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
    def __init__(self, config: StopConfig | None, held_out: str | None) -> None:
        """`held_out` is the validation data's fingerprint."""
        self._config = config
        self.rule = config and config.model_dump(mode="json") | {"held_out": held_out}
        self.best: float | None = None
        self.stale = 0

    def observe(self, line: Mapping[str, Any]) -> str | None:
        """Why to stop after this line of metrics, if at all."""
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
    """A time limit and signals. The run asks between pieces of work, and all processes get one answer."""

    def __init__(self, max_seconds: float | None, started: float) -> None:
        self.started = started
        self._deadline = None if max_seconds is None else started + max_seconds
        self._signal: tuple[str, float] | None = None

    @classmethod
    def of(cls, config: TrainConfig, started: float) -> Interruption:
        return cls(None if config.max_time is None else seconds(config.max_time), started)

    @property
    def was_signalled(self) -> bool:
        return self._signal is not None

    def reason(self, needed_seconds: float = 0.0) -> str | None:
        """`needed_seconds` is what it would take to go on and still end in good order."""
        return next(filter(None, world.all_gather(self.own_reason(needed_seconds))), None)

    def check(self, needed_seconds: float = 0.0) -> None:
        if reason := self.reason(needed_seconds):
            raise Interrupted(reason)

    def own_reason(self, needed_seconds: float = 0.0) -> str | None:
        """This process's alone, for work in which the processes do not keep step."""
        if self._signal:
            return f"received {self._signal[0]}"
        if self._deadline is not None and time.monotonic() + needed_seconds > self._deadline:
            return "train.max_time is nearly up"
        return None

    @contextmanager
    def listening(self) -> Iterator[None]:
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

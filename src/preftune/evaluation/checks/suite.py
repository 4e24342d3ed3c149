"""A comparison's checks together."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from preftune.core import world
from preftune.core.console import log
from preftune.core.errors import InputError, RunError, first_line
from preftune.evaluation.checks import Check, FixedCheck, Result, without_figures
from preftune.evaluation.subject import Subject
from preftune.scoring.memory import OutOfMemory


@dataclass
class Checks:
    """All checks of a run, by name. Every process makes each call."""

    named: dict[str, Check] = field(default_factory=dict)
    settled: dict[str, Result] = field(default_factory=dict)  # those that are not run, or are known already
    _measured: set[str] = field(default_factory=set)

    def measure_start(self, start: Subject) -> None:
        """Measure the starting model for each check, once. A check that fails here is reported as failed."""
        for name, check in self.named.items():
            if name in self._measured or name in self.settled:
                continue
            log.info(f"Checking the starting model: {name}.")
            if failure := _tried(name, partial(check.measure_start, start.cached(check.identity))):
                self.settled[name] = failure
            self._measured.add(name)

    def compare(self, start: Subject, tuned: Subject) -> dict[str, Result]:
        """Run every check on the tuned model, and return the results by name."""
        self.measure_start(start)
        results = dict(self.settled)
        # A check that is not fixed may go back to the start, so it runs when the others are done with the tuned model.
        for name, check in sorted(self.named.items(), key=lambda entry: not isinstance(entry[1], FixedCheck)):
            if name not in results:
                log.info(f"Checking the tuned model: {name}.")
                results[name] = _tried(name, partial(check.result, start.cached(check.identity), tuned))
        return {name: results[name] for name in (*self.settled, *self.named)}


def _tried(name: str, work: Callable[[], Any]) -> Any:
    """Return what `work` does, or a result that says why it failed. Samplers and judges fail on every process alike."""
    try:
        return work()
    except (InputError, RunError) as error:
        if world.size() > 1 and isinstance(error, OutOfMemory):
            raise
        failure = without_figures(f"It failed: {first_line(error).rstrip('.')}.", failed=True)
        log.warning(f"Check {name}: {failure['note']}")
        return failure

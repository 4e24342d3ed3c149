"""A run's checks together. What the starting model gave is cached, by its weights and the check's content."""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from preftune.core import world
from preftune.core.console import log
from preftune.core.errors import InputError, RunError, first_line
from preftune.core.eviction import use_and_evict
from preftune.core.paths import write_atomically
from preftune.evaluation.checks import Check, Result, without_figures
from preftune.evaluation.subject import Subject
from preftune.sampling.journal import Journal, key_of
from preftune.sampling.server import ServerSampler
from preftune.scoring.engine import EngineSpec
from preftune.scoring.memory import OutOfMemory

_FORMAT_VERSION = 2


@dataclass
class Checks:
    """Call `measure_start`, and then `compare` for any later weights. Every process makes each call."""

    named: dict[str, Check] = field(default_factory=dict)
    settled: dict[str, Result] = field(default_factory=dict)  # those that are not run, or are known already
    cache: Path | None = None
    _before: dict[str, Any] = field(default_factory=dict)

    def measure_start(self, start: Subject, key: Any = None) -> None:
        """`key` tells the start from any other model, and from itself in another precision. Without, none is cached."""
        for name, check in self.named.items():
            file = None
            # The key does not say how a server rounds, and both sides must be rounded alike.
            if self.cache and key is not None and not isinstance(start.sampler, ServerSampler):
                sampler = start.sampler
                sampling = type(sampler).__name__, sampler.settings.seed, sorted(sampler.stops)
                file = self.cache / f"v{_FORMAT_VERSION}-{key_of(key, check.identity, sampling)}.json"
            if (found := world.on_main(partial(_read, file))) is None:
                log.info(f"Checking the starting model: {name}.")
                found = self._tried(name, partial(check.measure, start), self.settled)
                world.on_main(partial(_write, file, found))
                if found is None and not check.is_required:
                    self.settled[name]["failed"] = False
            if found is not None:
                self._before[name] = found

    def compare(self, tuned: Subject, journal: Journal | None = None) -> dict[str, Result]:
        """A `journal` keeps the results, by the weights' version."""
        results = dict(self.settled)
        for name, check in self.named.items():
            if name not in self._before:
                results.setdefault(name, without_figures("The starting model was not measured.", failed=True))
            elif found := self._tried(name, partial(self._compared, name, check, tuned, journal), results):
                results[name] = found
        return results

    def _compared(self, name: str, check: Check, tuned: Subject, journal: Journal | None) -> Result:
        before, journal = self._before[name], journal or Journal()
        if (key := key_of("check", check.identity, tuned.weights.version)) not in journal.entries:
            log.info(f"Checking the tuned model: {name}.")
            journal.add(key, check.measure(tuned, before))
        return check.compare(before, journal.entries[key])

    def _tried(self, name: str, work: Callable[[], Any], results: dict[str, Result]) -> Any:
        """One check's failure costs neither the others nor the run. Samplers and judges fail on every process."""
        try:
            return work()
        except (InputError, RunError) as error:
            if world.size() > 1 and isinstance(error, OutOfMemory):
                raise
            results[name] = without_figures(f"It failed: {first_line(error).rstrip('.')}.", failed=True)
            log.warning(f"Check {name}: {results[name]['note']}")
            return None


def start_key(spec: EngineSpec, fingerprint: str) -> Any:
    """For `measure_start`."""
    return fingerprint, repr(spec.precision), spec.lora.quantize, spec.device.type, spec.adapted or spec.frozen_base


def _read(file: Path | None) -> Any:
    """A damaged entry counts as absent."""
    with suppress(OSError, ValueError, TypeError):
        if file is not None:
            digest, found = json.loads(file.read_bytes())
            use_and_evict(file, "v[0-9]*-*.json")
            return found if digest == key_of(found) else None
    return None


def _write(file: Path | None, found: Any) -> None:
    if file is None or found is None:
        return
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, json.dumps([key_of(found), found]))
    except OSError as error:
        log.warning(f"The starting model's check is not cached in {file.parent}: {error.strerror}.")
    else:
        use_and_evict(file, "v[0-9]*-*.json")

"""Checks on what else changed. Each measures the start and the result on the same items, and compares them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from preftune.evaluation.statistics import mean_of
from preftune.evaluation.subject import Subject

Result = dict[str, Any]  # an entry of `checks` in evaluation.json
FEWEST_ITEMS = 6  # fewer cannot pass a sign test at 5%, however they fall
MOST_EXAMPLES = 3
_MOST_CHARACTERS = 300
_ROUND_OFF = 1e-4


class Check(ABC):
    """A test of something that tuning should not make worse. Every process makes each call."""

    identity: Any  # JSON values: all that decides what the models are asked
    generates = True

    @abstractmethod
    def measure_start(self, start: Subject) -> None:
        """Measure the starting model ahead of `result`, so that the two models need not take turns in memory."""

    @abstractmethod
    def result(self, start: Subject, tuned: Subject) -> Result:
        """Compare the two models, and return the figures and whether there was harm."""


class FixedCheck(Check):
    """A check that measures each model once, on the same items."""

    @abstractmethod
    def measure(self, model: Subject) -> Any:
        """Return JSON values."""

    @abstractmethod
    def compare(self, before: Any, after: Any) -> Result:
        """Return the result, given what `measure` returned for the starting and the tuned model."""

    def measure_start(self, start: Subject) -> None:
        """Measure the starting model, and keep the measurement."""
        self._measured(start)

    def result(self, start: Subject, tuned: Subject) -> Result:
        """Measure each model unless that is already done, and compare them."""
        return self.compare(self._measured(start), self._measured(tuned))

    def _measured(self, model: Subject) -> Any:
        sampler = model.get_sampler()
        sampling = sampler.settings.seed, sorted(sampler.stops)
        return model.remembered((self.identity, sampling), lambda: self.measure(model))


def paired(
    before: ArrayLike,
    after: ArrayLike,
    tolerance: float,
    measure: str,
    higher_is_better: bool = True,
    **owners: Any,
) -> Result:
    """Compare two models' values on the same items. The result is `harmed` if the whole interval of the change is a
    loss beyond the tolerance.

    `owners` are as for `mean_of`. By default each value is an item of its own.
    """
    before, after = np.asarray(before, np.float64), np.asarray(after, np.float64)
    if not (np.isfinite(before).all() and np.isfinite(after).all()):
        return without_figures("Some scores are NaN or infinite.", failed=True)
    owners = {"prompts": np.arange(len(before))} | owners
    items = len(np.unique([owners["prompts"], owners.get("partners", owners["prompts"])]))
    change = mean_of("change", after - before, **owners)
    low, high = change["change_interval"]
    return {
        "measure": measure,
        "higher_is_better": higher_is_better,
        "items": items,
        "before": float(np.average(before, weights=owners.get("weights"))),
        "after": float(np.average(after, weights=owners.get("weights"))),
        **change,
        "tolerance": tolerance,
        "harmed": (-high if higher_is_better else low) > tolerance + _ROUND_OFF,
        "examples": [],
    }


def without_figures(note: str, failed: bool = False) -> Result:
    """Return a result that has only a note. If the check `failed`, the verdict cannot be `better`."""
    figures = dict.fromkeys(("before", "after", "change", "change_interval"))
    return figures | {"harmed": False, "failed": failed, "note": note, "examples": []}


def example(prompt: str, before: str, after: str) -> dict[str, str]:
    """Return a prompt with both models' answers, shortened to show in a report."""
    texts = {"prompt": prompt, "before": before, "after": after}
    return {key: text[:_MOST_CHARACTERS] + ("…" if len(text) > _MOST_CHARACTERS else "") for key, text in texts.items()}


def worst(changes: ArrayLike) -> Sequence[int]:
    """Return the indices of the few largest falls."""
    changes = np.asarray(changes, np.float64)
    return [int(index) for index in np.argsort(changes, kind="stable")[:MOST_EXAMPLES] if changes[index] < 0]

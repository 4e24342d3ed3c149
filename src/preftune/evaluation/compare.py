"""The one way in which two models are compared: in a run, and in `eval`, `export`, `sweep`, `rounds` and `antislop`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from preftune.evaluation.checks.suite import Checks
from preftune.evaluation.health import Finding
from preftune.evaluation.settings import Settings
from preftune.evaluation.statistics import Metrics
from preftune.evaluation.stored_run import Evaluation
from preftune.evaluation.subject import Subject
from preftune.evaluation.verdict import Verdict


@dataclass
class Assessment:
    """The figures, findings and evidence from comparing two models on some data."""

    figures: Metrics = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    why_not: str = ""  # what to do if the figures are absent, or rest on too few prompts
    evidence: dict[str, Any] = field(default_factory=dict)  # JSON values, for the report


class Evaluator(ABC):
    """Measures two models on the data on which tuning should show a gain. Every process makes each call."""

    @abstractmethod
    def measure_start(self, start: Subject, settings: Settings) -> None:
        """Take the measurements that need the starting model."""

    @abstractmethod
    def measure_tuned(self, start: Subject, tuned: Subject, settings: Settings) -> None:
        """Take the measurements that need the tuned model."""

    @abstractmethod
    def assess(self, settings: Settings) -> Assessment:
        """Work out the figures, with neither model at hand. A judge's model may load now."""


@dataclass
class NoData(Evaluator):
    """The evaluator for a run that held nothing out. The checks alone then decide the verdict."""

    assessment: Assessment

    def measure_start(self, start: Subject, settings: Settings) -> None:
        """Do nothing, since there is no data."""

    def measure_tuned(self, start: Subject, tuned: Subject, settings: Settings) -> None:
        """Do nothing, since there is no data."""

    def assess(self, settings: Settings) -> Assessment:
        """Return the fixed assessment, which says why there are no figures."""
        return self.assessment


def compare(start: Subject, tuned: Subject, data: Evaluator, checks: Checks, settings: Settings) -> Evaluation:
    """Measure both models alike on `data` and `checks`, and give the verdict with its evidence.

    The start goes first and the tuned model second, since only one may fit into memory. Every process calls this.
    """
    try:
        data.measure_start(start, settings)
        checks.measure_start(start)
        data.measure_tuned(start, tuned, settings)
        results = checks.compare(start, tuned)
    finally:
        start.save_cache()
    start.release()
    tuned.release()
    found = data.assess(settings)
    verdict = Verdict.decide(
        found.figures, found.findings, results, found.notes, found.why_not, settings.lr, settings.rehearsal_weight
    )
    return Evaluation(verdict, found.evidence | {"settings": settings.identity})

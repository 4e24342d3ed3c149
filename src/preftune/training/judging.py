"""A run judges itself: health checks as it goes, then a verdict and a report. It loads no second model."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import numpy as np

from preftune import data
from preftune.core import world
from preftune.core.console import log
from preftune.core.errors import Interrupted, RunError, first_line
from preftune.core.run_folder import RunFolder
from preftune.core.types import Example, Needs
from preftune.evaluation.assessment import assess
from preftune.evaluation.exhibits import audit_of, sample_exhibits
from preftune.evaluation.health import Finding, sample_findings, training_findings
from preftune.evaluation.held_out import HOLDOUT_NAME, HeldOut, TokenLogps
from preftune.evaluation.history import EVALUATION, OBSERVATIONS, REPORT, History, store
from preftune.evaluation.report import write_report
from preftune.evaluation.samples import Sample, Samples
from preftune.evaluation.verdict import conclude, samples_line, verdict_lines
from preftune.parallel.layout import Layout
from preftune.scoring.cache import cache_folder
from preftune.scoring.engine import Engine
from preftune.scoring.readout import Readout
from preftune.scoring.reference import PrecomputedReference, Reference
from preftune.training.inputs import Inputs
from preftune.training.memory import within_memory
from preftune.training.stopping import Interruption

_CHECKS_IN_A_RUN = 50


class _SamplingFailed(RunError):
    """Raised on every process alike."""


class Judging:
    """Every process makes each call. The first alone reads and writes the folder."""

    def __init__(self, inputs: Inputs, engine: Engine, folder: RunFolder, interruption: Interruption) -> None:
        self._inputs, self._config, self._engine = inputs, inputs.config, engine
        self._folder, self._interruption = folder, interruption
        self._reserve: Callable[[], float] = float
        self._history: History | None = None
        self._held_out: HeldOut | None = None
        self._before: TokenLogps | None = None
        self._first_samples: dict[str, Any] | None = None
        self._warned: set[str] = set()
        self._notes: list[str] = []

    def begin(self, reference: Reference | None, fingerprint: str, reserve: Callable[[], float]) -> None:
        """While the engine holds the starting weights. `reserve` is the seconds that it takes to stop in order."""
        self._reserve = reserve
        with self._contained("Health checks are off", collective=False):
            if world.rank() == 0:
                self._open()
        batches = self._inputs.test or self._inputs.validation
        if batches is None:
            return
        settings = self._config.eval
        name = ", ".join(batches.corpus.audit.names)
        with self._contained("The starting model was not measured"):
            self._held_out = HeldOut(
                name if settings.test_data or settings.data else HOLDOUT_NAME,
                batches.corpus,
                batches,
                self._inputs.tokenizer,
                samples=settings.samples,
                sample_tokens=settings.sample_tokens,
                seed=self._config.train.seed,
            )
            with self._timed("Judging"):
                self._before = self._starting_scores(self._held_out, reference, fingerprint)
            with self._contained("Nothing is sampled in this run"):
                self._sample_starting_model(self._held_out)

    def observe(self, line: dict[str, Any]) -> None:
        """A listener of the loop."""
        step, steps = line["step"], self._inputs.plan.steps
        if self._config.eval.samples and line["split"] == "val" and 0 < step < steps:
            with self._contained(f"Nothing was sampled at step {step}"):
                self._note_samples(step, self._samples())
        if self._history is None:
            return
        lines = self._history.lines
        lines.append(line)
        if line["split"] == "val" or len(lines) <= 2 or len(lines) % max(steps // _CHECKS_IN_A_RUN, 1) == 0:
            with self._contained("A health check failed", collective=False):
                self._warn_once(training_findings(self._history))

    def conclude(self) -> None:
        """After the model is saved."""
        self._reserve = float
        held_out, after, samples = self._held_out, None, None
        if held_out is not None and self._before is not None:
            with self._contained("The held-out data was not scored"), self._timed("Judging"):
                after = held_out.token_logps(self._score, "judging")
        if after is not None:
            with self._contained("Nothing was sampled at the end"):
                samples = self._samples()
        if world.rank() == 0:
            with self._contained("The model is saved, but there is no verdict", collective=False):
                self._report(after, samples)

    def _report(self, after: TokenLogps | None, samples: Samples | None) -> None:
        history, held_out = History.read(self._folder), self._held_out
        if held_out is not None and self._before is not None and after is not None:
            evaluation = assess(
                held_out,
                self._before,
                after,
                samples,
                history.reward,
                history=history,
                trained_prompts=data.shared_prompts(self._inputs.plan.corpus, held_out.corpus),
                notes=self._notes,
            )
            if self._config.eval.samples:
                self._note_samples(history.step, samples)
        else:
            why_not = f"Run `preftune eval {self._folder.path}`."
            if not (self._inputs.test or self._inputs.validation):
                why_not = "Nothing was held out. Set eval.holdout, or run `preftune eval` with unseen --data."
            evaluation = {"result": conclude({}, training_findings(history), self._notes, why_not)}
        store(self._folder, EVALUATION, evaluation)
        log.info("\n".join(verdict_lines(evaluation["result"])))
        write_report([self._folder], self._folder.path / REPORT)
        log.info(f"Report: {self._folder.path / REPORT}")

    def _open(self) -> None:
        for outdated in (EVALUATION, REPORT):
            (self._folder.path / outdated).unlink(missing_ok=True)
        self._history = history = History.read(self._folder)
        kept = [line for line in history.observations.get("sampled", []) if line["step"] <= history.step]
        self._add_seconds("Loading and the reference pass", time.monotonic() - self._interruption.started)
        self._keep(audit=audit_of(self._inputs.plan.corpus), sampled=kept)

    def _starting_scores(self, held_out: HeldOut, reference: Reference | None, fingerprint: str) -> TokenLogps:
        """Gains count from the model as it starts, also where the objective's reference is another or none."""
        settings = self._config.reference
        if isinstance(reference, PrecomputedReference) and not settings.path:
            return held_out.token_logps(reference.score, "starting model")
        known = PrecomputedReference(self._engine, Needs(), fingerprint, cache_folder(settings.cache))

        def score(batch: Sequence[Example]) -> list[Readout]:
            self._stop_if_asked()
            within_memory(self._engine, batch, partial(known.fill, self._engine, batch))
            return known.score(batch)

        with closing(known):
            return held_out.token_logps(score, "starting model")

    def _sample_starting_model(self, held_out: HeldOut) -> None:
        if not held_out.prompts:
            return
        if world.size() > 1 and not Layout.of(self._config.parallel, world.size()).keeps_model_whole:
            note = f"A split model cannot generate. For sampled answers, run `preftune eval {self._folder.path}`."
            self._notes.append(note)
            log.info(note)
            return
        known = world.on_main(lambda: self._history and self._history.observations.get("first_samples"))
        if not known or known["key"] != held_out.sampling_key:
            log.info(f"Sampling the starting model's answers to {len(held_out.prompts)} prompts (eval.samples).")
            with self._timed("Sampling"):
                samples = self._sample(held_out)
                logps = held_out.sample_logps(self._score, samples)
            known = {"key": held_out.sampling_key, "samples": [vars(sample) for sample in samples], "logps": logps}
            self._keep(first_samples=known)
        self._first_samples = known

    def _samples(self) -> Samples | None:
        held_out, first = self._held_out, self._first_samples
        if held_out is None or first is None:
            return None
        before = [Sample(**sample) for sample in first["samples"]]
        with self._timed("Sampling"):
            after = self._sample(held_out)
            ratios = np.subtract(first["logps"], held_out.sample_logps(self._score, before))
        return Samples(before, after, ratios.tolist())

    def _sample(self, held_out: HeldOut) -> list[Sample]:
        """Each process takes a share. One that fails still meets the others, so that none waits for it."""
        share = -(-len(held_out.prompts) // world.size())
        part = slice(world.rank() * share, (world.rank() + 1) * share)
        own: list[Sample] | Exception
        try:
            own = held_out.sample(self._engine, part, lambda: self._interruption.own_reason(self._reserve()))
        except Interrupted as reason:
            own = reason
        except Exception as error:
            own = _SamplingFailed(f"{type(error).__name__}: {first_line(error)}")
        samples = []
        for outcome in world.gather(own):
            if isinstance(outcome, Exception):
                raise outcome
            samples += outcome
        return samples

    def _note_samples(self, step: int, samples: Samples | None) -> None:
        if samples is None or self._history is None or self._held_out is None:
            return
        with self._contained("The samples were not kept", collective=False):
            metrics = samples.metrics()
            if step < self._inputs.plan.steps:
                log.info(f"samples at step {step}  {samples_line(metrics)}")
                self._warn_once(sample_findings(metrics, samples))
            earlier = [line for line in self._history.observations["sampled"] if line["step"] != step]
            latest = sample_exhibits(samples, self._held_out)
            self._keep(sampled=[*earlier, {"step": step} | metrics], latest_samples=latest)

    def _warn_once(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            if finding.check not in self._warned:
                self._warned.add(finding.check)
                log.warning(str(finding))

    def _score(self, batch: Sequence[Example]) -> list[Readout]:
        self._stop_if_asked()
        return within_memory(self._engine, batch, partial(self._engine.score, batch, Needs()))

    def _stop_if_asked(self) -> None:
        self._interruption.check(self._reserve())

    def _keep(self, **entries: Any) -> None:
        if self._history is not None:
            self._history.observations |= entries
            with self._contained(f"{OBSERVATIONS} was not written", collective=False):
                store(self._folder, OBSERVATIONS, self._history.observations)

    def _add_seconds(self, part: str, seconds: float) -> None:
        if self._history is not None:
            spent = self._history.observations.setdefault("seconds", {})
            spent[part] = spent.get(part, 0.0) + seconds

    @contextmanager
    def _timed(self, part: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._add_seconds(part, time.monotonic() - started)
        self._keep()

    @contextmanager
    def _contained(self, consequence: str, collective: bool = True) -> Iterator[None]:
        """A failure here costs a warning and never the run, unless it leaves other processes waiting."""
        try:
            yield
        except Exception as error:
            expected = isinstance(error, Interrupted | _SamplingFailed)
            if collective and world.size() > 1 and not expected:
                raise
            cause = first_line(error) if expected else f"{type(error).__name__}: {first_line(error)}"
            self._notes.append(f"{consequence} ({cause.rstrip('.')}).")
            log.warning(self._notes[-1])

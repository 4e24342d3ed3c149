"""A run evaluates itself: health checks as it goes, then a verdict and a report. It loads no second model."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from preftune import data
from preftune.commands.model_card import write_card
from preftune.commands.sampling import evaluation_sampler, plain_sampler
from preftune.commands.train.inputs import Inputs
from preftune.core import world
from preftune.core.console import log
from preftune.core.errors import InputError, Interrupted, RunError, first_line
from preftune.core.run_folder import RunFolder
from preftune.core.types import Needs
from preftune.evaluation.checks import Result, without_figures
from preftune.evaluation.checks.suite import start_key
from preftune.evaluation.evaluator import Evaluator
from preftune.evaluation.evidence import audit_of, sample_evidence
from preftune.evaluation.harm import with_checks
from preftune.evaluation.health import Finding, sample_findings, training_findings
from preftune.evaluation.held_out import HOLDOUT_NAME, HeldOut
from preftune.evaluation.history import EVALUATION, OBSERVATIONS, REPORT, History, store
from preftune.evaluation.report import write_report
from preftune.evaluation.samples import Samples
from preftune.evaluation.subject import Subject
from preftune.evaluation.trained_prompts import store_trained_prompts
from preftune.evaluation.verdict import conclude, samples_line, verdict_lines
from preftune.parallel.dims import ParallelDims
from preftune.sampling.client import ServerError
from preftune.sampling.generation import GenerationError
from preftune.sampling.sampler import Weights
from preftune.scoring.cache import cache_folder
from preftune.scoring.engine import Engine
from preftune.scoring.reference import PrecomputedReference, Reference
from preftune.training.config import HARMED
from preftune.training.loop import Validation
from preftune.training.stopping import Interruption

_CHECKS_IN_A_RUN = 50


class Monitor:
    """Every process makes each call. The first alone reads and writes the folder."""

    def __init__(
        self,
        inputs: Inputs,
        engine: Engine,
        folder: RunFolder,
        interruption: Interruption,
        weights: Callable[[int], Weights],
    ) -> None:
        """`weights` gives the model after so many steps."""
        self._inputs, self._config, self._engine = inputs, inputs.config, engine
        self._folder, self._interruption, self._weights_at = folder, interruption, weights
        self._seconds_to_stop: Callable[[], float] = lambda: 0.0
        self._history: History | None = None
        self._evaluator: Evaluator | None = None
        self._evaluators: dict[str, Evaluator] = {}  # by split
        self._warned: set[str] = set()
        self._notes: list[str] = []
        self._checked: dict[int, dict[str, Result]] = {}  # by step
        self._bug: Exception | None = None

    def begin(self, reference: Reference | None, fingerprint: str, seconds_to_stop: Callable[[], float]) -> None:
        """Call it while the engine still holds the starting weights.

        Evaluation gives up when `train.max_time` has only `seconds_to_stop()` left, which saving needs.
        """
        self._seconds_to_stop = seconds_to_stop
        with self._optional("Health checks are off", collective=False):
            if world.rank() == 0:
                self._open()
        if self._inputs.checks.named:
            with self._optional("The starting model was not checked"), self._timed("Checks"):
                self._inputs.checks.measure_start(self._subject(0), start_key(self._engine.spec, fingerprint))
        if self._inputs.judged is None:
            return
        evaluator = self._evaluator_of("test" if self._inputs.test else "val")
        with self._optional("The starting model was not measured"):
            if evaluator.held_out.examples:
                with self._timed("Evaluation"):
                    self._score_start(evaluator, reference, fingerprint)
            self._evaluator = evaluator
            with self._optional("Nothing is sampled in this run"), self._timed("Sampling"):
                self._sample_start(evaluator)
        if self._config.judge.pairwise and self._inputs.test and self._inputs.validation:
            self._evaluator_of("val").sample_start(self._engine, None, self._weights(0))

    def validate(self, split: str, step: Callable[[], int], title: str, check: Callable[[], None]) -> dict[str, float]:
        """The loop's validation, where answers are sampled."""
        online, started = self._inputs.online, time.monotonic()
        assert online is not None
        check()
        metrics = self._evaluator_of(split).validate(online.judges, online.weights(step()), (step(), online.steps))
        return metrics | {"time": max(world.all_gather(time.monotonic() - started))}

    def with_checks(
        self, validation: Validation, step: Callable[[], int], title: str, check: Callable[[], None]
    ) -> dict[str, float]:
        """The loop's validation, where the best checkpoint is chosen by it."""
        metrics, started = validation(title, check), time.monotonic()
        if not step() or not self._inputs.checks.named:
            return metrics
        results = self._check(step())
        if harmed := [name for name, one in results.items() if one["harmed"]]:
            log.warning(f"At step {step()}, there is a clear loss in {', '.join(harmed)}.")
        spent = metrics["time"] + max(world.all_gather(time.monotonic() - started))
        has_figures = any(one["change"] is not None for one in results.values())
        known = harmed or (has_figures and not any(one.get("failed") for one in results.values()))
        return metrics | {"time": spent} | ({HARMED: len(harmed)} if known else {})

    def _check(self, step: int) -> dict[str, Result]:
        checks = self._inputs.checks
        if step not in self._checked:
            self._checked[step] = checks.compare(self._subject(step)) if checks.named else checks.settled
        return self._checked[step]

    def _subject(self, step: int) -> Subject:
        inputs = self._inputs
        if inputs.online:
            own = self._config.sample.model_copy(update={"seed": self._config.eval.holdout_seed(self._config.train)})
            sampler = replace(inputs.online.sampler, settings=own, must_stop=self._must_stop)
            return Subject(sampler, inputs.online.weights(step))
        source = self._engine.spec.source
        sampler = plain_sampler(self._config, source, inputs.tokenizer, None, self._must_stop, through=inputs.server)
        return Subject(sampler, self._weights_at(step))

    def _evaluator_of(self, split: str) -> Evaluator:
        if split not in self._evaluators:
            inputs, settings, online = self._inputs, self._config.eval, self._inputs.online
            batches = inputs.test if split == "test" else inputs.validation
            assert batches is not None
            name = HOLDOUT_NAME if settings.holdout and split == "val" else ", ".join(batches.corpus.audit.names)
            held_out = HeldOut(
                name,
                batches.corpus,
                () if online else batches,
                inputs.tokenizer,
                settings,
                settings.holdout_seed(self._config.train),
            )
            if online:  # the answers are those of training, and so is what the judge reads
                held_out.columns = inputs.prompts[split].columns
                held_out.sample_tokens = settings.sample_tokens or self._config.sample.max_tokens
                # Nothing else of training's own, so that runs which differ in that can be compared.
                plain = {"max_tokens": held_out.sample_tokens, "seed": held_out.seed, "top_p": 1.0, "min_p": 0.0}
                plain |= {} if settings.temperature is None else {"temperature": settings.temperature}
                own = self._config.sample.model_copy(update=plain)
                sampler = replace(online.sampler, settings=own, must_stop=self._must_stop)
            else:
                source = self._engine.spec.source
                sampler = evaluation_sampler(self._config, source, held_out, self._must_stop, through=inputs.server)
            self._evaluators[split] = Evaluator(held_out, sampler)
        return self._evaluators[split]

    def _weights(self, step: int) -> Weights | None:
        return self._weights_at(step) if self._inputs.online or self._inputs.server else None

    def _must_stop(self) -> str | None:
        return self._interruption.own_reason(self._seconds_to_stop())

    def observe(self, line: dict[str, Any]) -> None:
        """A listener of the loop."""
        step, steps = line["step"], self._inputs.batches.steps
        if self._evaluator and self._config.eval.samples and line["split"] == "val" and 0 < step < steps:
            with self._optional(f"Nothing was sampled at step {step}"), self._timed("Sampling"):
                self._note_samples(step, self._evaluator.sample(self._engine, self._weights(step)))
        if self._history is None:
            return
        lines = self._history.lines
        lines.append(line)
        if line["split"] == "val" or len(lines) <= 2 or len(lines) % max(steps // _CHECKS_IN_A_RUN, 1) == 0:
            with self._optional("A health check failed", collective=False):
                self._warn_once(training_findings(self._history))

    def end(self, step: int, *, finished: bool, announced: bool) -> None:
        """Call it after the model is saved. A run that was stopped gets no verdict."""
        self._seconds_to_stop, evaluator, samples = (lambda: 0.0), self._evaluator, None
        if finished and evaluator:
            with self._optional("The held-out data was not scored"):
                with self._timed("Evaluation"):
                    evaluator.score(self._engine)
                with self._optional("Nothing was sampled at the end"), self._timed("Sampling"):
                    samples = evaluator.sample(self._engine, self._weights(step))
        checks = self._inputs.checks
        results = checks.settled | dict.fromkeys(checks.named, without_figures("It did not finish.", failed=True))
        if finished:
            with self._optional("The checks did not finish"), self._timed("Checks") if checks.named else nullcontext():
                results = self._check(step)
        if finished and world.rank() == 0:
            with self._optional("The model is saved, but there is no verdict", collective=False), world.alone():
                self._report(samples, results, announced)
        if self._bug is not None:
            raise self._bug

    def _report(self, samples: Samples | None, checks: dict[str, Result], announced: bool) -> None:
        history, evaluator = History.read(self._folder), self._evaluator
        if evaluator and (evaluator.after or samples):
            seen = data.shared_prompts(self._inputs.batches.corpus, evaluator.held_out.corpus)
            judges = self._inputs.online.judges if self._inputs.online else None
            evaluation = evaluator.assess(
                samples, history.traits, history=history, trained_prompts=seen, judge=judges, notes=self._notes
            )
            if self._config.eval.samples:
                self._note_samples(history.step, samples)
        else:
            why_not = f"Run {self._folder.command('eval')}."
            if self._inputs.judged is None:
                why_not = "Nothing was held out. Set eval.holdout, or run `preftune eval` with unseen --data."
            evaluation = {"result": conclude({}, training_findings(history), self._notes, why_not)}
        evaluation["result"] = with_checks(evaluation["result"], checks, self._config.optim.lr)
        store(self._folder, EVALUATION, evaluation)
        write_card(self._folder, self._folder.model, history.record["step"])
        say = log.info if announced else log.debug
        say("\n".join(verdict_lines(evaluation["result"])))
        write_report([self._folder], self._folder.path / REPORT)
        say(f"Report: {self._folder.path / REPORT}")

    def _open(self) -> None:
        for outdated in (EVALUATION, REPORT):
            (self._folder.path / outdated).unlink(missing_ok=True)
        store_trained_prompts(self._folder, self._inputs.batches.corpus.prompt_keys)
        self._history = history = History.read(self._folder)
        kept = [line for line in history.observations.get("sampled", []) if line["step"] <= history.step]
        self._keep(audit=audit_of(self._inputs.batches.corpus), sampled=kept)
        self._add_seconds("Loading and the reference pass", self._interruption.started)

    def _score_start(self, evaluator: Evaluator, reference: Reference | None, fingerprint: str) -> None:
        """Gains count from the model as it starts, also where the objective's reference is another or none."""
        settings, engine = self._config.reference, self._engine
        if isinstance(reference, PrecomputedReference) and not settings.path:
            evaluator.score_start(engine, reference)
            return
        with closing(PrecomputedReference(engine, Needs(), fingerprint, cache_folder(settings.cache))) as cached:
            evaluator.score_start(engine, cached)

    def _sample_start(self, evaluator: Evaluator) -> None:
        if ParallelDims.of(self._config.parallel, world.size()).can_unshard or self._config.sample.server:
            kept = world.on_main(lambda: self._history.observations.get("first_samples") if self._history else None)
            evaluator.sample_start(self._engine, kept, self._weights(0))
            self._keep(first_samples=evaluator.first_samples or kept)
        elif evaluator.held_out.prompts:
            note = f"A model split this way cannot generate. Set sample.server, or run {self._folder.command('eval')}."
            self._notes.append(note)
            log.info(note)

    def _note_samples(self, step: int, samples: Samples | None) -> None:
        if samples is None or self._history is None or self._evaluator is None:
            return
        metrics = samples.metrics()
        if step < self._inputs.batches.steps:
            log.info(f"Step {step}: {samples_line(metrics)}")
            self._warn_once(sample_findings(metrics, samples, self._history.traits, bool(self._inputs.online)))
        earlier = [line for line in self._history.observations["sampled"] if line["step"] != step]
        latest = sample_evidence(samples, self._evaluator.held_out)
        self._keep(sampled=[*earlier, {"step": step} | metrics], latest_samples=latest)

    def _warn_once(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            if finding.check not in self._warned:
                self._warned.add(finding.check)
                log.warning(str(finding))

    def _keep(self, **entries: Any) -> None:
        if self._history is not None:
            self._history.observations |= entries
            with self._optional(f"{OBSERVATIONS} was not written", collective=False):
                store(self._folder, OBSERVATIONS, self._history.observations)

    def _add_seconds(self, part: str, since: float) -> None:
        spent = self._history.observations.get("seconds", {}) if self._history else {}
        self._keep(seconds=spent | {part: spent.get(part, 0.0) + time.monotonic() - since})

    @contextmanager
    def _timed(self, part: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._add_seconds(part, started)

    @contextmanager
    def _optional(self, consequence: str, collective: bool = True) -> Iterator[None]:
        """Training goes on if this work fails. A known cause is a warning. A bug is raised once the model is saved."""
        try:
            yield
        except Exception as error:
            on_every_process = isinstance(error, Interrupted | GenerationError | ServerError)
            if collective and world.size() > 1 and not on_every_process:
                raise  # the others would wait for this process for ever
            if not (on_every_process or isinstance(error, InputError | RunError | OSError)):
                self._bug = self._bug or error
            self._notes.append(f"{consequence} ({first_line(error).rstrip('.')}).")
            log.warning(self._notes[-1])

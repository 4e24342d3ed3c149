"""A run evaluates itself: health checks as it goes, then a verdict and a report. It loads no second model."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from preftune import data
from preftune.core import world
from preftune.core.console import log
from preftune.core.errors import InputError, Interrupted, RunError, first_line
from preftune.core.run_folder import RunFolder
from preftune.evaluation.compare import Assessment, NoData, compare
from preftune.evaluation.distilled import TeacherDivergence
from preftune.evaluation.evaluator import HeldOutEvaluator
from preftune.evaluation.evidence import answers_side_by_side, audit_of
from preftune.evaluation.harm import names_with
from preftune.evaluation.health import Finding, sample_findings, training_findings
from preftune.evaluation.held_out import HOLDOUT_NAME, HeldOut
from preftune.evaluation.history import OBSERVATIONS, REPORT, History, store
from preftune.evaluation.report import write_report
from preftune.evaluation.settings import Settings
from preftune.evaluation.stored_run import Evaluation, StoredRun
from preftune.evaluation.subject import StartCache, Subject
from preftune.evaluation.summary import samples_line, verdict_lines
from preftune.evaluation.trained_prompts import store_trained_prompts
from preftune.folders.model_card import write_card
from preftune.folders.model_folder import rounding_of
from preftune.objectives.traits import Traits
from preftune.parallel.dims import ParallelDims
from preftune.run.inputs import Inputs
from preftune.run.loop import Validation
from preftune.sampling.client import ServerError
from preftune.sampling.generation import GenerationError
from preftune.sampling.journal import Journal
from preftune.sampling.sampler import Sampler, Weights
from preftune.scoring.cache import cache_folder
from preftune.scoring.reference import PrecomputedReference
from preftune.setup.comparing import answer_cache, comparison_settings
from preftune.setup.sampling import plain_sampler
from preftune.trainer import Trainer
from preftune.training.config import HARMED
from preftune.training.criterion import Criterion
from preftune.training.stopping import Interruption
from preftune.training.weight_swap import Version, WeightSwap

_CHECKS_IN_A_RUN = 50
_JOURNAL = "verdict-{}.journal"  # by the fingerprint of the weights


class Monitor:
    """Evaluates the model during and after a run, and writes the report.

    Every process makes each call, and only the first reads and writes the folder.
    """

    def __init__(self, trainer: Trainer, inputs: Inputs, folder: RunFolder, interruption: Interruption) -> None:
        """Build it while the Trainer still holds the starting weights."""
        engine, fingerprint = trainer.engine, trainer.spec.fingerprint
        self._inputs, self._config, self._engine = inputs, inputs.config, engine
        self._folder, self._interruption, self._fingerprint = folder, interruption, fingerprint
        self._swap = WeightSwap(engine, folder.path) if inputs.judged or inputs.checks.named else None
        self._seconds_to_stop: Callable[[], float] = lambda: 0.0
        self._history: History | None = None
        self._divergence: TeacherDivergence | None = None
        self._evaluators: dict[str, HeldOutEvaluator] = {}  # by split
        self._journal = Journal()  # so that validation and the verdict do not sample the same twice
        self._warned: set[str] = set()
        self._notes: list[str] = []
        self._bug: Exception | None = None

    def begin(self, criterion: Criterion, seconds_to_stop: Callable[[], float]) -> None:
        """Prepare to watch the loop. Evaluation stops when `train.max_time` has only `seconds_to_stop()` left."""
        self._seconds_to_stop, settings = seconds_to_stop, self._config.reference
        objective, reference = criterion.objective, criterion.reference
        # Beside a loss on a file's answers, a teacher only holds the model back, and the verdict is about that loss.
        is_the_aim = self._inputs.online or Traits.of(objective.spec()).distills
        if criterion.teacher is not None and objective.needs.divergence and is_the_aim:
            self._divergence = TeacherDivergence(criterion.teacher, objective.needs.divergence)
        # Gains count from the model as it starts, also where the objective's reference is another or none.
        own = reference if isinstance(reference, PrecomputedReference) and not settings.path else None
        folders = answer_cache(self._config), cache_folder(settings.cache)
        self._start = replace(
            self._subject(0, "start"), cache=StartCache(self._fingerprint, self._engine.spec, *folders, own)
        )
        with self._optional("Health checks are off", collective=False):
            if world.rank() == 0:
                self._open()

    def close(self) -> None:
        """Put the trained weights back, and delete the copy of the starting weights."""
        if self._swap is not None:
            self._swap.close()

    def _subject(self, step: int, version: Version = "trained") -> Subject:
        """Return the model after so many steps, or with `version` another state of the engine's weights."""
        assert self._swap is not None or version == "start"
        name = (self._fingerprint, step, *(() if isinstance(version, str) else ("saved",)))
        weights = Weights(name, partial(self._swap.holding, version) if self._swap else None)
        return Subject(lambda: self._sampler, weights, self._journal)

    @cached_property
    def _sampler(self) -> Sampler:
        inputs, source = self._inputs, self._engine.spec.source
        return plain_sampler(self._config, source, inputs.tokenizer, self._must_stop, through=inputs.sampler)

    def _must_stop(self) -> str | None:
        return self._interruption.own_reason(self._seconds_to_stop())

    @contextmanager
    def _comparing(self) -> Iterator[None]:
        """Restore the engine's trained weights when this context ends, even after an error."""
        try:
            yield
        finally:
            self._start.save_cache()
            if self._swap is not None:
                self._swap.restore()

    def _evaluator(self, split: str) -> HeldOutEvaluator:
        if split not in self._evaluators:
            inputs, settings, online = self._inputs, self._config.eval, self._inputs.online
            batches = inputs.test if split == "test" else inputs.validation
            assert batches is not None
            name = HOLDOUT_NAME if settings.holdout and split == "val" else ", ".join(batches.corpus.audit.names)
            held_out = HeldOut(name, batches.corpus, () if online else batches, inputs.tokenizer, settings.samples)
            held_out.columns = inputs.prompts[split].columns if online else {}
            evaluator = self._evaluators[split] = HeldOutEvaluator(
                held_out,
                online.judges if online else None,
                data.shared_prompts(inputs.batches.corpus, batches.corpus),
                notes=self._notes,
                generates=ParallelDims.of(self._config.parallel, world.size()).can_unshard or bool(inputs.server),
                must_generate=online is not None,
                must_stop=self._must_stop,
                divergence=self._divergence,
            )
            if held_out.prompts and not evaluator.generates:
                fix = f"Set sample.server, or run {self._folder.command('eval')}."
                self._notes.append(f"A model split this way cannot generate. {fix}")
                log.info(self._notes[-1])
        return self._evaluators[split]

    @property
    def _final_evaluator(self) -> HeldOutEvaluator | None:
        return self._evaluator("test" if self._inputs.test else "val") if self._inputs.judged else None

    def _settings(self, evaluator: HeldOutEvaluator | None) -> Settings:
        held_out, online = evaluator.held_out if evaluator else None, self._inputs.online is not None
        return comparison_settings(self._config, held_out, self._traits, online)

    @cached_property
    def _traits(self) -> Traits:
        return world.on_main(lambda: History.read(self._folder).traits)

    def validate(self, split: str, step: Callable[[], int], title: str, check: Callable[[], None]) -> dict[str, float]:
        """Sample and judge answers to the held-out prompts, and return the validation metrics."""
        evaluator, started = self._evaluator(split), time.monotonic()
        check()
        with self._comparing():
            at = step(), self._inputs.batches.steps
            model = self._subject(step())
            start = self._start if step() else replace(self._start, weights=model.weights)  # which saves a swap
            metrics = evaluator.validate(start, model, self._settings(evaluator), at)
        return metrics | {"time": max(world.all_gather(time.monotonic() - started))}

    def with_checks(
        self, validation: Validation, step: Callable[[], int], title: str, check: Callable[[], None]
    ) -> dict[str, float]:
        """Run `validation` and then the checks, so that the choice of the best checkpoint can use both."""
        metrics, started = validation(title, check), time.monotonic()
        if not step() or not self._inputs.checks.named:
            return metrics
        with self._comparing():
            results = self._inputs.checks.compare(self._start, self._as_saved(step()))
        if harmed := names_with(results, "harmed"):
            log.warning(f"At step {step()}, there is a clear loss in {harmed}.")
        spent = metrics["time"] + max(world.all_gather(time.monotonic() - started))
        has_figures = any(one["change"] is not None for one in results.values())
        known = harmed or (has_figures and not names_with(results, "failed") and not names_with(results, "unsettled"))
        count = sum(one["harmed"] for one in results.values())
        return metrics | {"time": spent} | ({HARMED: count} if known else {})

    def _as_saved(self, step: int) -> Subject:
        """Return the model with its weights rounded as `model/` has them, where that changes any."""
        rounding, spec = rounding_of(world.on_main(self._folder.record)), self._engine.spec
        has_only_matrices = spec.adapted and not spec.lora.also_train and not spec.source.has_adapter  # saved in fp32
        is_exact = has_only_matrices or rounding.dtype in (torch.float32, spec.precision.trained)
        return self._subject(step, "trained" if is_exact else rounding)

    def observe(self, line: dict[str, Any]) -> None:
        """Record a line of metrics from the loop, and sample answers or update the report if that is due."""
        step, steps = line["step"], self._inputs.batches.steps
        if self._config.eval.samples and line["split"] == "val" and 0 < step < steps:
            with self._optional(f"Nothing was sampled at step {step}"), self._timed("Sampling"), self._comparing():
                self._sample(step)
        if self._history is None:
            return
        lines = self._history.lines
        lines.append(line)
        if line["split"] == "val" or len(lines) <= 2 or len(lines) % max(steps // _CHECKS_IN_A_RUN, 1) == 0:
            with self._optional("A health check failed", collective=False):
                self._warn_once(training_findings(self._history))

    def _sample(self, step: int) -> None:
        if (evaluator := self._final_evaluator) is None or not evaluator.generates:
            return
        samples = evaluator.samples(self._start, self._subject(step), self._settings(evaluator))
        if self._history is not None:
            log.info(f"Step {step}: {samples_line(metrics := samples.metrics())}")
            self._warn_once(sample_findings(metrics, samples, self._history.traits, bool(self._inputs.online)))
            self._keep_samples(step, metrics, answers_side_by_side(samples, evaluator.held_out.written_prompts))

    def judge(self, step: int, seconds_to_stop: Callable[[], float]) -> None:
        """Compare the saved model with its start, and store the verdict. A stop raises Interrupted."""
        self._seconds_to_stop, held_out = seconds_to_stop, self._final_evaluator
        findings = world.on_main(lambda: list(training_findings(self._finished_history())))
        why_not = "Nothing was held out. Set eval.holdout, or run `preftune eval` with unseen --data."
        evaluator = (
            replace(held_out, findings=findings) if held_out else NoData(Assessment({}, findings, self._notes, why_not))
        )
        with self._timed("Evaluation"), self._comparing(), self._verdict_journal() as journal:
            tuned = replace(self._as_saved(step), journal=journal) if self._swap else self._start
            evaluation = compare(self._start, tuned, evaluator, self._inputs.checks, self._settings(held_out))
        world.on_main(partial(self._store, step, evaluation))

    @contextmanager
    def _verdict_journal(self) -> Iterator[Journal]:
        """Keep the saved model's answers on disk, so that a verdict which takes several jobs gets on in each."""
        weights = world.on_main(lambda: StoredRun.of(self._folder).final_weights[0])
        with Journal(self._folder.path / _JOURNAL.format(weights[:12])) as journal:
            journal.entries |= self._journal.entries
            yield journal

    def _finished_history(self) -> History:
        history = History.read(self._folder)
        return replace(history, record=history.record | {"status": "finished"})

    def _store(self, step: int, evaluation: Evaluation) -> None:
        figures = evaluation.verdict.figures
        if self._config.eval.samples and "samples" in figures:
            sampled = {name: value for name, value in figures.items() if name.startswith("samples")}
            self._keep_samples(step, sampled, evaluation.evidence["samples"])
        StoredRun.of(self._folder).add(evaluation, as_own=True)
        for journal in self._folder.path.glob(_JOURNAL.format("*")):
            journal.unlink()
        log.info("\n".join(verdict_lines(evaluation.verdict.to_json())))

    def report(self, announced: bool) -> None:
        """Write the model card and the report, once the run has finished."""
        if world.rank() == 0:
            with self._optional("The verdict is stored, but there is no report", collective=False), world.alone():
                run = StoredRun.of(self._folder)
                write_card(self._folder, self._folder.model, run.final_step, run.verdicts(run.evaluations()))
                write_report([run], self._folder.path / REPORT)
                (log.info if announced else log.debug)(f"Report: {self._folder.path / REPORT}")

    def raise_any_bug(self) -> None:
        """Raise the first unexpected error that `_optional` has held back, if there was one."""
        if self._bug is not None:
            raise self._bug

    def _open(self) -> None:
        store_trained_prompts(self._folder, self._inputs.trained_prompts)
        self._history = history = History.read(self._folder)
        kept = [line for line in history.observations.get("sampled", []) if line["step"] <= history.step]
        self._keep(audit=audit_of(self._inputs.batches.corpus), sampled=kept)
        self._add_seconds("Loading and the reference pass", self._interruption.started)

    def _keep_samples(self, step: int, metrics: dict[str, Any], shown: list[dict[str, Any]]) -> None:
        if self._history is not None:
            earlier = [line for line in self._history.observations["sampled"] if line["step"] != step]
            self._keep(sampled=[*earlier, {"step": step} | metrics], latest_samples=shown)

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
        """Let training go on if the enclosed work fails.

        An expected failure becomes a warning. An unexpected one is also raised later, once the model is saved.
        """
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

"""A job from start to finish. Each step first looks for its result on disk, so resuming is running again."""

from __future__ import annotations

import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from preftune.commands.jobs.inputs import Job
from preftune.commands.train.session import run_training
from preftune.config import Config, load_config
from preftune.core import world
from preftune.core.console import log
from preftune.core.errors import Interrupted
from preftune.core.run_folder import RunFolder
from preftune.evaluation.history import REPORT
from preftune.evaluation.subject import StartCache, Subject
from preftune.folders.lifecycle import claimed, failure_recorded
from preftune.models.config import LoraConfig
from preftune.models.device import free_memory
from preftune.models.source import ModelSource, find_model
from preftune.parallel.build import build_engine
from preftune.sampling.journal import Journal
from preftune.sampling.sampler import Weights
from preftune.scoring.engine import Engine, EngineSpec
from preftune.setup.arguments import InMemory
from preftune.setup.comparing import answer_cache
from preftune.setup.policy import find_moved_model
from preftune.setup.sampling import find_sampler
from preftune.training.stopping import Interruption

_FOR_EACH_RUN = "tokenizer", "processor", "callbacks", "mix_rows", "teacher"  # of the objects from Python


class JobSession(ABC):
    """One engine samples and trains. It is loaded again only where it does not hold the weights that are wanted.

    Every process makes each call. The first alone writes the folder, and tells the others what is there.
    """

    def __init__(self, job: Job, started: float) -> None:
        self.job, self.config, self.interruption = job, job.config, Interruption.of(job.config.train, started)
        self.journal = Journal(job.folder.journal)
        self.sampler = find_sampler(
            job.config, job.start, job.tokenizer, job.prompts.corpus, self.interruption.own_reason, job.folder.served
        )
        self._engine: Engine | None = None
        self._held = ""  # the fingerprint of the engine's weights

    @abstractmethod
    def work(self) -> None: ...

    def run(self, resume: bool) -> dict[str, Any]:
        """The job's record, once it has ended or been stopped."""
        folder = self.job.folder
        with claimed(folder, resume, self.interruption), self.journal, failure_recorded(self._note_failure):
            self.update_record(status="running", error=None, identity=self.job.identity)
            try:
                self.work()
            except Interrupted as reason:
                log.info(f"Stopped: {reason}. Add --resume to go on.")
                return self.update_record(status="stopped")
            except BaseException:
                log.info(f"All that was finished is in {folder.path}. Add --resume to go on.")
                raise
            finally:
                self.sampler.close()
                self._release()
            log.info(f"Report: {folder.path / REPORT}")
            return self.update_record(status="finished")

    def update_record(self, **entries: Any) -> dict[str, Any]:
        return world.on_main(lambda: self.job.folder.update_record(**entries))

    def _note_failure(self, **entries: Any) -> None:
        if world.rank() == 0:  # without waiting for the others, which may not have failed
            self.job.folder.update_record(**entries)

    def starting_model(self) -> Subject:
        """A loaded model is saved first. It then stays as it is, and every run has a path to start from."""
        job, source = self.job, self.job.start
        if source.loaded is not None:
            world.on_main(partial(self._save_start, source.loaded))
            source = find_model(self.config.model.model_copy(update={"path": job.start_path}))
        cache = StartCache(source.fingerprint, job.policy, answer_cache(self.config), None)
        start = Subject(lambda: self.sampler, self._weights(source, self.config.lora), self.journal, cache)
        job.checks.measure_start(start)  # now, while the engine holds these weights anyway
        start.save_cache()
        return start

    def _save_start(self, model: Any) -> None:
        job = self.job
        if not job.folder.first_rows.exists():
            shutil.rmtree(job.folder.start, ignore_errors=True)
            model.save_pretrained(job.folder.start)
            (job.objects.processor or job.tokenizer).save_pretrained(job.folder.start)

    def saved_model(self, config: Config, run: RunFolder) -> Subject:
        """Return a run's result as its `model/` holds it, which is what a verdict is about."""
        weights = self._weights(self._source(config, run, run.model), LoraConfig(quantize=config.lora.quantize))
        return Subject(lambda: self.sampler, weights, self.journal)

    def trained_weights(self, config: Config, run: RunFolder) -> Weights:
        """Train the run unless it has finished, and return its exact weights, from which the job goes on."""
        trains = (world.on_main(run.record_if_any) or {}).get("status") != "finished"
        if trains:
            self.interruption.check()
            self.interruption.started = time.monotonic()  # for the run's own timings
            given = self.job.objects
            objects = InMemory(**{name: getattr(given, name) for name in _FOR_EACH_RUN})
            run_training(config, objects, True, self.interruption, self._engine_for)
            if world.on_main(run.record)["status"] != "finished":
                raise Interrupted(self.interruption.reason() or "train.max_time is nearly up")
        else:
            _warn_of_changes(config, run)
        source = self._source(config, run, run.model_to_continue)
        self._held = source.fingerprint if trains else self._held
        return self._weights(source, LoraConfig(quantize=config.lora.quantize))

    def _source(self, config: Config, run: RunFolder, model: Path) -> ModelSource:
        tuned = config.model.model_copy(update={"path": str(model), "revision": None, "tokenizer": None})
        return find_moved_model(tuned, run, key=run.path.name)

    def _weights(self, source: ModelSource, lora: LoraConfig) -> Weights:
        planned = self.job.policy
        decided = planned.source.settings.model_dump(include={"compile", "recompute"})
        source = replace(
            source, processor=self.job.start.processor, settings=source.settings.model_copy(update=decided)
        )
        spec = replace(planned, source=source, lora=lora)
        version = source.fingerprint if self.config.sample.server else (source.fingerprint, lora.quantize)
        return Weights(version, partial(self._lent, spec))

    @contextmanager
    def _lent(self, spec: EngineSpec) -> Iterator[Engine]:
        yield self._engine_for(spec)

    def _engine_for(self, spec: EngineSpec) -> Engine:
        def loaded_as(spec: EngineSpec) -> object:
            return spec.precision, spec.source.settings.compile, spec.source.settings.recompute

        if not self._engine or (self._held, loaded_as(self._engine.spec)) != (spec.source.fingerprint, loaded_as(spec)):
            self._release()
            self._engine, self._held = build_engine(spec, self.config.parallel), spec.source.fingerprint
        self._engine.follow_plan(spec)
        return self._engine

    def _release(self) -> None:
        if self._engine is not None:
            self._engine.release()
            self._engine = None
            free_memory()


def _warn_of_changes(config: Config, run: RunFolder) -> None:
    then = load_config(run.config_file)
    for section in ("train", "optim"):
        asked = getattr(config, section).model_dump(exclude_defaults=True, exclude={"max_time", "pack_tokens"})
        used = getattr(then, section).model_dump()
        for key in (key for key, value in asked.items() if value != used[key]):
            log.warning(
                f"{run.path} is already trained, and not with this {section}.{key}. For that, start again with "
                "another --out."
            )

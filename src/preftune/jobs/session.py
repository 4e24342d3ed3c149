"""A job while it runs. Each step first looks for its result on disk, so resuming is running again."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from preftune.config import Config
from preftune.core import world
from preftune.core.console import log
from preftune.core.errors import Interrupted
from preftune.core.run_folder import RunFolder
from preftune.evaluation.history import REPORT
from preftune.evaluation.subject import StartCache, Subject
from preftune.folders.lifecycle import claimed, failure_recorded, quiet
from preftune.jobs.inputs import Job
from preftune.jobs.shared_engine import SharedEngine
from preftune.models.config import LoraConfig
from preftune.models.source import ModelSource, find_model
from preftune.run.fitting import dry_run
from preftune.run.rehearsing import answer_prompts
from preftune.sampling.journal import Journal
from preftune.sampling.sampler import Weights
from preftune.scoring.engine import Engine
from preftune.setup.arguments import InMemory
from preftune.setup.comparing import answer_cache
from preftune.setup.policy import built_engine, find_moved_model
from preftune.setup.sampling import find_sampler
from preftune.training.config import REHEARSAL
from preftune.training.rehearsal import RehearsalBatches
from preftune.training.stopping import Interruption


class JobSession:
    """Holds a job's folder, sampler, journal and engine, and gives the weights of its start and of its runs.

    Every process makes each call. The first alone writes the folder, and tells the others what is there.
    """

    def __init__(self, job: Job, started: float) -> None:
        self.job, self.config, self.interruption = job, job.config, Interruption.of(job.config.train, started)
        self.journal = Journal(job.folder.journal)
        self.sampler = find_sampler(
            job.config, job.start, job.tokenizer, job.prompts.corpus, self.interruption.own_reason, job.folder.served
        )
        self.sampler.expect_resident(0)  # no optimiser is there while a job samples
        self.engine = SharedEngine(job.config.parallel)
        self.record: dict[str, Any] = {}  # the folder's, as of the latest change of status

    @contextmanager
    def running(self, resume: bool) -> Iterator[None]:
        """Claim the folder, and record how the enclosed work ends. A stop by a signal or the clock is no error."""
        folder = self.job.folder
        with claimed(folder, resume, self.interruption), self.journal, failure_recorded(self._note_failure):
            self._update_record(status="running", error=None, identity=self.job.identity)
            try:
                yield
            except Interrupted as reason:
                log.info(f"Stopped: {reason}. Add --resume to go on.")
                self._update_record(status="stopped")
                return
            except BaseException:
                log.info(f"All that was finished is in {folder.path}. Add --resume to go on.")
                raise
            finally:
                self.sampler.close()
                self.engine.release()
            log.info(f"Report: {folder.path / REPORT}")
            self._update_record(status="finished")

    def _update_record(self, **entries: Any) -> None:
        self.record = world.on_main(lambda: self.job.folder.update_record(**entries))

    def _note_failure(self, **entries: Any) -> None:
        if world.rank() == 0:  # without waiting for the others, which may not have failed
            self.job.folder.update_record(**entries)

    def starting_model(self) -> Subject:
        """Return the starting model, with its checks measured.

        A loaded model is saved first. It then stays as it is, and every run has a path to start from.
        """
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

    def cache_rehearsal(self, config: Config, objects: InMemory, run: RunFolder) -> None:
        """Cache the answers of `train.rehearse_model` before a run, which would load that model beside its own."""
        if not (config.train.rehearse_model and config.reference.cache):
            return
        inputs = dry_run(config, objects, world.on_main(run.record_if_any))
        spec, batches = inputs.rehearsed, inputs.mix_batches[REHEARSAL]
        assert spec is not None
        assert isinstance(batches, RehearsalBatches)

        def alone() -> AbstractContextManager[Engine]:
            self.engine.release()
            return built_engine(spec, config.parallel)

        fingerprint = world.on_main(lambda: spec.source.fingerprint)
        with quiet():
            answer_prompts(inputs, batches, Weights((fingerprint, 0), alone), fingerprint, self.interruption.own_reason)

    def exact_weights(self, config: Config, run: RunFolder, just_trained: bool) -> Weights:
        """Return a finished run's weights, unrounded. If it was `just_trained`, the engine holds them already."""
        source = self._source(config, run, run.model_to_continue)
        if just_trained:
            self.engine.fingerprint = source.fingerprint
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
        return Weights(version, lambda: nullcontext(self.engine.get(spec)))

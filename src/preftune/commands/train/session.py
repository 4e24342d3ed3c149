"""A run from start to finish: claim the folder, build the trainer, run the loop, and leave the result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from preftune.config import Config
from preftune.core import world
from preftune.core.console import log
from preftune.core.errors import RunError, first_line
from preftune.core.run_folder import RunFolder
from preftune.core.types import Totals
from preftune.folders.lifecycle import claimed, failure_recorded
from preftune.folders.model_folder import (
    WriteError,
    model_files,
    rounding_of,
    write_run_model,
)
from preftune.models.device import choose_device
from preftune.models.precision import dtype_name
from preftune.models.quantized import check_quantizer
from preftune.models.rounding import Rounding
from preftune.objectives import build_objective
from preftune.parallel.build import build_engine
from preftune.parallel.job import process_group
from preftune.run.fitting import fit
from preftune.run.inputs import Inputs, read_inputs
from preftune.run.monitor import Monitor
from preftune.run.record import RunRecord
from preftune.run.sample_log import SampleLog
from preftune.run.sources import build_sources
from preftune.sampling.episodes.pool import closing_environments
from preftune.sampling.sampler import Weights
from preftune.scoring.engine import Engine, EngineSpec
from preftune.scoring.memory import advice, is_out_of_memory, within_memory
from preftune.scoring.output import ScorerOutput
from preftune.scoring.pack import Pack
from preftune.setup.arguments import InMemory
from preftune.training.lean import check_8bit_kernel
from preftune.training.loop import Listener, Loop, Validation
from preftune.training.step import Source
from preftune.training.stopping import Interrupted, Interruption
from preftune.training.trackers import check_trackers
from preftune.training.trainer import BaseTrainer

_SWAPPING_DEVICES = {"cpu"}


@closing_environments()
def run_training(
    config: Config,
    objects: InMemory,
    resume: bool,
    interruption: Interruption,
    job_engine: Callable[[EngineSpec], Engine] | None = None,
) -> None:
    """`job_engine` makes it one of a job's runs: the job holds the model, goes on from it and gives the verdict."""
    folder, device = RunFolder(Path(str(config.out)).expanduser()), choose_device(config.model.device)
    with process_group(device), ExitStack() as cleanup:
        world.on_main(lambda: folder.check_usable(resume))
        check_trackers(config.log.trackers)
        check_quantizer(config.lora)
        if config.optim.name == "adamw8bit":
            check_8bit_kernel(torch.device("cpu") if config.parallel.offload else device)
        resumed = world.on_main(folder.record_if_any)
        checked = not job_engine  # a job runs the checks, against the model that it started from
        inputs = read_inputs(config, objects, build_objective(config.objective), world.size(), resumed, checked)
        record = RunRecord(inputs, fit(inputs, resumed), folder, job_engine is not None)
        cleanup.enter_context(claimed(folder, resume, interruption))
        try:
            with failure_recorded(record.note_failure):
                _Session(inputs, record, interruption, cleanup, job_engine).run(objects.callbacks)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise RunError(f"Out of memory: {first_line(error)}. To fit the model, {advice(inputs.policy)}.") from error


@dataclass
class _Session:
    inputs: Inputs
    record: RunRecord
    interruption: Interruption
    cleanup: ExitStack
    job_engine: Callable[[EngineSpec], Engine] | None

    def __post_init__(self) -> None:
        self.config, self.folder = self.inputs.config, self.record.folder
        self.fingerprints = self.record.identity["fingerprints"]

    def run(self, callbacks: Sequence[Listener]) -> None:
        if not self.record.has_work_left():
            return
        trainer = self._build_trainer()
        try:
            sources = build_sources(self.inputs, trainer.engine, self.fingerprints, self.interruption, self.cleanup)
        except Interrupted as reason:
            self._say_stopped("in the reference pass", reason)
            self.record.set_status("stopped")
            return
        monitor = Monitor(self.inputs, trainer.engine, self.folder, self.interruption, self.fingerprints["model"])
        self.cleanup.callback(monitor.close)
        loop, test = self._build_loop(trainer, sources, monitor, callbacks)
        if self.record.checkpoint is not None:
            loop.restore(self.record.checkpoint)

        first_step, interrupted = loop.state.step, loop.run()
        if interrupted and loop.state.step == first_step and not self.interruption.was_signalled:
            log.warning("train.max_time left no time for a step, after loading and what is kept for saving. Raise it.")
        if loop.state.step > 0 or not interrupted:
            self._write_model(loop, bool(self.job_engine) and not interrupted)
        self._finish(loop, interrupted or self._conclude(loop, monitor, test))
        if self.record.status == "finished":
            monitor.report(announced=not self.job_engine)
        monitor.raise_any_bug()

    def _build_trainer(self) -> BaseTrainer:
        if self.job_engine:
            engine = self.job_engine(self.inputs.policy)
        else:
            engine = build_engine(self.inputs.policy, self.config.parallel)
            self.cleanup.callback(engine.release)
        world.on_main(lambda: self.record.open(engine))
        self._announce(engine)
        trainer = BaseTrainer(engine, self.config.optim)
        self._try_longest_example(engine)
        if server := self.inputs.server:
            self.cleanup.callback(server.close)
            with server.using(self._weights(engine, 0)):  # it may refuse them, and they show how it rounds
                log.info("The server has loaded the starting weights.")
        return trainer

    def _build_loop(
        self, trainer: BaseTrainer, sources: Sequence[Source], monitor: Monitor, callbacks: Sequence[Listener]
    ) -> tuple[Loop, Validation | None]:
        """Return the loop, and the pass over the test data if there is any."""
        inputs, criterion, trackers = self.inputs, sources[0].criterion, self.record.trackers(self.cleanup)
        listeners = [monitor.observe, *([trackers.log] if trackers else []), *(callbacks if world.rank() == 0 else [])]
        loop: Loop
        held_out = {"val": inputs.validation, "test": inputs.test}
        validations: dict[str, Validation] = {
            split: partial(criterion.validate, batches) for split, batches in held_out.items() if batches
        }
        if online := inputs.online:
            online.sampler.must_stop = lambda: self.interruption.own_reason(loop.seconds_to_save())
            samples = SampleLog(self.folder, self.config.log.samples or 0, trackers)
            online.attach(criterion, partial(self._weights, trainer.engine), samples)
            validations = {split: partial(monitor.validate, split, lambda: loop.state.step) for split in validations}
        if "val" in validations and self.config.checkpoint.keep_best:
            validations["val"] = partial(monitor.with_checks, validations["val"], lambda: loop.state.step)
        loop = Loop(
            config=self.config,
            trainer=trainer,
            sources=sources,
            validation=validations.get("val"),
            folder=self.folder,
            checkpoints=self.record.checkpoints,
            interruption=self.interruption,
            early=self.record.early,
            listeners=listeners,
            share_of_peak=self.record.plan.share_of_peak,
        )
        monitor.begin(criterion, loop.seconds_to_go_on)
        return loop, validations.get("test")

    def _conclude(self, loop: Loop, monitor: Monitor, test: Validation | None) -> str | None:
        """Score the test data and give the verdict, or else return why that was interrupted."""
        if loop.state.early_stop:
            log.info(f"Stopped early at step {loop.state.step}: {loop.state.early_stop}.")
        try:
            if test:
                loop.score("test", test)
            if not self.job_engine:
                with loop.keeping_steps():
                    monitor.judge(loop.state.step, loop.seconds_to_save)
        except Interrupted as reason:
            loop.save()
            return f"{reason}, before the verdict"
        return None

    def _finish(self, loop: Loop, interrupted: str | None) -> None:
        state = loop.state
        if interrupted:
            self._say_stopped(f"at step {state.step} of {loop.batches.steps}", interrupted)
        self.record.set_status(
            "stopped" if interrupted else "finished",
            step=state.step,
            early_stop=state.early_stop,
            stop_rule=self.record.early.rule,
            skipped_steps=state.skipped,
            loss_scale_retries=loop.trainer.loss_scale_retries,
        )

    def _weights(self, engine: Engine, step: int) -> Weights:
        return Weights.of(engine, (self.fingerprints["model"], step))

    def _say_stopped(self, where: str, reason: object) -> None:
        if not self.job_engine:
            log.info(f"Stopped {where}: {reason}. Add --resume to go on.")

    def _write_model(self, loop: Loop, keeps_exact: bool) -> None:
        folder = self.folder
        outputs = {folder.model: rounding_of(world.on_main(folder.record))}
        if keeps_exact and outputs[folder.model].dtype != torch.float32:
            outputs[folder.exact_model] = Rounding()
        try:
            for out, rounding in outputs.items():
                write_run_model(folder, out, loop.state.step, partial(loop.trainer.engine.save, rounding=rounding))
        except WriteError as error:
            if world.size() == 1:  # of several processes, only one may have met the error
                with suppress(RunError, OSError):
                    loop.save()  # with checkpoint.keep_last=0, these weights are nowhere else
            raise RunError(f"{error} Make room and add --resume, {self.record.checkpoints.restart_point()}.") from error
        world.on_main(lambda: folder.update_record(model_files=model_files(folder.model), model_step=loop.state.step))

    def _announce(self, engine: Engine) -> None:
        batches, precision = self.inputs.batches, dtype_name(engine.spec.precision.compute)
        count = self.config.sample.count
        kind = f"prompts, with {count} answer{'s' * (count > 1)} to each" if self.inputs.online else "examples"
        log.info(
            f"Training {'an adapter' if engine.spec.adapted else 'all weights'} on {len(batches.corpus):,} {kind}: "
            f"{batches.steps:,} steps, batch size {self.config.train.batch_size}, learning rate "
            f"{self.config.optim.lr:g}, {precision} on {engine.device.type}."
        )
        for name, own in self.inputs.mix.items():
            size = min(own.batch_size, len(own.corpus))
            log.info(
                f"Each step adds {size:,} of the {len(own.corpus):,} examples of {name}, at weight {own.weight:g}."
            )

    def _try_longest_example(self, engine: Engine) -> None:
        """A GPU that cannot hold it should say so now. A CPU would spend long on it, and can swap."""
        if engine.device.type in _SWAPPING_DEVICES:
            return
        batch = [batches.longest() for batches in (self.inputs.batches, *self.inputs.mix_batches.values())]
        needs = self.inputs.objective.needs

        def any_loss(pack: Pack, output: ScorerOutput, totals: Totals) -> torch.Tensor:
            assert output.token_logps is not None
            return output.token_logps.mean()

        within_memory(engine, batch, lambda: engine.backward(batch, needs, any_loss))
        engine.scorer.zero_grad()

"""A run from start to finish: claim the folder, build the parts, run the loop, and leave the result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from preftune.commands.arguments import InMemory
from preftune.commands.lifecycle import claimed, differences, failure_recorded
from preftune.commands.model_folder import (
    WriteError,
    model_damage,
    model_files,
    rounding_of,
    save_base_files,
    write_model_folder,
)
from preftune.commands.sampling import stop_tokens
from preftune.commands.stored_runs import record_entries
from preftune.commands.train.fitting import fit
from preftune.commands.train.identity import check_same_run, identify
from preftune.commands.train.inputs import Inputs, read_inputs
from preftune.commands.train.monitor import Monitor
from preftune.commands.train.reference import build_reference
from preftune.commands.train.sample_log import SampleLog
from preftune.config import Config
from preftune.core import world
from preftune.core.console import log
from preftune.core.errors import InputError, RunError, first_line
from preftune.core.paths import write_atomically
from preftune.core.run_folder import SAMPLES, RunFolder
from preftune.core.types import Totals
from preftune.core.yaml_text import dump_yaml, read_yaml
from preftune.data import custom_template
from preftune.evaluation.stored_run import StoredRun
from preftune.models.device import choose_device
from preftune.models.precision import dtype_name
from preftune.models.quantized import check_quantizer
from preftune.models.rounding import Rounding
from preftune.objectives import build_objective
from preftune.parallel.build import build_engine
from preftune.parallel.job import process_group
from preftune.planning.estimate import Plan
from preftune.sampling.episodes.pool import closing_environments
from preftune.sampling.judges.consistency import check_same_judges
from preftune.sampling.sampler import Weights
from preftune.scoring.engine import Engine, EngineSpec
from preftune.scoring.memory import advice, is_out_of_memory, within_memory
from preftune.scoring.output import ScorerOutput
from preftune.scoring.pack import Pack
from preftune.training.checkpoints import Checkpoint, Checkpoints
from preftune.training.lean import check_8bit_kernel
from preftune.training.loop import Listener, Loop, Validation
from preftune.training.optimizer import Optimizer
from preftune.training.step import Learner
from preftune.training.stopping import EarlyStop, Interrupted, Interruption
from preftune.training.trackers import Trackers, check_trackers, rewindable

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
        session = _Session(inputs, fit(inputs, resumed), folder, interruption, cleanup, job_engine)
        cleanup.enter_context(claimed(folder, resume, interruption))
        try:
            with failure_recorded(session.note_failure):
                session.run(objects.callbacks)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise RunError(f"Out of memory: {first_line(error)}. To fit the model, {advice(inputs.policy)}.") from error


class _Session:
    def __init__(
        self,
        inputs: Inputs,
        plan: Plan,
        folder: RunFolder,
        interruption: Interruption,
        cleanup: ExitStack,
        job_engine: Callable[[EngineSpec], Engine] | None,
    ) -> None:
        self.inputs, self.config, self.folder = inputs, inputs.config, folder
        self.plan, self.identity, self.interruption, self.cleanup = plan, identify(inputs), interruption, cleanup
        self.job_engine = job_engine
        self.checkpoints = Checkpoints(folder.checkpoints, self.config.checkpoint)
        held_out = inputs.validation.corpus.fingerprint if inputs.validation else None
        self.early = EarlyStop(self.config.eval.stop, held_out)
        self.status: str | None = None  # None until this process has written the record

    def run(self, callbacks: Sequence[Listener]) -> None:
        inputs, folder, checkpoint = self.inputs, self.folder, None
        if world.on_main(lambda: folder.holds_run):
            record = world.on_main(folder.record)
            check_same_run(folder, record, self.identity)
            as_before = (record.get("stop_rule"), record["steps"]) == (self.early.rule, inputs.batches.steps)
            complete = as_before or record["step"] == inputs.batches.steps
            damage = world.on_main(lambda: model_damage(folder)) if record["status"] == "finished" else None
            if record["status"] == "finished" and complete and not damage:
                log.info(f"{folder.path} has already finished, at step {record['step']}.")
                return
            checkpoint = self._checkpoint_to_resume(record, damage)
            if checkpoint and inputs.online:
                check_same_judges(inputs.online.judges, inputs.online.prompts, folder.path)
        elif inputs.online and world.on_main((folder.path / SAMPLES).exists):
            raise InputError(f"{folder.path / SAMPLES} is in the way of the run's own. Name another --out.")

        if self.job_engine:
            engine = self.job_engine(inputs.policy)
        else:
            engine = build_engine(inputs.policy, self.config.parallel)
            self.cleanup.callback(engine.release)
        world.on_main(lambda: self._open_folder(engine, checkpoint))
        self._announce(engine)
        optimizer = Optimizer(engine, self.config.optim)
        self._try_longest_example(engine)
        try:
            reference = build_reference(inputs, engine, self.identity["fingerprints"], self.interruption)
        except Interrupted as reason:
            self._say_stopped("in the reference pass", reason)
            self._set_status("stopped")
            return
        if reference is not None:
            self.cleanup.callback(reference.close)

        learner = Learner(engine, inputs.objective, reference, optimizer, inputs.batches.corpus.max_tokens)
        monitor = Monitor(inputs, engine, folder, self.interruption, self.identity["fingerprints"]["model"])
        self.cleanup.callback(monitor.close)
        trackers = self._trackers(checkpoint) if world.rank() == 0 else None
        listeners = [monitor.observe, *([trackers.log] if trackers else []), *(callbacks if world.rank() == 0 else [])]
        loop: Loop
        held_out = {"val": inputs.validation, "test": inputs.test}
        validations: dict[str, Validation] = {
            split: partial(learner.validate, batches) for split, batches in held_out.items() if batches
        }
        if online := inputs.online:
            online.sampler.must_stop = lambda: self.interruption.own_reason(loop.seconds_to_save())
            online.attach(
                learner, partial(self._weights, engine), SampleLog(folder, self.config.log.samples or 0, trackers)
            )
            validations = {split: partial(monitor.validate, split, lambda: loop.state.step) for split in validations}
        if inputs.server:
            self.cleanup.callback(inputs.server.close)
            with inputs.server.using(self._weights(engine, 0)):  # it may refuse them, and they show how it rounds
                log.info("The server has loaded the starting weights.")
        if "val" in validations and self.config.checkpoint.keep_best:
            validations["val"] = partial(monitor.with_checks, validations["val"], lambda: loop.state.step)
        loop = Loop(
            config=self.config,
            learner=learner,
            batches=inputs.batches,
            validation=validations.get("val"),
            folder=folder,
            checkpoints=self.checkpoints,
            interruption=self.interruption,
            early=self.early,
            listeners=listeners,
            share_of_peak=self.plan.share_of_peak,
        )
        monitor.begin(reference, loop.seconds_to_go_on)
        if checkpoint is not None:
            loop.restore(checkpoint)
        first_step, interrupted = loop.state.step, loop.run()
        if interrupted and loop.state.step == first_step and not self.interruption.was_signalled:
            log.warning("train.max_time left no time for a step, after loading and what is kept for saving. Raise it.")
        if loop.state.step > 0 or not interrupted:
            self._write_model(loop, bool(self.job_engine) and not interrupted)
        self._finish(loop, interrupted or self._conclude(loop, monitor, validations.get("test")))
        if self.status == "finished":
            monitor.report(announced=not self.job_engine)
        monitor.raise_any_bug()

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
        self._set_status(
            "stopped" if interrupted else "finished",
            step=state.step,
            early_stop=state.early_stop,
            stop_rule=self.early.rule,
            skipped_steps=state.skipped,
            loss_scale_retries=loop.learner.loss_scale_retries,
        )

    def _weights(self, engine: Engine, step: int) -> Weights:
        return Weights.of(engine, (self.identity["fingerprints"]["model"], step))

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
                write_model_folder(folder, out, loop.state.step, partial(loop.learner.engine.save, rounding=rounding))
        except WriteError as error:
            if world.size() == 1:  # of several processes, only one may have met the error
                with suppress(RunError, OSError):
                    loop.save()  # with checkpoint.keep_last=0, these weights are nowhere else
            raise RunError(f"{error} Make room and add --resume, {self.checkpoints.restart_point()}.") from error
        world.on_main(lambda: folder.update_record(model_files=model_files(folder.model), model_step=loop.state.step))

    def note_failure(self, **entries: Any) -> None:
        if self.status == "running" and world.rank() == 0:
            self.status = "failed"
            self.folder.update_record(**entries)

    def _checkpoint_to_resume(self, record: dict[str, Any], damage: str | None) -> Checkpoint | None:
        """`damage` is what is wrong with a finished run's model folder."""
        world.on_main(self.checkpoints.clear_leftovers)
        checkpoint, steps = self.checkpoints.newest_whole(set_aside=True), self.inputs.batches.steps
        if damage and checkpoint is None:
            raise InputError(
                f"{self.folder.model} is damaged: {damage}. There is no checkpoint to write it from, so restore it "
                "from a copy, or train again with another --out."
            )
        if damage:
            log.warning(f"{self.folder.model} is damaged: {damage}. It will be written again.")
        if checkpoint is None and record["status"] == "finished":
            raise InputError(
                f"{self.folder.path} has finished and has no complete checkpoint to go on from. "
                "Start a new run with its model folder as --model."
            )
        if checkpoint is None:
            log.info("There is no complete checkpoint, so training starts from the first step.")
            return None
        if checkpoint.step > steps:
            raise InputError(
                f"Cannot resume {self.folder.path}: it is at step {checkpoint.step}, past the {steps} now asked "
                "for. Raise train.max_steps or train.epochs."
            )
        before = world.on_main(lambda: read_yaml(self.folder.config_file))
        for change in differences(before.get("optim"), self.config.optim.model_dump(mode="json"), "optim"):
            log.warning(f"From here on, {change}.")
        if record["precision"] != (precision := dtype_name(self.inputs.policy.precision.compute)):
            log.warning(f"From here on, policy and reference compute in {precision}, not {record['precision']}.")
        if record["steps"] != steps:
            log.info(f"The run now has {steps} steps, not {record['steps']}; the schedule follows the new length.")
        log.info(f"Resuming from {checkpoint.folder}.")
        return checkpoint

    def _open_folder(self, engine: Engine, checkpoint: Checkpoint | None) -> None:
        """The record comes first: it is what marks the folder as a run's."""
        inputs, source = self.inputs, self.inputs.policy.source
        tracking = {}
        if self.folder.holds_run:
            StoredRun.of(self.folder).reopen()
            tracking = self._tracking(checkpoint)
        self.folder.update_record(
            status="running",
            error=None,
            step=checkpoint.step if checkpoint else 0,
            steps=inputs.batches.steps,
            versions={name: version(name) for name in ("preftune", "torch", "transformers", "peft")},
            base_model=None if source.base is None or Path(source.base).exists() else source.base,
            adapter=self.inputs.policy.adapted,
            reward_model=source.rewards,
            source_dtype=dtype_name(source.result_dtype),
            device=engine.device.type,
            precision=dtype_name(inputs.policy.precision.compute),
            weights="bf16" if inputs.policy.precision.lean else "fp32",
            compiled=engine.blocks.compiled,
            recompute=self.plan.recompute,
            planned_memory=self.plan.memory_bytes,
            processes=world.size(),
            scoring_path=engine.scorer.path,
            attention=engine.scorer.attention.kernel if engine.scorer.shares else None,
            counts=inputs.counts,
            online=inputs.online is not None,
            **record_entries(source),
            **self.identity,
            **tracking,
        )
        self.status = "running"
        write_atomically(self.folder.config_file, dump_yaml(self._settings()))
        validated = checkpoint is not None and checkpoint.manifest()["state"]["validation"] is not None
        self.folder.keep_metrics(checkpoint.step if checkpoint else -1, validated)
        if inputs.online:
            self.folder.keep_samples(checkpoint.step if checkpoint else 0)
        if not self.folder.base_files.exists():
            stops = stop_tokens(self.config.data, source, inputs.tokenizer)
            if source.listed_stop_tokens and not (inputs.online or self.job_engine):
                stops = set(source.stop_tokens)  # the data's answers were given one of these
            save_base_files(
                self.folder, engine.scorer.model, inputs.tokenizer, source, custom_template(self.config.data), stops
            )

    def _tracking(self, checkpoint: Checkpoint | None) -> dict[str, Any]:
        """The record's entries on what the trackers already have. Call it before the config and metrics change."""
        record, folder = self.folder.record(), self.folder
        if not record.get("trackers"):
            return {}
        sent = record.get("tracked_steps", {})
        for line in folder.metrics():
            sent[line["split"]] = max(line["step"], sent.get(line["split"], 0))
        same_course = (read_yaml(folder.config_file).get("optim"), record["steps"]) == (
            self._settings()["optim"],
            self.inputs.batches.steps,
        )
        step = checkpoint.step if checkpoint else 0
        if same_course or sent.get("train", 0) <= step:
            return {"tracked_steps": sent}
        kept = {split: step for split in sent if split != "test"} if checkpoint else {}
        return {"tracked_steps": kept, "trackers": rewindable(record["trackers"])}

    def _settings(self) -> dict[str, Any]:
        return self.config.model_dump(mode="json")

    def _announce(self, engine: Engine) -> None:
        batches, precision = self.inputs.batches, dtype_name(engine.spec.precision.compute)
        kind = f"prompts, with {self.config.sample.count} answers to each" if self.inputs.online else "examples"
        log.info(
            f"Training {'an adapter' if engine.spec.adapted else 'all weights'} on {len(batches.corpus):,} {kind}: "
            f"{batches.steps:,} steps, batch size {self.config.train.batch_size}, learning rate "
            f"{self.config.optim.lr:g}, {precision} on {engine.device.type}."
        )

    def _try_longest_example(self, engine: Engine) -> None:
        """A GPU that cannot hold it should say so now. A CPU would spend long on it, and can swap."""
        if engine.device.type in _SWAPPING_DEVICES:
            return
        batch, needs = [self.inputs.batches.longest()], self.inputs.objective.needs

        def any_loss(pack: Pack, output: ScorerOutput, totals: Totals) -> torch.Tensor:
            assert output.token_logps is not None
            return output.token_logps.mean()

        within_memory(engine, batch, lambda: engine.backward(batch, needs, any_loss))
        engine.scorer.zero_grad()

    def _trackers(self, checkpoint: Checkpoint | None) -> Trackers | None:
        if not self.config.log.trackers:
            return None
        record = self.folder.record()
        run_ids, sent = record.get("trackers", {}), record.get("tracked_steps", {})
        next_step = checkpoint.step + 1 if checkpoint else 0
        trackers = Trackers(self.config.log.trackers, self.folder.path, self._settings(), run_ids, next_step, sent)
        self.cleanup.callback(lambda: trackers.close(self.status or "failed"))
        self.folder.update_record(trackers=trackers.run_ids)
        return trackers

    def _set_status(self, status: str, **entries: Any) -> None:
        self.status = status
        world.on_main(lambda: self.folder.update_record(status=status, **entries))

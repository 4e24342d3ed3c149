"""What a run writes into its folder about itself, and what it reads there to resume."""

from __future__ import annotations

from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any

from preftune.core import world
from preftune.core.console import log
from preftune.core.errors import InputError
from preftune.core.paths import write_atomically
from preftune.core.run_folder import SAMPLES, RunFolder
from preftune.core.yaml_text import dump_yaml, read_yaml
from preftune.data import custom_template
from preftune.evaluation.stored_run import StoredRun
from preftune.folders.lifecycle import differences
from preftune.folders.model_folder import (
    model_damage,
    save_base_files,
)
from preftune.folders.stored_runs import record_entries
from preftune.models.precision import dtype_name
from preftune.planning.estimate import Plan
from preftune.run.identity import check_same_run, identify
from preftune.run.inputs import Inputs
from preftune.run.loop import Loop
from preftune.sampling.judges.consistency import check_same_judges
from preftune.scoring.engine import Engine
from preftune.setup.sampling import stop_tokens
from preftune.training.checkpoints import Checkpoint, Checkpoints
from preftune.training.stopping import EarlyStop
from preftune.training.trackers import Trackers, rewindable


class RunRecord:
    """Keeps a run's `run.json` and config up to date, and decides where a resumed run goes on.

    Every process makes each call, unless a method says otherwise. Only the first writes the folder.
    """

    def __init__(self, inputs: Inputs, plan: Plan, folder: RunFolder, in_job: bool) -> None:
        """Identify the run. `in_job` says that it is part of `rounds` or `antislop`."""
        self.inputs, self.config, self.plan, self.folder = inputs, inputs.config, plan, folder
        self.identity, self.in_job = identify(inputs), in_job
        self.checkpoints = Checkpoints(folder.checkpoints, self.config.checkpoint)
        held_out = inputs.validation.corpus.fingerprint if inputs.validation else None
        self.early = EarlyStop(self.config.eval.stop, held_out)
        self.status: str | None = None  # None until this process has written the record
        self.checkpoint: Checkpoint | None = None  # the one to resume from

    def has_work_left(self) -> bool:
        """Return False if the run is done. Else find the checkpoint to resume from, or refuse another run's folder."""
        inputs, folder = self.inputs, self.folder
        if not world.on_main(lambda: folder.holds_run):
            if inputs.online and world.on_main((folder.path / SAMPLES).exists):
                raise InputError(f"{folder.path / SAMPLES} is in the way of the run's own. Name another --out.")
            return True
        record = world.on_main(folder.record)
        check_same_run(folder, record, self.identity)
        as_before = (record.get("stop_rule"), record["steps"]) == (self.early.rule, inputs.batches.steps)
        complete = as_before or record["step"] == inputs.batches.steps
        damage = world.on_main(lambda: model_damage(folder)) if record["status"] == "finished" else None
        if record["status"] == "finished" and complete and not damage:
            log.info(f"{folder.path} has already finished, at step {record['step']}.")
            return False
        self.checkpoint = self._checkpoint_to_resume(record, damage)
        if self.checkpoint and inputs.online and inputs.online.judges:
            check_same_judges(inputs.online.judges, inputs.online.prompts, folder.path)
        return True

    def note_failure(self, **entries: Any) -> None:
        """Record that a running run has failed. A process may call this without the others."""
        if self.status == "running" and world.rank() == 0:
            self.status = "failed"
            self.folder.update_record(**entries)

    def _checkpoint_to_resume(self, record: dict[str, Any], damage: str | None) -> Checkpoint | None:
        """Return the checkpoint to resume from, if any. `damage` describes a damaged model folder."""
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

    def open(self, engine: Engine) -> None:
        """Write the folder's files, and mark the run as running."""
        world.on_main(lambda: self._write_files(engine))

    def _write_files(self, engine: Engine) -> None:
        """Write the run's record, config and other files. The record comes first, since it marks the folder."""
        inputs, source, checkpoint = self.inputs, self.inputs.policy.source, self.checkpoint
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
            if source.listed_stop_tokens and not (inputs.online or self.in_job):
                stops = set(source.stop_tokens)  # the data's answers were given one of these
            save_base_files(
                self.folder.base_files,
                engine.scorer.model,
                inputs.tokenizer,
                source,
                custom_template(self.config.data),
                stops,
            )

    def _tracking(self, checkpoint: Checkpoint | None) -> dict[str, Any]:
        """Return the record's entries on what the trackers have received. Call it before the metrics are rewritten."""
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

    def trackers(self, cleanup: ExitStack) -> Trackers | None:
        """Connect to the trackers and return them. Only the first process has any."""
        if not self.config.log.trackers or world.rank():
            return None
        record, checkpoint = self.folder.record(), self.checkpoint
        run_ids, sent = record.get("trackers", {}), record.get("tracked_steps", {})
        next_step = checkpoint.step + 1 if checkpoint else 0
        trackers = Trackers(self.config.log.trackers, self.folder.path, self._settings(), run_ids, next_step, sent)
        cleanup.callback(lambda: trackers.close(self.status or "failed"))
        self.folder.update_record(trackers=trackers.run_ids)
        return trackers

    def set_status(self, status: str, **entries: Any) -> None:
        """Write the run's status, and any other entries, to its record."""
        self.status = status
        world.on_main(lambda: self.folder.update_record(status=status, **entries))

    def finish(self, loop: Loop, interrupted: str | None) -> None:
        """Record how the run ended. `interrupted` is why it was stopped, if it was."""
        state = loop.state
        if interrupted:
            self.say_stopped(f"at step {state.step} of {loop.batches.steps}", interrupted)
        self.set_status(
            "stopped" if interrupted else "finished",
            step=state.step,
            early_stop=state.early_stop,
            stop_rule=self.early.rule,
            skipped_steps=state.skipped,
            loss_scale_retries=loop.trainer.loss_scale_retries,
        )

    def say_stopped(self, where: str, reason: object) -> None:
        """Tell the user how to go on, unless the run is one of a job, which says that itself."""
        if not self.in_job:
            log.info(f"Stopped {where}: {reason}. Add --resume to go on.")

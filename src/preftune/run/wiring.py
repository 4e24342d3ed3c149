"""Connect a run's loop with its validation, its monitor, its trackers and the user's callbacks."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from preftune.core import world
from preftune.run.loop import Listener, Loop, Validation
from preftune.run.monitor import Monitor
from preftune.run.record import RunRecord
from preftune.run.sample_log import SampleLog
from preftune.run.step import Source
from preftune.trainer import Trainer
from preftune.training.stopping import Interruption


def build_loop(
    trainer: Trainer,
    sources: Sequence[Source],
    monitor: Monitor,
    record: RunRecord,
    interruption: Interruption,
    callbacks: Sequence[Listener],
    cleanup: ExitStack,
) -> tuple[Loop, Validation | None]:
    """Return the loop, and the pass over the test data if there is any. `cleanup` closes the trackers."""
    inputs, config, criterion, trackers = record.inputs, record.config, sources[0].criterion, record.trackers(cleanup)
    listeners = [monitor.observe, *([trackers.log] if trackers else []), *(callbacks if world.rank() == 0 else [])]
    loop: Loop
    held_out = {"val": inputs.validation, "test": inputs.test}
    validations: dict[str, Validation] = {
        split: partial(criterion.validate, batches) for split, batches in held_out.items() if batches
    }
    if online := inputs.online:
        online.sampler.must_stop = lambda: interruption.own_reason(loop.seconds_to_save())
        online.attach(criterion, trainer.weights, SampleLog(record.folder, config.log.samples or 0, trackers))
        validations = {split: partial(monitor.validate, split, lambda: loop.state.step) for split in validations}
    if "val" in validations and config.checkpoint.keep_best:
        validations["val"] = partial(monitor.with_checks, validations["val"], lambda: loop.state.step)
    loop = Loop(
        config=config,
        trainer=trainer,
        sources=sources,
        validation=validations.get("val"),
        folder=record.folder,
        checkpoints=record.checkpoints,
        interruption=interruption,
        early=record.early,
        listeners=listeners,
        share_of_peak=record.plan.share_of_peak,
    )
    monitor.begin(criterion, loop.seconds_to_go_on)
    return loop, validations.get("test")

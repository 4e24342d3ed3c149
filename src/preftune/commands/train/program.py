"""A run from start to finish: claim the folder, build a Trainer, run the loop, and leave the result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from preftune.config import Config
from preftune.core import world
from preftune.core.console import log
from preftune.core.run_folder import RunFolder
from preftune.folders.lifecycle import claimed, failure_recorded
from preftune.models.device import choose_device
from preftune.parallel.job import process_group
from preftune.run.ending import conclude, write_model
from preftune.run.fitting import memory_advice
from preftune.run.loop import Listener
from preftune.run.monitor import Monitor
from preftune.run.record import RunRecord
from preftune.run.sources import build_sources
from preftune.run.starting import announce, plan_run, try_out
from preftune.run.wiring import build_loop
from preftune.sampling.episodes.pool import closing_environments
from preftune.scoring.engine import Engine, EngineSpec
from preftune.setup.arguments import InMemory
from preftune.trainer import Trainer
from preftune.training.stopping import Interrupted, Interruption


@closing_environments()
def run_training(
    config: Config,
    objects: InMemory,
    resume: bool,
    interruption: Interruption,
    job_engine: Callable[[EngineSpec], Engine] | None = None,
) -> None:
    """Train a model into the folder `config.out`.

    `job_engine` makes it one of a job's runs: the job holds the model, goes on from it and gives the verdict.
    """
    folder = RunFolder(Path(str(config.out)).expanduser())
    with process_group(choose_device(config.model.device)), ExitStack() as cleanup:
        world.on_main(lambda: folder.check_usable(resume))
        record = plan_run(config, objects, folder, in_job=job_engine is not None)
        spec = record.inputs.trainer_spec(record.identity["fingerprints"]["model"])
        cleanup.enter_context(claimed(folder, resume, interruption))
        with memory_advice(spec.policy), failure_recorded(record.note_failure):
            if record.has_work_left():
                engine = job_engine(spec.policy) if job_engine else None
                trainer = cleanup.enter_context(Trainer.from_spec(spec, engine, on_loaded=record.open))
                _train(trainer, record, interruption, objects.callbacks, cleanup)


def _train(
    trainer: Trainer, record: RunRecord, interruption: Interruption, callbacks: Sequence[Listener], cleanup: ExitStack
) -> None:
    inputs, in_job = record.inputs, record.in_job
    announce(inputs)
    try_out(trainer, inputs)

    # All that needs the starting weights comes before a checkpoint replaces them.
    try:
        sources = build_sources(trainer, inputs, record.identity["fingerprints"], interruption, cleanup)
    except Interrupted as reason:
        record.say_stopped("in the reference pass", reason)
        record.set_status("stopped")
        return
    monitor = cleanup.enter_context(closing(Monitor(trainer, inputs, record.folder, interruption)))
    loop, test = build_loop(trainer, sources, monitor, record, interruption, callbacks, cleanup)
    if record.checkpoint is not None:
        loop.restore(record.checkpoint)

    first_step, interrupted = loop.state.step, loop.run()
    if interrupted and loop.state.step == first_step and not interruption.was_signalled:
        log.warning("train.max_time left no time for a step, after loading and what is kept for saving. Raise it.")

    if loop.state.step > 0 or not interrupted:
        write_model(loop, record.folder, keeps_exact=in_job and not interrupted)
    record.finish(loop, interrupted or conclude(loop, test, None if in_job else monitor))
    if record.status == "finished":
        monitor.report(announced=not in_job)
    monitor.raise_any_bug()

"""A job from start to finish. Each step first looks for its result on disk, so resuming is running again."""

from __future__ import annotations

import logging
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from preftune.commands.arguments import InMemory
from preftune.commands.jobs.inputs import Job
from preftune.commands.setup import find_moved_model
from preftune.commands.train.session import run_training
from preftune.config import Config, load_config
from preftune.core.console import log
from preftune.core.errors import Interrupted, first_line
from preftune.core.run_folder import RunFolder
from preftune.evaluation.history import REPORT
from preftune.models.device import free_memory
from preftune.models.source import ModelSource, find_model
from preftune.objectives import build_objective
from preftune.sampling.journal import Journal
from preftune.training.stopping import Interruption


def run_job(job: Job, resume: bool, started: float, work: Callable[[Journal, Interruption], None]) -> dict[str, Any]:
    """The job's record, once `work` has ended or been stopped."""
    folder, interruption = job.folder, Interruption.of(job.config.train, started)
    with ExitStack() as cleanup:
        folder.lock()
        cleanup.callback(folder.unlock)
        folder.check_usable(resume)  # another job may have come and gone meanwhile
        folder.update_record(status="running", error=None, identity=job.identity)
        journal = cleanup.enter_context(Journal(folder.journal))
        cleanup.enter_context(interruption.listening())
        try:
            work(journal, interruption)
        except Interrupted as reason:
            log.info(f"Stopped: {reason}. Add --resume to go on.")
            return folder.update_record(status="stopped")
        except BaseException as error:
            with suppress(OSError):  # the disk may be the cause
                folder.update_record(status="failed", error=first_line(error))
            log.info(f"All that was finished is in {folder.path}. Add --resume to go on.")
            raise
        log.info(f"Report: {folder.path / REPORT}")
        return folder.update_record(status="finished")


def starting_model(job: Job) -> ModelSource:
    """A loaded model is saved first. It then stays as it is, and every run has a path to start from."""
    if job.start.loaded is None:
        return job.start
    if not job.folder.first_rows.exists():
        shutil.rmtree(job.folder.start, ignore_errors=True)
        job.start.loaded.save_pretrained(job.folder.start)
        (job.objects.processor or job.tokenizer).save_pretrained(job.folder.start)
    return _with_processor(job, find_model(job.config.model.model_copy(update={"path": job.start_path})))


def trained_model(
    job: Job, config: Config, run: RunFolder, interruption: Interruption, *, continued: bool = False
) -> ModelSource:
    """`continued` says that another run may go on from this one."""
    if (run.record_if_any() or {}).get("status") != "finished":
        interruption.check()
        interruption.started = time.monotonic()  # for the run's own timings
        free_memory()
        objects = InMemory(tokenizer=job.objects.tokenizer, processor=job.objects.processor)
        with _without_verdict():
            run_training(
                config,
                objects,
                build_objective(config.objective),
                run.path,
                True,
                (),
                interruption,
                keeps_exact=continued,
            )
        if run.record()["status"] != "finished":
            raise Interrupted(interruption.own_reason() or "train.max_time is nearly up")
    else:
        _warn_of_changes(config, run)
    tuned = config.model.model_copy(update={"path": str(run.model), "revision": None, "tokenizer": None})
    return _with_processor(job, find_moved_model(tuned, run, key=run.path.name))


def _with_processor(job: Job, source: ModelSource) -> ModelSource:
    """The one that the prompts were read with, the held-out ones too."""
    return replace(source, processor=job.start.processor)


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


@contextmanager
def _without_verdict() -> Iterator[None]:
    """A job's run holds nothing out, and would say that it cannot tell. The job gives the verdict."""

    def is_news(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith(("Verdict: ", "Report: ", "Stopped "))

    log.addFilter(is_news)
    try:
        yield
    finally:
        log.removeFilter(is_news)

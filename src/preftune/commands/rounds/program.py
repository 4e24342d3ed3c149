"""Rounds from start to finish: sample, judge, train and measure."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

from preftune.commands.train.in_job import train_in_job
from preftune.config import Config
from preftune.core import world
from preftune.core.console import log
from preftune.core.errors import RunError
from preftune.core.job_folders import RoundsFolder
from preftune.core.run_folder import SAMPLES
from preftune.jobs.rounds.inputs import Rounds, read_rounds
from preftune.jobs.rounds.results import RoundResults
from preftune.jobs.session import JobSession
from preftune.models.device import choose_device
from preftune.parallel.job import process_group
from preftune.sampling.counts import nothing_left
from preftune.sampling.cut_off import CutOffWarning
from preftune.sampling.judges.consistency import judged_record, store_judged
from preftune.sampling.judges.rewards import Group, Rewards
from preftune.sampling.rows import Row, judge_groups, scored_rows, write_rows
from preftune.setup.arguments import InMemory


def run_rounds(config: Config, objects: InMemory, resume: bool, started: float) -> dict[str, Any]:
    """Run the rounds in the folder `config.out`, and return the job's record."""
    folder = RoundsFolder(Path(str(config.out)).expanduser().absolute())
    with process_group(choose_device(config.model.device)):
        world.on_main(lambda: folder.check_usable(resume))
        job = read_rounds(config, objects, folder)
        session = JobSession(job, started)
        with session.running(resume):
            _rounds(job, session)
        return session.record


def _rounds(job: Rounds, session: JobSession) -> None:
    """Round 0 trains nothing: it measures the start, and samples the answers for round 1."""
    count, settings, start = job.config.rounds.count, job.config.sample, session.starting_model()
    results, weights = RoundResults(job, session, start), start.weights
    world.on_each(lambda _: job.judge.load())  # now, since a sampler sizes its cache from the memory that is left
    for number in range(count + 1):
        if number:
            log.info(f"Round {number} of {count}: training.")
            weights = train_in_job(session, job.run_config(number), job.folder.run(number))

        # Sample first, while the engine holds the exact weights. Measuring may load the rounded ones.
        requests = job.requests_for(number + 1)
        answers = session.sampler.answers(
            weights, requests, session.journal, cut_off=CutOffWarning(settings.max_tokens)
        )
        results.measure(number)
        if not requests:
            continue

        groups = [Group(request.prompt, own) for request, own in zip(requests, answers, strict=True)]
        groups, rewards = judge_groups(job.judge, groups, session.journal, session.interruption.own_reason)
        rows, counts = scored_rows(groups, rewards, settings.count)
        if not rows and not number:
            raise RunError(nothing_left(counts))
        if not rows:
            log.warning(f"The rounds end after round {number}, with nothing to train on. {nothing_left(counts)}")
            return
        world.on_main(partial(_write_samples, job, number + 1, groups, rewards, rows, counts))


def _write_samples(
    job: Rounds, number: int, groups: list[Group], rewards: Rewards, rows: list[Row], counts: dict[str, int]
) -> None:
    folder = job.folder
    folder.update_record(counts=folder.record().get("counts", {}) | {str(number): counts})
    store_judged(folder.path, judged_record(job.judge, groups, rewards))
    write_rows(folder.run(number).path / SAMPLES, rows)

"""Antislop from start to finish: sample, profile, backtrack, train, and sample again."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from preftune.commands.train.in_job import train_in_job
from preftune.config import Config
from preftune.core.console import log
from preftune.core.job_folders import AntislopFolder
from preftune.evaluation.antislop import PatternEvaluator, pattern_lines
from preftune.jobs.antislop.inputs import read_antislop
from preftune.jobs.antislop.passes import Passes
from preftune.jobs.antislop.results import measure
from preftune.jobs.session import JobSession
from preftune.sampling.antislop.rows import final_token_rows
from preftune.sampling.rows import write_rows
from preftune.setup.arguments import InMemory


def run_antislop(config: Config, objects: InMemory, resume: bool, started: float) -> dict[str, Any]:
    """Train the patterns out of a model, in the folder `config.out`, and return the job's record."""
    folder = AntislopFolder(Path(str(config.out)).expanduser().absolute())
    folder.check_usable(resume)
    job = read_antislop(config, objects, folder)
    session = JobSession(job, started)
    with session.running(resume):
        start, passes = session.starting_model(), Passes(job, session)
        turns = passes.backtrack(start.weights)
        patterns, rows = passes.patterns, passes.rows_by_pattern(turns)
        if not folder.first_rows.exists():
            folder.write_patterns(pattern_lines(patterns, rows))
            write_rows(folder.first_rows, final_token_rows(turns, patterns))

        log.info(f"Training on {len(turns):,} rows.")
        train_in_job(session, job.run_config(), folder.run)
        if not folder.model.exists():
            folder.take_model(folder.run)

        held_out = PatternEvaluator(job.held_out, job.config.sample.count, patterns, rows, job.language)
        measure(job, session, start, held_out)
    return session.record

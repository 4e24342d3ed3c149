"""What antislop has achieved on the held-out prompts, and the job's report."""

from __future__ import annotations

from preftune.config import load_config
from preftune.evaluation.antislop import PatternEvaluator
from preftune.evaluation.compare import compare
from preftune.evaluation.history import REPORT
from preftune.evaluation.report import write_antislop_report
from preftune.evaluation.stored_run import StoredRun
from preftune.evaluation.subject import Subject
from preftune.folders.model_card import write_card
from preftune.jobs.antislop.inputs import Antislop
from preftune.jobs.session import JobSession
from preftune.objectives.traits import Traits
from preftune.setup.comparing import job_settings


def measure(job: Antislop, session: JobSession, start: Subject, data: PatternEvaluator) -> None:
    """Compare the tuned model with the start, and write the verdict, the model cards and the report."""
    folder, run = job.folder, StoredRun.of(job.folder.run)
    lr, tuned = load_config(folder.run.config_file).optim.lr, session.saved_model(job.run_config(), folder.run)
    settings = job_settings(job.config, session.sampler.continues, Traits(), lr)
    evaluation = run.add(compare(start, tuned, data, job.checks, settings), as_own=True)
    verdict, evidence = evaluation.verdict, evaluation.evidence
    folder.write_patterns(evidence["patterns"])
    folder.update_record(**{key: value for key, value in verdict.to_json().items() if key != "version"})
    folder.update_record(model=str(folder.model))
    for model in (folder.run.model, folder.model):
        write_card(folder.run, model, run.final_step, run.verdicts(run.evaluations()))
    page = evidence["patterns"], evidence["samples"], evidence["temperature"]
    write_antislop_report(verdict, *page, folder.path / REPORT)

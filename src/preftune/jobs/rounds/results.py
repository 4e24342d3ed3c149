"""Each round's result on the held-out prompts, the best round, and the job's report."""

from __future__ import annotations

from functools import partial
from typing import Any

from preftune.config import load_config
from preftune.core import world
from preftune.core.console import log
from preftune.evaluation.checks.suite import Checks
from preftune.evaluation.compare import compare
from preftune.evaluation.evaluator import HeldOutEvaluator
from preftune.evaluation.held_out import HeldOut
from preftune.evaluation.history import REPORT, History
from preftune.evaluation.report import write_report, write_rounds_report
from preftune.evaluation.rounds import round_line, summarize, table_row
from preftune.evaluation.stored_run import Evaluation, StoredRun
from preftune.evaluation.subject import Subject
from preftune.folders.model_card import write_card
from preftune.jobs.rounds.inputs import Rounds
from preftune.jobs.session import JobSession
from preftune.objectives.traits import Traits
from preftune.setup.comparing import job_settings


class RoundResults:
    """Measures the rounds in their order, from 0. Every process makes each call."""

    def __init__(self, job: Rounds, session: JobSession, start: Subject) -> None:
        self.job, self.session, self.start = job, session, start
        self.evaluations: list[Evaluation] = []  # by round, on the first process
        self.lines: list[dict[str, Any]] = []
        name = "the prompts held out of all rounds, against the model that round 1 started from"
        held_out = HeldOut(name, job.held_out.corpus, (), job.tokenizer, None)
        held_out.columns = job.held_out.columns
        must_stop = session.interruption.own_reason
        self.data = HeldOutEvaluator(held_out, job.judge, journal=session.journal, must_stop=must_stop)

    def measure(self, number: int) -> None:
        """Compare a round's result with the start, and bring the folder up to date. Round 0 is the start itself."""
        job, run, start = self.job, self.job.folder.run(number), self.start
        tuned, checks, traits, lr = start, Checks(), Traits(), None
        if number:
            tuned, checks = self.session.saved_model(job.run_config(number), run), job.checks
            traits, lr = world.on_main(lambda: (History.read(run).traits, load_config(run.config_file).optim.lr))
        settings = job_settings(job.config, self.session.sampler.continues, traits, lr)
        evaluation = compare(start, tuned, self.data, checks, settings)
        if "samples/reward" not in evaluation.verdict.figures:
            raise job.judge.unreadable("the starting model's answer to any held-out prompt")
        world.on_main(partial(self._report, number, evaluation))

    def _report(self, number: int, evaluation: Evaluation) -> None:
        folder, run, record = self.job.folder, StoredRun.of(self.job.folder.run(number)), self.job.folder.record()
        self.evaluations.append(evaluation)
        self.lines.append(round_line(number, evaluation.verdict, record.get("counts", {}).get(str(number))))
        log.info(f"Round {number}, held out: {table_row(self.lines[-1])}")
        if number:
            for finding in evaluation.verdict.findings:
                log.warning(str(finding))
            run.add(evaluation, as_own=True)
            write_report([run], run.folder.path / REPORT)
            write_card(run.folder, run.folder.model, run.final_step, run.verdicts(run.evaluations()))
        if folder.run(number + 1).holds_run and len(record.get("rounds", [])) > number + 1:
            return  # a resumed job is catching up with what the folder already shows
        summary = summarize(self.lines, [one.verdict for one in self.evaluations])
        if (best := summary["best"]) and (best != record.get("best") or not folder.model.exists()):
            folder.take_model(folder.run(best))
        if best:
            chosen = StoredRun(folder.run(best), "", (len(self.lines) - 1, "rounds"))
            write_card(chosen.folder, folder.model, chosen.final_step, chosen.verdicts(chosen.evaluations()))
        folder.write_lines(self.lines)
        folder.update_record(**summary, model=str(folder.model) if best else None, rounds=self.lines)
        write_rounds_report(summary, self.lines, self.evaluations[best or 0], folder.path / REPORT)

"""Rounds from start to finish: sample, judge, train and measure."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

from preftune.commands.jobs.session import JobSession
from preftune.commands.rounds.inputs import Rounds, read_rounds
from preftune.config import Config, load_config
from preftune.core import world
from preftune.core.console import log
from preftune.core.errors import RunError
from preftune.core.job_folders import RoundsFolder
from preftune.core.run_folder import SAMPLES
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
from preftune.models.device import choose_device
from preftune.objectives.traits import Traits
from preftune.parallel.job import process_group
from preftune.sampling.counts import nothing_left
from preftune.sampling.cut_off import CutOffWarning
from preftune.sampling.judges.consistency import judged_record, store_judged
from preftune.sampling.judges.rewards import Group, Rewards
from preftune.sampling.rows import Row, judge_groups, scored_rows, write_rows
from preftune.sampling.sampler import Request
from preftune.setup.arguments import InMemory
from preftune.setup.comparing import job_settings


def run_rounds(config: Config, objects: InMemory, resume: bool, started: float) -> dict[str, Any]:
    folder = RoundsFolder(Path(str(config.out)).expanduser().absolute())
    with process_group(choose_device(config.model.device)):
        world.on_main(lambda: folder.check_usable(resume))
        return _Session(read_rounds(config, objects, folder), started).run(resume)


class _Session(JobSession):
    job: Rounds

    def __init__(self, job: Rounds, started: float) -> None:
        super().__init__(job, started)
        self.evaluations: list[Evaluation] = []  # by round, from 0, on the first process
        self.lines: list[dict[str, Any]] = []
        name = "the prompts held out of all rounds, against the model that round 1 started from"
        held_out = HeldOut(name, job.held_out.corpus, (), job.tokenizer, None)
        held_out.columns = job.held_out.columns
        self.data = HeldOutEvaluator(held_out, job.judge, journal=self.journal, must_stop=self.interruption.own_reason)

    def work(self) -> None:
        job, folder, start, count = self.job, self.job.folder, self.starting_model(), self.config.rounds.count
        weights = start.weights
        for number in range(count + 1):
            if number:
                log.info(f"Round {number} of {count}: training.")
                weights = self.trained_weights(job.run_config(number), folder.run(number))
            is_sampled = world.on_main((folder.run(number + 1).path / SAMPLES).exists)
            prompts = list(job.prompts_of(number + 1)) if number < count and not is_sampled else []
            # New numbers each round, so that a prompt that comes again gets new random streams.
            numbers = range(number * self.config.sample.count, (number + 1) * self.config.sample.count)
            requests = [Request(prompt, numbers) for prompt in prompts]
            cut_off = CutOffWarning(self.config.sample.max_tokens)
            answers = self.sampler.answers(weights, requests, self.journal, cut_off=cut_off)
            self._measure(number, start)
            if not prompts:
                continue
            groups = list(map(Group, prompts, answers))
            groups, rewards = judge_groups(job.judge, groups, self.journal, self.interruption.own_reason)
            rows, counts = scored_rows(groups, rewards, self.config.sample.count)
            if not rows and not number:
                raise RunError(nothing_left(counts))
            if not rows:
                log.warning(f"The rounds end after round {number}, with nothing to train on. {nothing_left(counts)}")
                return
            world.on_main(partial(self._write_samples, number + 1, groups, rewards, rows, counts))

    def _write_samples(
        self, number: int, groups: list[Group], rewards: Rewards, rows: list[Row], counts: dict[str, int]
    ) -> None:
        folder = self.job.folder
        folder.update_record(counts=folder.record().get("counts", {}) | {str(number): counts})
        store_judged(folder.path, judged_record(self.job.judge, groups, rewards))
        write_rows(folder.run(number).path / SAMPLES, rows)

    def _measure(self, number: int, start: Subject) -> None:
        """Compare a round's result with the start. Round 0 is the start itself."""
        job, run = self.job, self.job.folder.run(number)
        tuned, checks, traits, lr = start, Checks(), Traits(), None
        if number:
            tuned, checks = self.saved_model(job.run_config(number), run), job.checks
            traits, lr = world.on_main(lambda: (History.read(run).traits, load_config(run.config_file).optim.lr))
        settings = job_settings(self.config, self.sampler.continues, traits, lr)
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

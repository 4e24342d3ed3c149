"""Rounds from start to finish: sample, judge, train and measure."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from preftune.commands.arguments import InMemory
from preftune.commands.jobs.session import run_job, starting_model, trained_model
from preftune.commands.rounds.inputs import Plan, plan_rounds
from preftune.commands.sample.inputs import local_writer
from preftune.config import Config
from preftune.core.console import log
from preftune.core.errors import RunError
from preftune.core.job_folders import RoundsFolder
from preftune.core.run_folder import SAMPLES
from preftune.evaluation.history import EVALUATION, REPORT, History, store
from preftune.evaluation.judged import assess_round
from preftune.evaluation.report import write_report, write_rounds_report
from preftune.evaluation.rounds import round_line, summarize, table_row
from preftune.models.source import ModelSource
from preftune.objectives.traits import Traits
from preftune.sampling.answers import Sample, Wanted, Writer, answer
from preftune.sampling.client import Client
from preftune.sampling.journal import Journal
from preftune.sampling.judges.rewards import Group
from preftune.sampling.reloading import Reloader
from preftune.sampling.rows import nothing_left, scored_rows, write_rows
from preftune.sampling.writers import ServerWriter
from preftune.training.stopping import Interruption


def run_rounds(config: Config, objects: InMemory, resume: bool, started: float) -> dict[str, Any]:
    folder = RoundsFolder(Path(str(config.out)).expanduser().absolute())
    folder.check_usable(resume)
    plan, server = plan_rounds(config, objects, folder), None
    if config.sample.server:
        client = Client(config.sample, "sample")
        server = client, Reloader(client, plan.start.trains_adapter(config.lora), folder.served)
    return run_job(plan, resume, started, lambda *both: _Session(plan, server, *both).run())


class _Session:
    def __init__(
        self, plan: Plan, server: tuple[Client, Reloader] | None, journal: Journal, interruption: Interruption
    ) -> None:
        self.plan, self.config, self.folder = plan, plan.config, plan.folder
        self.server, self.journal, self.interruption = server, journal, interruption
        self.evaluations: list[dict[str, Any]] = []  # by round, from 0
        self.lines: list[dict[str, Any]] = []
        self.first: list[Sample] = []  # the starting model's held-out answers

    def run(self) -> None:
        source, count = starting_model(self.plan), self.config.rounds.count
        for number in range(count + 1):
            if number:
                log.info(f"Round {number} of {count}: training.")
                source = trained_model(
                    self.plan, self.plan.run_config(number), self.folder.run(number), self.interruption, continued=True
                )
            samples = self.folder.run(number + 1).path / SAMPLES
            # One pass for both: a batch is cheaper the fuller it is.
            prompts = self.plan.prompts_of(number + 1) if number < count and not samples.exists() else []
            # New numbers each round, so that a prompt that comes again gets new random streams.
            numbers = range(number * self.config.sample.count, (number + 1) * self.config.sample.count)
            wanted = [Wanted(prompt, numbers) for prompt in prompts]
            answers = answer(self._writer(source), wanted + [Wanted(p, [0]) for p in self.plan.held_out], self.journal)
            self._measure(number, [own for (own,) in answers[len(wanted) :]])
            if not wanted:
                continue
            groups = [Group(one.prompt, own) for one, own in zip(wanted, answers, strict=False)]
            rows, counts = scored_rows(self.plan.judge, groups, self.journal, self.interruption.own_reason)
            if not rows and not number:
                raise RunError(nothing_left(counts))
            if not rows:
                log.warning(f"The rounds end after round {number}, with nothing to train on. {nothing_left(counts)}")
                return
            self.folder.update_record(counts=self.folder.record().get("counts", {}) | {str(number + 1): counts})
            write_rows(samples, rows)

    def _writer(self, source: ModelSource) -> Writer:
        plan, must_stop = self.plan, self.interruption.own_reason
        if self.server is None:
            return local_writer(self.config, source, plan.tokenizer, plan.prompts, must_stop)
        client, reloader = self.server
        name = str(self.config.sample.server_model or self.config.model.path)
        return ServerWriter(
            client, lambda: reloader.serve(source, name), source.fingerprint, plan.tokenizer, source.context, must_stop
        )

    def _measure(self, number: int, answers: list[Sample]) -> None:
        plan, folder, run = self.plan, self.folder, self.folder.run(number)
        self.first = self.first or answers
        traits = History.read(run).traits if number else Traits()
        evaluation = assess_round(
            plan.judge, plan.held_out, self.first, answers, traits, self.journal, self.interruption.own_reason
        )
        evaluation["temperature"] = self.config.sample.temperature
        record = folder.record()
        self.evaluations.append(evaluation)
        self.lines.append(round_line(number, evaluation["result"], record.get("counts", {}).get(str(number))))
        log.info(f"Round {number}, held out: {table_row(self.lines[-1])}")
        if number:
            for finding in evaluation["result"]["findings"]:
                log.warning(f"{finding['evidence']} {finding['advice']}")
            store(run, EVALUATION, evaluation)
            write_report([run], run.path / REPORT)
        if folder.run(number + 1).holds_run and len(record.get("rounds", [])) > number + 1:
            return  # a resumed job is catching up with what the folder already shows
        summary = summarize(self.lines, self.evaluations)
        if (best := summary["best"]) and (best != record.get("best") or not folder.model.exists()):
            folder.take_model(folder.run(best))
        folder.write_lines(self.lines)
        folder.update_record(**summary, model=str(folder.model) if best else None, rounds=self.lines)
        write_rounds_report(summary, self.lines, self.evaluations[best or 0], folder.path / REPORT)

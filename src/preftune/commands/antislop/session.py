"""Antislop from start to finish: sample, profile, backtrack, train, and sample again."""

from __future__ import annotations

import random
from pathlib import Path
from typing import Any

from preftune.commands.antislop.inputs import Antislop, read_antislop
from preftune.commands.jobs.session import JobSession
from preftune.config import Config, load_config
from preftune.core.console import log
from preftune.core.errors import RunError
from preftune.core.job_folders import AntislopFolder
from preftune.data.prompts import Prompt
from preftune.evaluation.antislop import PatternEvaluator, pattern_lines
from preftune.evaluation.compare import compare
from preftune.evaluation.history import REPORT
from preftune.evaluation.report import write_antislop_report
from preftune.evaluation.stored_run import StoredRun
from preftune.evaluation.subject import Subject
from preftune.folders.model_card import write_card
from preftune.objectives.traits import Traits
from preftune.sampling.antislop.backtracking import Turn
from preftune.sampling.antislop.patterns import Pattern
from preftune.sampling.antislop.profile import Answers, check_language, find_overused
from preftune.sampling.antislop.rows import BacktrackingSampler, final_token_rows
from preftune.sampling.rows import write_rows
from preftune.sampling.sample import Sample
from preftune.sampling.sampler import Request, Weights
from preftune.setup.arguments import InMemory
from preftune.setup.comparing import job_settings

_KEPT_FOR_LATER = 0.25  # of `antislop.find`, for what takes the patterns' place in later passes


def run_antislop(config: Config, objects: InMemory, resume: bool, started: float) -> dict[str, Any]:
    folder = AntislopFolder(Path(str(config.out)).expanduser().absolute())
    folder.check_usable(resume)
    return _Session(read_antislop(config, objects, folder), started).run(resume)


class _Session(JobSession):
    job: Antislop

    def work(self) -> None:
        job, config, folder, start = self.job, self.config, self.job.folder, self.starting_model()
        self.patterns: list[Pattern] = list(job.given)
        answers = self.sampler.answers(start.weights, self._requests(0) if config.antislop.find else [], self.journal)
        turns = self._backtrack(start.weights, answers)

        rows = [0] * len(self.patterns)
        for _, turn in turns:
            rows[turn.pattern] += 1
        if idle := [one.text for one, count in zip(job.given, rows, strict=False) if not count]:
            log.warning(
                f"{len(idle):,} of your {len(job.given):,} patterns made no row, so they are not trained out: "
                f"{', '.join(map(repr, idle[:3]))}{', ...' * (len(idle) > 3)}. Check how they are written, or use "
                "prompts that draw them out."
            )
        if not folder.first_rows.exists():
            folder.write_patterns(pattern_lines(self.patterns, rows))
            write_rows(folder.first_rows, final_token_rows(turns, self.patterns))
        log.info(f"Training on {len(turns):,} rows.")
        self.trained_weights(job.run_config(), folder.run)
        if not folder.model.exists():
            folder.take_model(folder.run)
        self._measure(start, PatternEvaluator(job.held_out, config.sample.count, self.patterns, rows, job.language))

    def _requests(self, number: int) -> list[Request]:
        """Each pass has random streams of its own."""
        count = self.config.sample.count
        return [Request(prompt, range(number * count, (number + 1) * count)) for prompt in self.job.prompts]

    def _backtrack(self, start: Weights, answers: list[list[Sample]]) -> list[tuple[Prompt, Turn]]:
        """Answers come in a shuffled order, and each one's turns side by side."""
        job, passes = self.job, self.config.antislop.passes
        by_answer: list[list[tuple[Prompt, Turn]]] = []
        for number in range(1, passes + 1):
            self._find_patterns(number, answers)
            log.info(f"Pass {number} of {passes}: sampling with {len(self.patterns):,} patterns banned.")
            own: dict[str, Any] = {"patterns": self.patterns, "language": job.language, "journal": self.journal}
            sampler, requests = BacktrackingSampler(**vars(self.sampler) | own), self._requests(number)
            answers = sampler.answers(start, requests, self.journal)
            by_answer += sampler.turns(start, requests)
        random.Random(self.config.train.seed).shuffle(by_answer)
        turns = [(prompt, turn) for own in by_answer for prompt, turn in own if turn.chosen]
        if without_choice := sum(map(len, by_answer)) - len(turns):
            log.info(f"{without_choice:,} matches make no row, since every other token there led to a pattern too.")
        if not turns:
            raise RunError(
                "No answer held a pattern that another token could replace, so there is nothing to train on. Use "
                "prompts that draw the patterns out, or raise sample.count. The first pattern was read as "
                f"{self.patterns[0].text[:60]!r}."
            )
        return turns

    def _find_patterns(self, number: int, answers: list[list[Sample]]) -> None:
        job, settings = self.job, self.config.antislop
        if not settings.find:
            return
        later = (settings.passes - number) / max(settings.passes - 1, 1)
        most = settings.find - int(settings.find * _KEPT_FOR_LATER * later) - (len(self.patterns) - len(job.given))
        texts = [
            Answers(_said(prompt), [one.text for one in own]) for prompt, own in zip(job.prompts, answers, strict=True)
        ]
        if number == 1 and not settings.baseline:
            check_language((text for own in texts for text in own.texts), job.language)
        found = find_overused(texts, job.baseline, job.language, self.patterns, most)
        self.patterns = self.patterns + [Pattern(text, "phrase", "found", number, times) for text, times in found]
        if found:
            log.info(f"Found {len(found):,} over-used patterns, such as {', '.join(repr(t) for t, _ in found[:5])}.")
        if not self.patterns:
            raise RunError(
                f"Nothing stands out in the answers to {len(texts):,} prompts. Add prompts, or name what to train out "
                "in antislop.phrases."
            )

    def _measure(self, start: Subject, data: PatternEvaluator) -> None:
        job, folder, run = self.job, self.job.folder, StoredRun.of(self.job.folder.run)
        lr, tuned = load_config(folder.run.config_file).optim.lr, self.saved_model(job.run_config(), folder.run)
        settings = job_settings(self.config, self.sampler.continues, Traits(), lr)
        evaluation = run.add(compare(start, tuned, data, job.checks, settings), as_own=True)
        verdict, evidence = evaluation.verdict, evaluation.evidence
        folder.write_patterns(evidence["patterns"])
        folder.update_record(**{key: value for key, value in verdict.to_json().items() if key != "version"})
        folder.update_record(model=str(folder.model))
        for model in (folder.run.model, folder.model):
            write_card(folder.run, model, run.final_step, run.verdicts(run.evaluations()))
        page = evidence["patterns"], evidence["samples"], evidence["temperature"]
        write_antislop_report(verdict, *page, folder.path / REPORT)


def _said(prompt: Prompt) -> str:
    return "\n".join(str(turn.get("content") or "") for turn in prompt.messages)

"""Antislop from start to finish: sample, profile, backtrack, train, and sample again."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from preftune.commands.antislop.inputs import Plan, plan_antislop
from preftune.commands.arguments import InMemory
from preftune.commands.jobs.session import run_job, starting_model, trained_model
from preftune.commands.sample.inputs import local_writer
from preftune.config import Config
from preftune.core.console import log
from preftune.core.errors import RunError
from preftune.core.job_folders import AntislopFolder
from preftune.core.types import Answer, Needs
from preftune.data.prompts import Prompt
from preftune.evaluation.antislop import Written, assess_antislop, pattern_lines
from preftune.evaluation.evidence import answers_side_by_side
from preftune.evaluation.history import REPORT
from preftune.evaluation.report import write_antislop_report
from preftune.evaluation.samples import Samples
from preftune.sampling.answers import Sample, Wanted, answer
from preftune.sampling.antislop.backtracking import Turn
from preftune.sampling.antislop.patterns import Pattern
from preftune.sampling.antislop.profile import Answers, check_language, find_overused
from preftune.sampling.antislop.rows import BacktrackingWriter, final_token_rows
from preftune.sampling.journal import Journal
from preftune.sampling.rows import write_rows
from preftune.sampling.writers import LocalWriter
from preftune.scoring.memory import within_memory
from preftune.scoring.output import concatenate, make_scores
from preftune.training.stopping import Interruption

_KEPT_FOR_LATER = 0.25  # of `antislop.find`, for what takes the patterns' place in later passes


def run_antislop(config: Config, objects: InMemory, resume: bool, started: float) -> dict[str, Any]:
    folder = AntislopFolder(Path(str(config.out)).expanduser().absolute())
    folder.check_usable(resume)
    plan = plan_antislop(config, objects, folder)
    return run_job(plan, resume, started, lambda journal, interruption: _Session(plan, journal, interruption).run())


class _Session:
    def __init__(self, plan: Plan, journal: Journal, interruption: Interruption) -> None:
        self.plan, self.config, self.folder = plan, plan.config, plan.folder
        self.journal, self.interruption = journal, interruption
        self.patterns: list[Pattern] = list(plan.given)

    def run(self) -> None:
        plan, config, folder = self.plan, self.config, self.folder
        writer_of = partial(
            local_writer, config, tokenizer=plan.tokenizer, prompts=plan.prompts, must_stop=self.interruption.own_reason
        )
        plain = writer_of(starting_model(plan))
        held_out = [Wanted(prompt, range(config.sample.count)) for prompt in plan.held_out]
        to_profile = self._wanted(0) if config.antislop.find else []
        answers = answer(plain, held_out + to_profile, self.journal)
        before, turns = answers[: len(held_out)], self._backtrack(plain, answers[len(held_out) :])

        rows = [0] * len(self.patterns)
        for _, turn in turns:
            rows[turn.pattern] += 1
        if idle := [one.text for one, count in zip(plan.given, rows, strict=False) if not count]:
            log.warning(
                f"{len(idle):,} of your {len(plan.given):,} patterns made no row, so they are not trained out: "
                f"{', '.join(map(repr, idle[:3]))}{', ...' * (len(idle) > 3)}. Check how they are written, or use "
                "prompts that draw them out."
            )
        if not folder.first_rows.exists():
            folder.write_patterns(pattern_lines(self.patterns, rows))
            write_rows(folder.first_rows, final_token_rows(turns, self.patterns))
        log.info(f"Training on {len(turns):,} rows.")
        tuned = trained_model(plan, plan.run_config(), folder.run, self.interruption)
        if not folder.model.exists():
            folder.take_model(folder.run)
        self._measure(plain, rows, before, answer(writer_of(tuned), held_out, self.journal))

    def _wanted(self, number: int) -> list[Wanted]:
        """Each pass has random streams of its own."""
        count = self.config.sample.count
        return [Wanted(prompt, range(number * count, (number + 1) * count)) for prompt in self.plan.prompts]

    def _backtrack(self, plain: LocalWriter, answers: list[list[Sample]]) -> list[tuple[Prompt, Turn]]:
        """Answers come in a shuffled order, and each one's turns side by side."""
        plan, passes = self.plan, self.config.antislop.passes
        by_answer: list[list[tuple[Prompt, Turn]]] = []
        for number in range(1, passes + 1):
            self._find_patterns(number, answers)
            log.info(f"Pass {number} of {passes}: sampling with {len(self.patterns):,} patterns banned.")
            writer, wanted = BacktrackingWriter(plain, self.patterns, plan.language, self.journal), self._wanted(number)
            answers = answer(writer, wanted, self.journal)
            by_answer += [[(one, turn) for turn in writer.turns(one, n)] for one, numbers in wanted for n in numbers]
        random.Random(self.config.train.seed).shuffle(by_answer)
        turns = [(prompt, turn) for own in by_answer for prompt, turn in own if turn.chosen]
        if hopeless := sum(map(len, by_answer)) - len(turns):
            log.info(f"{hopeless:,} matches make no row, since every other token there led to a pattern too.")
        if not turns:
            raise RunError(
                "No answer held a pattern that another token could replace, so there is nothing to train on. Use "
                "prompts that draw the patterns out, or raise sample.count. The first pattern was read as "
                f"{self.patterns[0].text[:60]!r}."
            )
        return turns

    def _find_patterns(self, number: int, answers: list[list[Sample]]) -> None:
        plan, settings = self.plan, self.config.antislop
        if not settings.find:
            return
        later = (settings.passes - number) / max(settings.passes - 1, 1)
        most = settings.find - int(settings.find * _KEPT_FOR_LATER * later) - (len(self.patterns) - len(plan.given))
        texts = [
            Answers(_said(prompt), [one.text for one in own]) for prompt, own in zip(plan.prompts, answers, strict=True)
        ]
        if number == 1 and not settings.baseline:
            check_language((text for own in texts for text in own.texts), plan.language)
        found = find_overused(texts, plan.baseline, plan.language, self.patterns, most)
        self.patterns = self.patterns + [Pattern(text, "phrase", "found", number, times) for text, times in found]
        if found:
            log.info(f"Found {len(found):,} over-used patterns, such as {', '.join(repr(t) for t, _ in found[:5])}.")
        if not self.patterns:
            raise RunError(
                f"Nothing stands out in the answers to {len(texts):,} prompts. Add prompts, or name what to train out "
                "in antislop.phrases."
            )

    def _measure(
        self, start: LocalWriter, rows: Sequence[int], before: list[list[Sample]], after: list[list[Sample]]
    ) -> None:
        plan, folder = self.plan, self.folder
        logps = self._logps(start, before, after)
        sides = Written(before, logps[0]), Written(after, logps[1])
        result, patterns = assess_antislop(*sides, self.patterns, rows, plan.language)
        folder.write_patterns(patterns)
        folder.update_record(**{key: value for key, value in result.items() if key != "version"})
        folder.update_record(model=str(folder.model))
        shown = answers_side_by_side(Samples([own[0] for own in before], [own[0] for own in after]), plan.held_out)
        write_antislop_report(result, patterns, shown, self.config.sample.temperature, folder.path / REPORT)

    def _logps(self, start: LocalWriter, *sides: list[list[Sample]]) -> np.ndarray:
        """[side, prompt]: the starting model's log-probability of the answers."""
        examples = [
            replace(
                prompt.example, answers=tuple(Answer(np.array(one.tokens, np.int32)) for own in both for one in own)
            )
            for prompt, *both in zip(self.plan.held_out, *sides, strict=True)
        ]
        with start.load() as engine:
            outputs = within_memory(engine, examples, partial(engine.score, examples, Needs()))
            logps = make_scores(examples, range(len(examples)), concatenate(outputs), None).logps
        return np.array(logps.tolist()).reshape(len(examples), len(sides), -1).sum(2).T


def _said(prompt: Prompt) -> str:
    return "\n".join(str(turn.get("content") or "") for turn in prompt.messages)

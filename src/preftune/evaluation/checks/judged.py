"""A check of prompts and a judge."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from preftune.data.prompts import Prompts
from preftune.evaluation.checks import FEWEST_ITEMS, FixedCheck, Result, example, paired, without_figures, worst
from preftune.evaluation.evidence import prompt_text
from preftune.evaluation.judged import PairedRewards
from preftune.evaluation.samples import Samples
from preftune.evaluation.subject import Subject
from preftune.sampling.judges.rewards import Judges
from preftune.sampling.sample import Sample


@dataclass
class JudgedCheck(FixedCheck):
    prompts: Prompts
    judges: Judges
    max_tokens: int
    temperature: float
    tolerance: float | None  # a judge's scale is not known, so by default any clear fall counts

    def __post_init__(self) -> None:
        self.identity = "answers", self.prompts.corpus.prompt_keys.tolist(), self.max_tokens, self.temperature

    def measure(self, model: Subject) -> Any:
        continues = "text" in self.prompts.corpus.audit.readings
        return list(map(vars, model.answers(self.prompts, self.max_tokens, self.temperature, continues)))

    def compare(self, before: Any, after: Any) -> Result:
        samples = Samples([Sample(**one) for one in before], [Sample(**one) for one in after])
        rewards = PairedRewards.of(self.judges, self.prompts, samples)
        read = rewards.counted

        def shown(places: Iterable[int]) -> list[dict[str, str]]:
            sides = samples.before, samples.after
            return [example(prompt_text(self.prompts[at].written), *(one[at].text for one in sides)) for at in places]

        # Tuning may break the very form that the judge reads.
        was, now = (~np.isnan(rewards.totals) | rewards.cut).astype(float)
        if (readable := paired(was, now, 0.0, "share with a verdict"))["harmed"]:
            return readable | {"examples": shown(worst(now - was))}
        if (judged := int((~np.isnan(rewards.totals[:, read])).all(0).sum())) < max(
            FEWEST_ITEMS, len(self.prompts) / 2
        ):
            return without_figures(f"Its judge could score both answers to only {judged} prompts.", failed=True)
        was, now = rewards.cautious[:, read]
        result = paired(was, now, self.tolerance or 0.0, "mean reward")
        result["examples"] = shown(read[list(worst(now - was))].tolist())
        if unjudged := len(self.prompts) - len(read):
            result["note"] = f"{unjudged:,} prompts are left out, for want of a verdict or of a finished thought."
        return result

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
from preftune.evaluation.lengthening import lengthened
from preftune.evaluation.samples import Samples
from preftune.evaluation.subject import Subject
from preftune.sampling.judges.rewards import Judges
from preftune.sampling.sample import Sample


@dataclass
class JudgedCheck(FixedCheck):
    """A check in which the user's judges score both models' answers to some prompts."""

    prompts: Prompts
    judges: Judges
    max_tokens: int
    temperature: float
    tolerance: float | None  # a judge's scale is not known, so by default any clear fall counts
    is_users_limit: bool = True  # else an answer that `max_tokens` cuts off gets more tokens

    def __post_init__(self) -> None:
        sampling = self.max_tokens, self.is_users_limit, self.temperature
        self.identity = "answers", self.prompts.corpus.prompt_keys.tolist(), *sampling

    def measure(self, model: Subject) -> Any:
        """Sample a model's answers. Unless the user set the token limit, those that are cut off get more."""
        continues = "text" in self.prompts.corpus.audit.readings
        sampling = model.plain_sampling(self.max_tokens, self.temperature, continues)
        answers = model.sample(self.prompts, sampling)
        if not self.is_users_limit:
            answers = lengthened(answers, range(len(answers)), model, self.prompts, sampling)
        return list(map(vars, answers))

    def compare(self, before: Any, after: Any) -> Result:
        """Judge both sets of answers, and compare their rewards."""
        samples = Samples([Sample(**one) for one in before], [Sample(**one) for one in after])
        rewards = PairedRewards.of(self.judges, self.prompts, samples)
        read = rewards.counted

        def shown(indices: Iterable[int]) -> list[dict[str, str]]:
            sides = samples.before, samples.after
            return [example(prompt_text(self.prompts[at].written), *(one[at].text for one in sides)) for at in indices]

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
            result["note"] = (
                f"It leaves out {unjudged:,} of the prompts, where a score is missing or a thought was cut off."
            )
        return result

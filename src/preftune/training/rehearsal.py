"""Rehearsal's batches: general prompts, each with the starting model's own answer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from preftune.core.types import Answer, Example, prompt_key
from preftune.data.prompts import Prompts
from preftune.training.batches import CorpusBatches
from preftune.training.config import TrainConfig

# Model-written. A stored run resumes only on the prompts that it began with, so this file stays as it is.
PROMPTS = Path(__file__).with_name("rehearsal_prompts.jsonl")
OBJECTIVE, WEIGHT = "sft", 1.0  # docs/rehearsal.md has the experiment that chose them
ANSWER_TOKENS, THINKING_TOKENS = 64, 1024  # a cut answer does no harm, since nothing teaches the model to end there
OPENING_TOKENS = 16  # that are kept of an answer that loops, or the model would learn to loop


class RehearsalBatches(CorpusBatches):
    """Until `answers` is set, each prompt has a made-up answer of full length, for the plan."""

    def __init__(self, prompts: Prompts, config: TrainConfig, max_tokens: int) -> None:
        super().__init__(prompts.corpus, config)
        self.prompts, self.max_tokens = prompts, max_tokens
        self.answers: Mapping[int, list[int]] | None = None  # their tokens, by the prompt's key

    @property
    def used(self) -> Prompts:
        """The prompts that the run's steps come to."""
        rows = self._order(0)[: self.steps * self._config.batch_size]
        return self.prompts.within(self.corpus.select(np.sort(rows)))

    def batch(self, step: int) -> list[Example]:
        return [replace(example, answers=(self._answer(example),)) for example in super().batch(step)]

    def _answer(self, example: Example) -> Answer:
        tokens = [0] * self.max_tokens if self.answers is None else self.answers[prompt_key(example.prompt)]
        return Answer(np.array(tokens, np.int32))

"""Rehearsal's batches: general prompts, each with the starting model's own answer."""

from __future__ import annotations

import re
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
# The package's prompts are harmless. A weak model refuses some, and rehearsing that makes it refuse many more.
REFUSAL = re.compile(r"(?i)\b(sorry|apologi[sz]e)\b[^.]*\bbut\b|\bas an? [\w -]{0,20}\b(AI|chatbot)\b")


class RehearsalBatches(CorpusBatches):
    """Batches of rehearsal prompts, each with the starting model's answer.

    Until `answers` is set, each prompt has a made-up answer of full length, for the memory plan.
    """

    def __init__(self, prompts: Prompts, config: TrainConfig, max_tokens: int) -> None:
        super().__init__(prompts.corpus, config)
        self.prompts, self.max_tokens = prompts, max_tokens
        self.answers: Mapping[int, list[int]] | None = None  # their tokens, by the prompt's key. Empty if left out

    @property
    def used(self) -> Prompts:
        """Return the prompts that the run's steps will use."""
        rows = self._order(0)[: self.steps * self._config.batch_size]
        return self.prompts.within(self.corpus.select(np.sort(rows)))

    def batch(self, step: int) -> list[Example]:
        """Return a step's prompts with their answers."""
        return [self._answered(example) for example in super().batch(step)]

    def _answered(self, example: Example) -> Example:
        """Add the answer to a prompt. A prompt without one gets a weight of 0, so that no batch is empty."""
        tokens = [0] * self.max_tokens if self.answers is None else self.answers[prompt_key(example.prompt)]
        answer = Answer(np.array(tokens or [0], np.int32))
        return replace(example, answers=(answer,), weight=example.weight if tokens else 0.0)

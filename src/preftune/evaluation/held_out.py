"""The held-out examples, and the prompts among them to sample answers for."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from preftune.core.types import Example, prompt_key
from preftune.data import Corpus, DataConfig
from preftune.data.prompts import Prompts

HOLDOUT_NAME = "the prompts held out of the training data"
_DEFAULT_SAMPLES = 16
_SAMPLE_TOKENS = range(64, 513)


class HeldOut:
    """The held-out data of an evaluation: its examples, and the prompts that both models answer."""

    def __init__(
        self, name: str, corpus: Corpus, batches: Iterable[list[Example]], tokenizer: Any, samples: int | None
    ) -> None:
        """Choose `samples` prompts to answer. Without any `batches`, the corpus holds prompts alone."""
        self.name, self.corpus, self.batches, self.tokenizer = name, corpus, list(batches), tokenizer
        self.examples = [example for batch in self.batches for example in batch]
        self.columns: dict[str, dict[str, Any]] = {}  # each row as the file has it, where a judge may ask for it
        self.read_from: tuple[DataConfig, Any] = DataConfig(), None  # its settings, and any rows from Python
        batched = {example.source for example in self.examples}  # eval.limit may have left some out
        usable = [row for row, example in enumerate(corpus) if example.source in batched or not batched]
        # In the order of their hashes: a random choice, and the same however the data is batched.
        keys = corpus.prompt_keys.tolist()
        by_key = sorted({keys[row]: row for row in reversed(usable)}.items())
        most = _DEFAULT_SAMPLES if samples is None and self.examples else samples
        self._sampled = corpus.select([row for _, row in by_key[:most]])
        self.prompts = [replace(example, answers=()) for example in self._sampled]
        lengths = [len(answer.tokens) for example in self.examples for answer in example.answers]
        usual = 2 * int(np.percentile(lengths, 90)) if lengths else _SAMPLE_TOKENS[-1]
        self.answer_tokens = min(max(usual, _SAMPLE_TOKENS[0]), _SAMPLE_TOKENS[-1])  # the default limit on an answer

    @property
    def sampled_keys(self) -> list[int]:
        """Return the keys of the prompts that are answered."""
        return list(self._sampled.prompt_keys.tolist())

    @property
    def written_prompts(self) -> Prompts:
        """Return the prompts that are answered, with their columns, in the form that a sampler takes."""
        return Prompts(self._sampled, self.columns, self.tokenizer)

    def written_prompt(self, example: Example) -> str | list[dict[str, Any]]:
        """Return an example's prompt as the data has it, as text or messages without the chat template."""
        written = self.corpus.canonical(self._rows[prompt_key(example.prompt)]).get("prompt")
        return written or str(self.tokenizer.decode(example.prompt.tolist()))

    @cached_property
    def _rows(self) -> dict[int, int]:
        return {key: row for row, key in enumerate(self.corpus.prompt_keys.tolist())}

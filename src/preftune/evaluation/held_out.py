"""The held-out examples, and the prompts among them to sample answers for."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from preftune.core.types import Example, Tokens, prompt_key
from preftune.data import Corpus
from preftune.models.architecture import unwrapped

HOLDOUT_NAME = "the prompts held out of the training data"
_DEFAULT_SAMPLES = 16
_SAMPLE_TOKENS = range(64, 513)


class HeldOut:
    def __init__(
        self, name: str, corpus: Corpus, batches: Iterable[list[Example]], tokenizer: Any, settings: Any, seed: int
    ) -> None:
        """`settings` is the config's `eval` section."""
        self.name, self.corpus, self.batches, self.tokenizer = name, corpus, list(batches), tokenizer
        self.examples = [example for batch in self.batches for example in batch]
        self.seed = seed
        # In the order of their hashes: a random choice, and the same however the data is batched.
        prompts = sorted({prompt_key(example.prompt): example.prompt for example in self.examples}.items())
        self.prompts = [
            prompt for _, prompt in prompts[: _DEFAULT_SAMPLES if settings.samples is None else settings.samples]
        ]
        lengths = [len(answer.tokens) for example in self.examples for answer in example.answers]
        roomy = min(max(2 * int(np.percentile(lengths, 90)), _SAMPLE_TOKENS[0]), _SAMPLE_TOKENS[-1])
        self.sample_tokens = settings.sample_tokens or roomy

    @property
    def sampling_key(self) -> str:
        """Equal keys and equal weights give equal samples."""
        described = [prompt_key(prompt) for prompt in self.prompts], self.sample_tokens, self.seed
        return xxhash.xxh3_64_hexdigest(repr(described).encode())

    def written_prompt(self, prompt: Tokens) -> str | list[dict[str, Any]]:
        """As the data has it, text or messages, without the chat template."""
        written = self.corpus.canonical(self._rows[prompt_key(prompt)]).get("prompt")
        return written or str(self.tokenizer.decode(prompt.tolist()))

    @cached_property
    def _rows(self) -> dict[int, int]:
        return {prompt_key(example.prompt): row for row, example in enumerate(self.corpus)}

    def stop_tokens(self, model: Any) -> set[int]:
        """The model's end tokens, and the template's end of turn, which a base model's config does not list."""
        listed = getattr(getattr(unwrapped(model), "generation_config", None), "eos_token_id", None)
        stops = {*(listed if isinstance(listed, list) else [listed]), self.tokenizer.eos_token_id}
        special = {index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        endings = [set(e.answers[0].tokens[-2:].tolist()) for e in self.examples if not e.final_token]
        stops |= {token for token in special if 2 * sum(token in ending for ending in endings) > len(endings)}
        return {int(token) for token in stops if token is not None}

"""The held-out examples, and what is asked of a model about them: scores and sampled answers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from preftune.core.console import progress
from preftune.core.types import Answer, Example, Tokens
from preftune.data import Corpus
from preftune.evaluation.comparison import prompt_key
from preftune.evaluation.generation import generate
from preftune.evaluation.samples import Sample
from preftune.scoring.engine import Engine
from preftune.scoring.readout import Readout
from preftune.scoring.scorer import unwrapped

Score = Callable[[Sequence[Example]], list[Readout]]
TokenLogps = list[list[np.ndarray]]  # by example, then by answer

HOLDOUT_NAME = "the prompts held out of the training data"
_DEFAULT_SAMPLES = 16
_SAMPLE_TOKENS = range(64, 513)


class HeldOut:
    def __init__(
        self,
        name: str,
        corpus: Corpus,
        batches: Iterable[list[Example]],
        tokenizer: Any,
        *,
        samples: int | None,
        sample_tokens: int | None,
        seed: int,
    ) -> None:
        self.name, self.corpus, self.batches, self.tokenizer = name, corpus, list(batches), tokenizer
        self.examples = [example for batch in self.batches for example in batch]
        self.seed = seed
        # In the order of their hashes: a random choice, and the same however the data is batched.
        prompts = sorted({prompt_key(example.prompt): example.prompt for example in self.examples}.items())
        self.prompts = [prompt for _, prompt in prompts[: _DEFAULT_SAMPLES if samples is None else samples]]
        lengths = [len(answer.tokens) for example in self.examples for answer in example.answers]
        roomy = min(max(2 * int(np.percentile(lengths, 90)), _SAMPLE_TOKENS[0]), _SAMPLE_TOKENS[-1])
        self.sample_tokens = sample_tokens or roomy

    @property
    def sampling_key(self) -> str:
        """Equal keys and equal weights give equal samples."""
        described = [prompt_key(prompt) for prompt in self.prompts], self.sample_tokens, self.seed
        return xxhash.xxh3_64_hexdigest(repr(described).encode())

    def token_logps(self, score: Score, title: str) -> TokenLogps:
        found = []
        with progress(title, len(self.batches)) as advance:
            for batch in self.batches:
                found += [_by_answer(*both) for both in zip(batch, score(batch), strict=True)]
                advance()
        return found

    def sample(
        self, engine: Engine, part: slice = slice(None), must_stop: Callable[[], object] = lambda: None
    ) -> list[Sample]:
        stops = self._stop_tokens(engine)
        answers = generate(engine, self.prompts[part], self.sample_tokens, stops, self.seed, must_stop)
        return [
            Sample(tokens, self.tokenizer.decode([t for t in tokens if t not in stops]), tokens[-1] in stops)
            for tokens in answers
        ]

    def sample_logps(self, score: Score, samples: Sequence[Sample]) -> list[float]:
        batch = [
            Example(prompt, (Answer(np.array(sample.tokens, np.int32)),), source="a sampled answer")
            for prompt, sample in zip(self.prompts, samples, strict=True)
        ]
        return [float(_by_answer(*both)[0].sum(dtype=np.float64)) for both in zip(batch, score(batch), strict=True)]

    def written_prompt(self, prompt: Tokens) -> str | list[dict[str, Any]]:
        """As the data has it, text or messages, without the chat template."""
        written = self.corpus.canonical(self._rows[prompt_key(prompt)]).get("prompt")
        return written or str(self.tokenizer.decode(prompt.tolist()))

    @cached_property
    def _rows(self) -> dict[int, int]:
        return {prompt_key(example.prompt): row for row, example in enumerate(self.corpus)}

    def _stop_tokens(self, engine: Engine) -> set[int]:
        """The model's end tokens, and the template's end of turn, which a base model's config does not list."""
        listed = getattr(getattr(unwrapped(engine.scorer.model), "generation_config", None), "eos_token_id", None)
        stops = {*(listed if isinstance(listed, list) else [listed]), self.tokenizer.eos_token_id}
        special = {index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        endings = [set(e.answers[0].tokens[-2:].tolist()) for e in self.examples if not e.final_token]
        stops |= {token for token in special if 2 * sum(token in ending for ending in endings) > len(endings)}
        return {int(token) for token in stops if token is not None}


def _by_answer(example: Example, readout: Readout) -> list[np.ndarray]:
    assert readout.token_logps is not None
    return [part.numpy() for part in readout.token_logps.split([answer.length for answer in example.answers])]

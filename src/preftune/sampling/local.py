"""The sampler in this process."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from preftune.core.console import Advance
from preftune.sampling.generation import Generation, Guide, generate
from preftune.sampling.sampler import Deliver, Request, Sampler, Weights
from preftune.scoring.engine import Engine


@dataclass
class LocalSampler(Sampler):
    guide: Guide | None = None

    @contextmanager
    def using(self, weights: Weights) -> Iterator[Engine]:
        assert weights.engine is not None
        with weights.engine() as engine, engine.unsharded():
            yield engine

    def sample(self, model: Engine, requests: Sequence[Request], deliver: Deliver, advance: Advance) -> None:
        def finish(one: Generation) -> None:
            sample = one.episode and one.episode.sample
            sample = sample or self.decoded(requests[one.request].prompt, one.tokens)
            deliver(one.request, one.number, replace(sample, entropy=one.entropy / len(sample.tokens)))
            advance()

        prompts = [(prompt.example, numbers) for prompt, numbers in requests]
        play = (lambda place: self.episode(requests[place].prompt)) if self.environment else None
        generate(model, prompts, finish, self.settings, self.stops, self.guide, self.must_stop, play, self.stop_texts)

"""The sampler in this process."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from preftune.core.console import Advance
from preftune.sampling.generation import Generation, Guide, generate
from preftune.sampling.sampler import Deliver, Request, Sampler, Weights
from preftune.scoring.engine import Engine

_LOOKS = 32  # at an answer, while its length doubles


@dataclass
class LocalSampler(Sampler):
    """Samples in this process, with the built-in decoder."""

    guide: Guide | None = None

    @contextmanager
    def using(self, weights: Weights) -> Iterator[Engine]:
        """Yield the engine with these weights, gathered if they are sharded."""
        assert weights.engine is not None
        with weights.engine() as engine, engine.unsharded():
            yield engine

    def sample(self, model: Engine, requests: Sequence[Request], deliver: Deliver, advance: Advance) -> None:
        """Generate the requested answers, and deliver each as it ends."""

        def finish(one: Generation) -> None:
            sample = one.episode and one.episode.sample
            sample = sample or self.decoded(requests[one.request].prompt, one.tokens)
            deliver(one.request, one.number, replace(sample, entropy=one.entropy / len(sample.tokens)))
            advance()
            if self.unfinished is not None and not sample.ended and not one.episode:
                self.unfinished[requests[one.request].prompt.key, one.number] = one

        def is_enough(one: Generation) -> bool:
            """Look at a long answer less often, since each look decodes all of it."""
            prompt, is_due = requests[one.request].prompt, len(one.tokens) % (1 + len(one.tokens) // _LOOKS) == 0
            return is_due and self.until is not None and self.until(prompt, self.decoded(prompt, one.tokens))

        prompts = [(prompt.example, numbers) for prompt, numbers in requests]
        play = (lambda position: self.episode(requests[position].prompt)) if self.environment else None
        rules = self.guide, self.must_stop, play, self.stop_texts, is_enough if self.until else None
        begun = {
            (index, number): earlier
            for index, (prompt, numbers) in enumerate(requests)
            for number in numbers
            if (earlier := (self.unfinished or {}).get((prompt.key, number)))
        }
        generate(model, prompts, finish, self.settings, self.stops, *rules, begun)

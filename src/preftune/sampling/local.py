"""The sampler in this process. Of several processes, each takes a share of the prompts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from preftune.core import world
from preftune.core.console import Advance
from preftune.core.errors import InputError, Interrupted, RunError
from preftune.sampling.generation import Generation, Guide, generate
from preftune.sampling.sampler import Deliver, Request, Sample, Sampler, Weights


@dataclass
class LocalSampler(Sampler):
    guide: Guide | None = None

    def sample(self, weights: Weights, requests: Sequence[Request], deliver: Deliver, advance: Advance) -> None:
        """A process that fails still joins the gather, so that none waits for it."""
        assert weights.engine is not None
        places, own = range(world.rank(), len(requests), world.size()), list[tuple[int, int, Sample]]()

        def finish(generation: Generation) -> None:
            place = places[generation.request]
            own.append((place, generation.number, self.decoded(requests[place].prompt, generation.tokens)))
            deliver(*own[-1])
            advance(world.size())

        failure = None
        with weights.engine() as engine:
            prompts = [(requests[place].prompt.example, requests[place].numbers) for place in places]
            try:
                generate(engine, prompts, finish, self.settings, self.stops, self.guide, self.must_stop)
            except (Interrupted, InputError, RunError) as error:
                failure = error
            parts = world.all_gather(failure or own)
        for rank, part in enumerate(parts):
            if isinstance(part, Exception):
                raise part
            for found in part if rank != world.rank() else ():
                deliver(*found)

"""A model under evaluation, in this process or on a server: what it answers, and how likely it finds given answers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from preftune.core import world
from preftune.core.console import progress
from preftune.core.errors import InputError, Interrupted
from preftune.core.types import Example, Needs
from preftune.data.prompts import Prompt
from preftune.sampling.sample import Sample
from preftune.sampling.sampler import Request, Sampler, Weights
from preftune.sampling.server import ServerSampler
from preftune.scoring.engine import Engine
from preftune.scoring.memory import within_memory
from preftune.scoring.output import by_answer

TokenLogps = list[list[np.ndarray]]  # by example, then by answer
_BATCH_SIZE = 32


@dataclass(frozen=True)
class Subject:
    """Every process makes each call."""

    sampler: Sampler
    weights: Weights  # with no engine, the sampler's server is all that there is

    def answers(
        self, prompts: Sequence[Prompt], max_tokens: int, temperature: float = 0.0, continues: bool = False
    ) -> list[Sample]:
        """One plain answer to each, whatever the filters and the environment of training."""
        own = {"count": 1, "temperature": temperature, "top_p": 1.0, "min_p": 0.0, "max_tokens": max_tokens}
        settings = self.sampler.settings.model_copy(update=own)
        sampler = replace(self.sampler, settings=settings, environment=None, continues=continues)
        return [one for (one,) in sampler.answers(self.weights, list(map(Request, prompts)), title="")]

    def logps(self, examples: Sequence[Example]) -> TokenLogps:
        if self.weights.engine is None:
            assert isinstance(self.sampler, ServerSampler)
            return _served_logps(self.sampler, examples)
        found = []
        with self.weights.engine() as engine:
            for start in range(0, len(examples), _BATCH_SIZE):
                stop_if_asked(self.sampler)
                found += token_logps(engine, examples[start : start + _BATCH_SIZE])
        return found


def stop_if_asked(sampler: Sampler | None) -> None:
    if reason := next(filter(None, world.all_gather(sampler and sampler.must_stop())), None):
        raise Interrupted(reason)


def over_batches(
    batches: Sequence[Sequence[Example]], score: Callable[[Sequence[Example]], TokenLogps], title: str
) -> TokenLogps:
    found = []
    with progress(title, len(batches)) as advance:
        for batch in batches:
            found += score(batch)
            advance()
    return found


def token_logps(engine: Engine, batch: Sequence[Example]) -> TokenLogps:
    return by_answer(batch, within_memory(engine, batch, partial(engine.score, batch, Needs())))


def _served_logps(sampler: ServerSampler, examples: Sequence[Example]) -> TokenLogps:
    protocol, found = sampler.protocol, dict[int, list[np.ndarray]]()

    def score(place: int) -> None:
        example, own = examples[place], []
        if example.pictures:
            raise InputError(f"{example.source}: pictures are not sent to a server. Evaluate the model's folder.")
        for answer in example.answers:
            scored, logps = np.ones(len(answer.tokens), bool) if answer.scored is None else answer.scored, []
            for sequence, part in answer.sequences(example.prompt):
                places = len(sequence) - len(scored[part]) + np.flatnonzero(scored[part])
                if (known := protocol.logps_at(sampler.model, sequence.tolist(), places.tolist())) is None:
                    raise InputError(
                        f"{protocol.client.name} gives no log-probabilities, so it cannot score {example.source}. "
                        "Give prompts alone and a judge, or serve with llama.cpp, vLLM or SGLang."
                    )
                logps += known
            own.append(np.array(logps, np.float32))
        found[place] = own

    protocol.client.each(score, range(len(examples)), must_stop=sampler.must_stop)
    return [found[place] for place in range(len(examples))]

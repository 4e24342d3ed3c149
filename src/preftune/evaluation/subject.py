"""A model under evaluation, in this process or on a server: what it answers, and how likely it finds given answers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from preftune.core import world
from preftune.core.console import progress
from preftune.core.errors import InputError, Interrupted
from preftune.core.types import Answer, Example, Needs
from preftune.data.prompts import Prompt
from preftune.evaluation.cache import CachedJournal
from preftune.evaluation.samples import loops
from preftune.evaluation.settings import Sampling
from preftune.sampling.journal import Journal, key_of
from preftune.sampling.local import LocalSampler
from preftune.sampling.sample import Sample
from preftune.sampling.sampler import Request, Sampler, Weights
from preftune.sampling.server import ServerSampler
from preftune.scoring.engine import Engine, EngineSpec
from preftune.scoring.memory import within_memory
from preftune.scoring.output import by_answer
from preftune.scoring.reference import PrecomputedReference

TokenLogps = list[list[np.ndarray]]  # by example, then by answer
MOST_TOKENS = 16384  # that an answer gets for its thought
GROWTH = 4  # of a limit that was too low
_BATCH_SIZE = 32
# The share of drafts that must prove right. Below that, scoring them costs more than the decoding that it saves.
_WORTH_SCORING = 1 / 3


@dataclass(frozen=True)
class StartCache:
    """Caches a starting model's scores and answers between comparisons."""

    fingerprint: str  # of its weights
    spec: EngineSpec  # how it is computed
    answers: Path | None
    scores: Path | None
    reference: PrecomputedReference | None = None  # a run's own, which holds the start's scores already

    @property
    def key(self) -> Any:
        """Return JSON values that identify the starting model, with its precision and device."""
        spec = self.spec
        held = spec.adapted or spec.frozen_base
        return self.fingerprint, repr(spec.precision), spec.lora.quantize, spec.device.type, held


@dataclass(frozen=True)
class Subject:
    """One of the two models in a comparison. Its weights load when first needed. Every process makes each call."""

    get_sampler: Callable[[], Sampler]  # which may start a server
    weights: Weights  # with no engine, the sampler's server is all that there is
    journal: Journal = field(default_factory=Journal)  # so that nothing is sampled or measured twice
    cache: StartCache | None = None
    release: Callable[[], None] = lambda: None  # frees its memory, until it is needed again
    _parts: dict[str, CachedJournal] = field(default_factory=dict)
    _thinking_limits: dict[int, int] = field(default_factory=dict)  # that most answers needed, by the limit asked for

    def cached(self, identity: Any) -> Subject:
        """Return this model with a journal that the cache keeps, for the work that `identity` names."""
        # The cache's key does not say how a server rounds, and both sides must be rounded alike.
        if self.cache is None or self.cache.answers is None or not isinstance(self.get_sampler(), LocalSampler):
            return self
        if (name := key_of(identity)) not in self._parts:
            self._parts[name] = CachedJournal(self.cache.answers, self.cache.key, name)
        return replace(self, journal=self._parts[name])

    def save_cache(self) -> None:
        """Write the answers that were sampled to the cache."""
        for journal in self._parts.values():
            journal.save()

    def remembered(self, identity: Any, measure: Callable[[], Any]) -> Any:
        """Return the JSON values that `measure` gives, from the journal if it has them for these weights."""
        if (key := key_of("measured", identity, self.weights.version)) not in self.journal.entries:
            self.journal.add(key, measure())
        return self.journal.entries[key]

    def answers(
        self, prompts: Sequence[Prompt], max_tokens: int, temperature: float = 0.0, continues: bool = False
    ) -> list[Sample]:
        """Give one plain answer to each prompt, whatever the filters and the environment of training."""
        return self.sample(prompts, self.plain_sampling(max_tokens, temperature, continues))

    def plain_sampling(self, max_tokens: int, temperature: float, continues: bool) -> Sampling:
        """Return sampling settings with this length and temperature, and no filters."""
        seed = self.get_sampler().settings.seed if temperature else 0
        return Sampling(max_tokens, temperature, seed, continues=continues)

    def sample(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        number: int = 0,
        drafts: Sequence[Sample | None] = (),
        title: str = "",
    ) -> list[Sample]:
        """Give one answer to each prompt. One whose thought is cut off goes on to a higher limit.

        `number` picks the random stream. `drafts` are another model's greedy answers, which this one may share.
        """
        found = self._unchanged(prompts, drafts) if sampling.temperature == 0 else {}
        lacking = [index for index in range(len(prompts)) if index not in found]
        count, limit = len(lacking), sampling.max_tokens if sampling.is_fixed else self._first_limit(prompts, sampling)
        unfinished: dict[tuple[int, int], Any] = {}
        while lacking:
            sampler = replace(self.sampler_for(sampling, limit), unfinished=unfinished)
            requests = [Request(prompts[at], (number,)) for at in lacking]
            for index, (answer,) in zip(
                lacking, sampler.answers(self.weights, requests, self.journal, title), strict=True
            ):
                found[index] = answer
            if sampling.is_fixed or limit >= MOST_TOKENS:
                break
            lacking = [at for at in lacking if _thought_took_its_room(found[at], sampler, sampling.max_tokens)]
            limit = min(GROWTH * limit, MOST_TOKENS)
            for others in world.all_gather(unfinished) if lacking else ():  # another process may go on with one
                unfinished |= {
                    key: one for key, one in others.items() if len(one.tokens) >= sampler.settings.max_tokens
                }
            if sampling.temperature == 0 and 2 * len(lacking) > count:
                self._thinking_limits[sampling.max_tokens] = limit
        return [found[index] for index in range(len(prompts))]

    def sampler_for(self, sampling: Sampling, limit: int | None = None) -> Sampler:
        """Return a sampler that gives one answer to each prompt, with these settings or with `limit` tokens."""
        sampler = self.get_sampler()
        section = sampling.section | {"count": 1, "max_tokens": limit or sampling.max_tokens}
        return replace(
            sampler,
            settings=sampler.settings.model_copy(update=section),
            environment=sampler.environment if sampling.plays else None,
            continues=sampling.continues,
            until=sampling.until,
        )

    def _first_limit(self, prompts: Sequence[Prompt], sampling: Sampling) -> int:
        """Return the limit to begin with, which is higher for a model that is known to think."""
        splitter, limit = self.get_sampler().splitter, sampling.max_tokens
        if prompts and splitter and splitter.expects_thought(prompts[0].example.prompt.tolist()):
            limit = max(limit, MOST_TOKENS // GROWTH**2)
        return max(limit, self._thinking_limits.get(sampling.max_tokens, 0) if sampling.temperature == 0 else 0)

    def _unchanged(self, prompts: Sequence[Prompt], drafts: Sequence[Sample | None]) -> dict[int, Sample]:
        """Return the drafts in which every token is this model's likeliest, by index. That takes no decoding."""
        known = {at: one for at, one in enumerate(drafts) if one is not None and one.tokens and not one.episode}
        if not known or self.weights.engine is None or not isinstance(self.get_sampler(), LocalSampler):
            return {}
        found, indices = dict[int, Sample](), list(known)
        batches = -(-len(indices) // _BATCH_SIZE)
        with self.weights.engine() as engine:
            for number in range(batches):
                stop_if_asked(self.get_sampler())
                own = indices[number::batches]  # spread out, so that the first batch stands for the rest
                answers = [Answer(np.array(known[at].tokens, np.int32)) for at in own]
                batch = [replace(prompts[at].example, answers=(one,)) for at, one in zip(own, answers, strict=True)]
                outputs = within_memory(engine, batch, partial(engine.score, batch, Needs()))
                same = [at for at, one in zip(own, outputs, strict=True) if one.token_correct.all()]  # type: ignore[union-attr]
                found |= {at: known[at] for at in same}
                if len(same) < _WORTH_SCORING * len(own):
                    break
        return found

    def logps(self, examples: Sequence[Example]) -> TokenLogps:
        """Return the model's log-probability of each token of each answer."""
        batches = [examples[at : at + _BATCH_SIZE] for at in range(0, len(examples), _BATCH_SIZE)]
        return self._scored(batches, token_logps, "")

    def held_out_logps(self, batches: Sequence[Sequence[Example]], title: str) -> TokenLogps:
        """Return the same as `logps`, for these batches and with a progress bar. A start's come from its cache."""
        cache = self.cache
        if cache is None or self.weights.engine is None or not batches:
            return self._scored(batches, token_logps, title)
        if (reference := cache.reference) is not None:
            return self._scored(batches, lambda engine, batch: start_logps(engine, reference, batch), title)
        with (
            self.weights.engine() as engine,
            closing(PrecomputedReference(engine, Needs(), cache.fingerprint, cache.scores)) as own,
        ):
            return self._scored(batches, lambda engine, batch: start_logps(engine, own, batch), title)

    def _scored(
        self,
        batches: Sequence[Sequence[Example]],
        score: Callable[[Engine, Sequence[Example]], TokenLogps],
        title: str,
    ) -> TokenLogps:
        def one(batch: Sequence[Example]) -> TokenLogps:
            sampler = self.get_sampler()
            if self.weights.engine is None:
                assert isinstance(sampler, ServerSampler)
                return _served_logps(sampler, batch)
            stop_if_asked(sampler)
            with self.weights.engine() as engine:
                return score(engine, batch)

        return over_batches(batches, one, title) if batches else []


def _thought_took_its_room(answer: Sample, sampler: Sampler, final_tokens: int) -> bool:
    """Return whether the sampler's limit cut the answer off in its thought, or under `final_tokens` after it."""
    split = answer.split
    if answer.episode:
        return answer.episode["reason"] == "max_tokens" and split.in_thought and not loops(answer)
    if answer.ended or len(answer.tokens) < sampler.settings.max_tokens or loops(answer):
        return False
    if split.in_thought or not split.thought:
        return split.in_thought
    return len(sampler.tokenizer.encode(split.final_answer, add_special_tokens=False)) < final_tokens


def start_logps(engine: Engine, cached: PrecomputedReference, batch: Sequence[Example]) -> TokenLogps:
    """Return the starting model's token log-probabilities, and compute only those that the cache lacks."""
    if engine.spec.source.rewards and not engine.spec.source.is_reward_model:  # a new head can only guess
        return [[np.zeros(answer.length, np.float32) for answer in one.answers] for one in batch]
    within_memory(engine, batch, partial(cached.fill, engine, batch))
    return by_answer(batch, cached.score(batch))


def stop_if_asked(sampler: Sampler | None) -> None:
    """Raise `Interrupted` on every process if any process's sampler has been told to stop."""
    if reason := next(filter(None, world.all_gather(sampler and sampler.must_stop())), None):
        raise Interrupted(reason)


def over_batches(
    batches: Sequence[Sequence[Example]], score: Callable[[Sequence[Example]], TokenLogps], title: str
) -> TokenLogps:
    """Score the batches one after another, with a progress bar, and join the results."""
    found = []
    with progress(title, len(batches)) as advance:
        for batch in batches:
            found += score(batch)
            advance()
    return found


def token_logps(engine: Engine, batch: Sequence[Example]) -> TokenLogps:
    """Score a batch, and return the log-probability of each token of each answer."""
    return by_answer(batch, within_memory(engine, batch, partial(engine.score, batch, Needs())))


def _served_logps(sampler: ServerSampler, examples: Sequence[Example]) -> TokenLogps:
    protocol, found = sampler.protocol, dict[int, list[np.ndarray]]()

    def score(index: int) -> None:
        example, own = examples[index], []
        if example.images:
            raise InputError(f"{example.source}: images are not sent to a server. Evaluate the model's folder.")
        for answer in example.answers:
            scored, logps = np.ones(len(answer.tokens), bool) if answer.scored is None else answer.scored, []
            for sequence, part in answer.sequences(example.prompt):
                indices = len(sequence) - len(scored[part]) + np.flatnonzero(scored[part])
                if (known := protocol.logps_at(sampler.model, sequence.tolist(), indices.tolist())) is None:
                    raise InputError(
                        f"{protocol.client.name} gives no log-probabilities, so it cannot score {example.source}. "
                        "Give prompts alone and a judge, or serve with llama.cpp, vLLM or SGLang."
                    )
                logps += known
            own.append(np.array(logps, np.float32))
        found[index] = own

    protocol.client.each(score, range(len(examples)), must_stop=sampler.must_stop)
    return [found[index] for index in range(len(examples))]

"""A run's sources, each with the reference and the teacher that it needs. Scores are precomputed where they can be."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain

from preftune.core.console import log, progress
from preftune.core.types import Example, Needs
from preftune.evaluation.samples import loops
from preftune.evaluation.settings import Sampling
from preftune.evaluation.subject import StartCache, Subject
from preftune.objectives import Objective
from preftune.parallel.build import build_engine
from preftune.run.inputs import Inputs
from preftune.sampling.sample import Sample
from preftune.sampling.sampler import Weights
from preftune.scoring.cache import cache_folder
from preftune.scoring.engine import Engine
from preftune.scoring.memory import within_memory
from preftune.scoring.reference import SYNC_ALPHA, DataReference, LiveReference, PrecomputedReference, Reference
from preftune.scoring.teacher import STATES, LocalTeacher, Teacher
from preftune.setup.comparing import answer_cache
from preftune.setup.sampling import continues, plain_sampler
from preftune.training.batches import BatchSource
from preftune.training.criterion import Criterion
from preftune.training.rehearsal import OPENING_TOKENS, REFUSAL, RehearsalBatches
from preftune.training.step import Source
from preftune.training.stopping import Interruption

Batch = list[Example]


def build_sources(
    inputs: Inputs, policy: Engine, fingerprints: dict[str, str], interruption: Interruption, cleanup: ExitStack
) -> list[Source]:
    """Return the main source, and then those of `mix`. The policy must hold its starting weights, also on resuming."""
    models = _FrozenModels(inputs, policy, fingerprints, interruption, cleanup)

    def criterion(objective: Objective, batches: BatchSource, reference: Callable[[], Reference]) -> Criterion:
        if isinstance(batches, RehearsalBatches):
            models.answer(batches)
            return Criterion(policy, objective, teacher=models.start_on(batches) if objective.distill else None)
        own = reference() if objective.needs.reference else None
        return Criterion(
            policy, objective, own, models.teacher if objective.distill else None, batches.corpus.max_tokens
        )

    sources = [Source(inputs.batches, criterion(inputs.objective, inputs.batches, models.main_reference))]
    for name, entry in inputs.mix.items():
        batches = inputs.mix_batches[name]
        reference = partial(models.precomputed, policy, fingerprints["model"], entry.objective, batches)
        sources.append(Source(batches, criterion(entry.objective, batches, reference), entry.weight, name))
    return sources


def _worth_rehearsing(answers: Sequence[Sample], keeps_refusals: bool) -> list[list[int]]:
    """Return the tokens to rehearse of each of the start's answers. A user's own prompts may call for refusals."""
    kept, looping, refused = list[list[int]](), 0, 0
    for answer in answers:
        if not keeps_refusals and REFUSAL.search(answer.split.final_answer):
            kept.append([])
            refused += 1
        elif loops(answer):
            kept.append(answer.tokens[:OPENING_TOKENS])
            looping += 1
        else:
            kept.append(answer.tokens)
    if refused:
        log.info(f"The start refuses {refused:,} of {len(answers):,} harmless prompts. Those are not rehearsed.")
    if looping:
        log.info(f"Of the start's answers, {looping:,} loop. Only their first {OPENING_TOKENS} tokens are rehearsed.")
    return kept


@dataclass
class _FrozenModels:
    inputs: Inputs
    policy: Engine
    fingerprints: dict[str, str]
    interruption: Interruption
    cleanup: ExitStack

    @cached_property
    def _start(self) -> LiveReference:
        """One copy of the trainable weights, for all that need the starting model at each step."""
        return LiveReference(self.policy, Needs(), is_policy=True)

    @cached_property
    def teacher(self) -> Teacher:
        assert self.inputs.teacher is not None
        return self.inputs.teacher.build(self.cleanup, lambda: self._start)

    def main_reference(self) -> Reference:
        inputs, settings, needs = self.inputs, self.inputs.config.reference, self.inputs.objective.needs
        if settings.mode == "data":
            return DataReference()
        if settings.sync_every:
            alpha = settings.sync_alpha or SYNC_ALPHA
            return LiveReference(self.policy, needs, is_policy=True, sync_every=settings.sync_every, sync_alpha=alpha)
        if inputs.reference is None and settings.mode == "live":
            return self._start.reading(needs)
        held_out = [batch for batches in (inputs.validation, inputs.test) if batches for batch in batches]
        if inputs.reference is None:
            return self.precomputed(self.policy, self.fingerprints["model"], inputs.objective, inputs.batches, held_out)
        other = build_engine(inputs.reference, inputs.config.parallel)
        if settings.mode == "live":
            self.cleanup.callback(other.release)
            return LiveReference(other, needs, is_policy=False)
        try:
            return self.precomputed(other, self.fingerprints["reference"], inputs.objective, inputs.batches, held_out)
        finally:
            other.release()  # its hooks would keep its weights alive

    def precomputed(
        self,
        engine: Engine,
        fingerprint: str,
        objective: Objective,
        source: BatchSource,
        held_out: Iterable[Batch] = (),
    ) -> Reference:
        """Score every batch of a source before training, or find its scores in the cache."""

        def with_probes(batch: Batch) -> list[Batch]:
            return [part for part in (batch, objective.probes(batch, source.corpus.max_tokens)) if part]

        title = "Reference log-probabilities"
        return self._filled(engine, objective.needs, fingerprint, source, list(held_out), with_probes, title)

    def answer(self, batches: RehearsalBatches) -> None:
        """Have the start answer the prompts of rehearsal, or find its answers in the cache."""
        inputs, fingerprint, prompts = self.inputs, self.fingerprints["model"], batches.used
        through = inputs.online.sampler if inputs.online else inputs.server
        must_stop = self.interruption.own_reason
        sampler = plain_sampler(inputs.config, self.policy.spec.source, inputs.tokenizer, must_stop, through=through)
        cache = StartCache(fingerprint, self.policy.spec, answer_cache(inputs.config), None)
        start = Subject(lambda: sampler, Weights.of(self.policy, (fingerprint, 0)), cache=cache)
        sampling = Sampling(batches.max_tokens, is_fixed=True, continues=continues(prompts.corpus))
        try:
            answers = start.cached("rehearsal").sample(prompts, sampling, title="answering the rehearsal prompts")
        finally:
            start.save_cache()
        kept = _worth_rehearsing(answers, keeps_refusals=inputs.config.train.rehearse is not True)
        batches.answers = {prompt.key: tokens for prompt, tokens in zip(prompts, kept, strict=True)}

    def start_on(self, batches: RehearsalBatches) -> Teacher:
        """Return the start as a teacher. Its states on these batches are cached, so that no copy of it is held."""
        if self.policy.scorer.path == "forward":  # its states are whole rows of logits, too large to keep
            return LocalTeacher.of(self._start, {})
        title = "The start's outputs for rehearsal"
        states = self._filled(
            self.policy, STATES, self.fingerprints["model"], batches, [], lambda batch: [batch], title
        )
        return LocalTeacher(states, self.policy, {})

    def _filled(
        self,
        engine: Engine,
        needs: Needs,
        fingerprint: str,
        source: BatchSource,
        held_out: list[Batch],
        parts_of: Callable[[Batch], list[Batch]],
        title: str,
    ) -> PrecomputedReference:
        reference = PrecomputedReference(engine, needs, fingerprint, cache_folder(self.inputs.config.reference.cache))
        self.cleanup.callback(reference.close)
        total, computed = source.steps + len(held_out), 0
        with progress("reference", total) as advance:
            # From step 1 even on resuming: scores depend, by round-off, on the batch in which they are first computed.
            for batch in chain(map(source.batch, range(1, source.steps + 1)), held_out):
                self.interruption.check()
                parts = parts_of(batch)
                computed += max(within_memory(engine, part, partial(reference.fill, engine, part)) for part in parts)
                advance()
        log.info(f"{title}: {computed:,} batches computed, {total - computed:,} read from the cache.")
        return reference

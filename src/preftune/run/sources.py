"""A run's sources, each with the reference and the teacher that it needs. Scores are precomputed where they can be."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from preftune.core.console import log, progress
from preftune.core.types import Example, Needs
from preftune.evaluation.samples import loops
from preftune.evaluation.settings import Sampling
from preftune.evaluation.subject import StartCache, Subject
from preftune.objectives import Objective
from preftune.parallel.build import build_engine
from preftune.run.inputs import Inputs
from preftune.run.step import Source
from preftune.sampling.sample import Sample
from preftune.scoring.cache import cache_folder
from preftune.scoring.engine import Engine
from preftune.scoring.memory import within_memory
from preftune.scoring.reference import PrecomputedReference, Reference
from preftune.scoring.teacher import STATES, LocalTeacher, Teacher
from preftune.setup.comparing import answer_cache
from preftune.setup.sampling import continues, plain_sampler
from preftune.trainer import Trainer
from preftune.training.batches import BatchSource
from preftune.training.criterion import Criterion
from preftune.training.rehearsal import OPENING_TOKENS, REFUSAL, RehearsalBatches
from preftune.training.stopping import Interruption

Batch = list[Example]


def build_sources(
    trainer: Trainer, inputs: Inputs, fingerprints: dict[str, str], interruption: Interruption, cleanup: ExitStack
) -> list[Source]:
    """Return the main source, then those of `mix`. The Trainer must hold its starting weights, also on resuming."""
    passes = _FrozenPasses(trainer, inputs, fingerprints, interruption, cleanup)

    def source(criterion: Criterion, batches: BatchSource, weight: float = 1.0, name: str = "") -> Source:
        return Source(batches, replace(criterion, max_tokens=batches.corpus.max_tokens), weight, name)

    sources = [source(trainer.criterion(inputs.objective, passes.main_reference()), inputs.batches)]
    for name, entry in inputs.mix.items():
        batches, objective = inputs.mix_batches[name], entry.objective
        if isinstance(batches, RehearsalBatches):
            passes.answer(batches)
            teacher = passes.start_on(batches) if objective.distill else None
            criterion = Criterion(trainer.engine, objective, teacher=teacher)
        elif objective.needs.reference:
            reference = passes.precomputed(trainer.engine, fingerprints["model"], objective, batches)
            criterion = trainer.criterion(objective, reference)
        else:
            criterion = trainer.criterion(objective)
        sources.append(source(criterion, batches, entry.weight, name))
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
class _FrozenPasses:
    """Runs the frozen models over a run's data before training, and caches what they give."""

    trainer: Trainer
    inputs: Inputs
    fingerprints: dict[str, str]
    interruption: Interruption
    cleanup: ExitStack

    def main_reference(self) -> Reference | None:
        """Return the main source's precomputed reference, or None where it has none or the Trainer's live one."""
        inputs = self.inputs
        if inputs.config.reference.mode != "precompute":
            return None
        held_out = [batch for batches in (inputs.validation, inputs.test) if batches for batch in batches]
        if inputs.reference is None:
            return self.precomputed(
                self.trainer.engine, self.fingerprints["model"], inputs.objective, inputs.batches, held_out
            )
        other = build_engine(inputs.reference, inputs.config.parallel)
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
        through = inputs.sampler
        must_stop = self.interruption.own_reason
        sampler = plain_sampler(
            inputs.config, self.trainer.engine.spec.source, inputs.tokenizer, must_stop, through=through
        )
        cache = StartCache(fingerprint, self.trainer.engine.spec, answer_cache(inputs.config), None)
        start = Subject(lambda: sampler, self.trainer.weights(0), cache=cache)
        sampling = Sampling(batches.max_tokens, is_fixed=True, continues=continues(prompts.corpus))
        try:
            answers = start.cached("rehearsal").sample(prompts, sampling, title="answering the rehearsal prompts")
        finally:
            start.save_cache()
        kept = _worth_rehearsing(answers, keeps_refusals=inputs.config.train.rehearse is not True)
        batches.answers = {prompt.key: tokens for prompt, tokens in zip(prompts, kept, strict=True)}

    def start_on(self, batches: RehearsalBatches) -> Teacher:
        """Return the start as a teacher. Its states on these batches are cached, so that no copy of it is held."""
        if self.trainer.engine.scorer.path == "forward":  # its states are whole rows of logits, too large to keep
            return LocalTeacher.of(self.trainer.frozen.start(), {})
        title = "The start's outputs for rehearsal"
        states = self._filled(
            self.trainer.engine, STATES, self.fingerprints["model"], batches, [], lambda batch: [batch], title
        )
        return LocalTeacher(states, self.trainer.engine, {})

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

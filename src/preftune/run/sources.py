"""A run's sources, each with the reference and the teacher that it needs. Scores are precomputed where they can be."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from preftune.core.console import log, progress
from preftune.core.types import Example, Needs
from preftune.objectives import Objective
from preftune.run.inputs import Inputs
from preftune.run.mix import MixInputs
from preftune.run.rehearsing import answer_prompts, caches_states
from preftune.run.step import Source
from preftune.sampling.sampler import Weights
from preftune.scoring.cache import cache_folder
from preftune.scoring.engine import Engine
from preftune.scoring.memory import within_memory
from preftune.scoring.reference import PrecomputedReference, Reference
from preftune.scoring.teacher import STATES, LocalTeacher, Teacher
from preftune.setup.policy import built_engine
from preftune.trainer import Trainer
from preftune.training.batches import BatchSource
from preftune.training.criterion import Criterion
from preftune.training.rehearsal import RehearsalBatches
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
            teacher = passes.rehearsal_teacher(entry, batches) if objective.distill else None
            criterion = Criterion(trainer.engine, objective, teacher=teacher)
        elif objective.needs.reference:
            reference = passes.precomputed(trainer.engine, fingerprints["model"], objective, batches)
            criterion = trainer.criterion(objective, reference)
        else:
            criterion = trainer.criterion(objective)
        sources.append(source(criterion, batches, entry.weight, name))
    return sources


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
        with built_engine(inputs.reference, inputs.config.parallel) as other:
            return self.precomputed(other, self.fingerprints["reference"], inputs.objective, inputs.batches, held_out)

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
        """Sample the rehearsed model's answers to the prompts, or read them from the cache."""
        weights = Weights((self._rehearsed_fingerprint, 0), self._rehearsed_engine)
        answer_prompts(self.inputs, batches, weights, self._rehearsed_fingerprint, self.interruption.own_reason)

    def rehearsal_teacher(self, source: MixInputs, batches: RehearsalBatches) -> Teacher:
        """Return the rehearsed model as a teacher. Where its states can be cached, no copy of it is held."""
        other, frozen = self.inputs.rehearsed, self.trainer.frozen
        # On the plain path, the states are whole rows of logits.
        if self.trainer.engine.scorer.path == "forward" or not caches_states(source, self.inputs.policy.source):
            return LocalTeacher.of(frozen.start() if other is None else frozen.load(other), {})
        # Each set of prompts gets a file of its own, so that none grows without limit and old ones can be evicted.
        key, title = (
            f"{self._rehearsed_fingerprint} on {source.corpus.fingerprint}",
            "The start's outputs for rehearsal",
        )
        with self._rehearsed_engine() as engine:
            return LocalTeacher(self._filled(engine, STATES, key, batches, [], lambda one: [one], title), engine, {})

    @property
    def _rehearsed_fingerprint(self) -> str:
        return self.fingerprints["rehearsed" if self.inputs.rehearsed else "model"]

    def _rehearsed_engine(self) -> AbstractContextManager[Engine]:
        if self.inputs.rehearsed is None:
            return nullcontext(self.trainer.engine)
        return built_engine(self.inputs.rehearsed, self.inputs.config.parallel)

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

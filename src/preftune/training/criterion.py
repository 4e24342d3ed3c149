"""From a batch to its loss: an objective, with the reference and the teacher that it compares the policy with."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from preftune.core import world
from preftune.core.console import progress
from preftune.core.types import Example, Needs, Scores, Totals
from preftune.objectives import Objective, PackLoss
from preftune.scoring.engine import Engine
from preftune.scoring.memory import within_memory
from preftune.scoring.output import ScorerOutput, concatenate, make_scores
from preftune.scoring.pack import Pack
from preftune.scoring.reference import Reference
from preftune.scoring.teacher import Teacher
from preftune.training.batches import EvalBatches


@dataclass(frozen=True)
class BatchLoss:
    """One global batch's loss, with all that is known before the policy's pass. It can be taken more than once."""

    batch: Sequence[Example]
    indices: Sequence[int]  # of the examples that have a gradient
    needs: Needs
    pack_loss: PackLoss
    report: Callable[[Totals], dict[str, float]]
    references: Sequence[ScorerOutput] = ()  # for each example

    @property
    def computed(self) -> list[Example]:
        """Return the examples that go through the policy, which are those that have a gradient."""
        return [self.batch[index] for index in self.indices]

    def of_pack(self, pack: Pack, policy: ScorerOutput, totals: Totals) -> Tensor:
        """Return the share of the loss for a pack of `computed`."""
        positions = [self.indices[position] for position in pack.positions]
        reference = concatenate([self.references[position] for position in positions]) if self.references else None
        return self.pack_loss(make_scores(pack.examples, positions, policy, reference), totals)


@dataclass
class Criterion:
    """Turns a batch into its loss, with an objective, a reference and a teacher. Every process makes each call."""

    engine: Engine  # the policy's
    objective: Objective
    reference: Reference | None = None
    teacher: Teacher | None = None
    max_tokens: int | None = None  # of an example that the objective makes up, as KTO does

    def __post_init__(self) -> None:
        self._prepared: tuple[Sequence[Example], list[ScorerOutput]] = [], []  # a batch, and its reference scores

    def annotated(self, batch: Sequence[Example]) -> Sequence[Example]:
        """Return the examples with the teacher's outputs, if there is a teacher."""
        return batch if self.teacher is None else self.teacher.annotated(batch)

    def loss(self, batch: Sequence[Example]) -> BatchLoss:
        """Run the passes without gradient that the objective needs on an `annotated` batch, and fix its counts."""
        objective = self.objective
        if not (indices := objective.indices_with_gradient(batch)):
            return BatchLoss(batch, [], objective.needs, lambda scores, _: scores.logps.sum() * 0, objective.report)
        pack_loss = self._begin(batch)
        references = self._prepared[1] if self._prepared[0] == batch else self.reference_of(batch)
        return BatchLoss(batch, indices, objective.needs, pack_loss, objective.report, references)

    def prepare(self, batch: Sequence[Example]) -> None:
        """Build the next batch's packs and read its reference scores, while the device runs this batch."""
        if batch and self.teacher is None:  # a teacher's outputs make new examples, and so new packs
            self.engine.prepare(batch)
        if batch and self.reference is not None and self.reference.engine is None:  # a live one needs the device
            self._prepared = batch, self.reference.score(batch)

    def validate(self, batches: EvalBatches, title: str, before_batch: Callable[[], None]) -> dict[str, float]:
        """Return the objective's metrics on held-out batches."""
        totals, started = Totals(), time.monotonic()
        with progress(title, len(batches)) as advance:
            for batch in batches:
                before_batch()
                self._begin(batch)(self._score(self.annotated(batch)), totals)
                advance()
        took = max(world.all_gather(time.monotonic() - started))
        return self.objective.report(totals.floats()) | {"step_time": took / len(batches), "time": took}

    def policy_of(self, batch: Sequence[Example]) -> list[ScorerOutput]:
        """Score a batch with the policy, without gradient."""
        return within_memory(self.engine, batch, partial(self.engine.score, batch, self.objective.needs))

    def reference_of(self, batch: Sequence[Example]) -> list[ScorerOutput]:
        """Score a batch with the reference, or return nothing if there is none."""
        if self.reference is None:
            return []
        return within_memory(self.reference.engine or self.engine, batch, partial(self.reference.score, batch))

    def _begin(self, batch: Sequence[Example]) -> PackLoss:
        probes = self.objective.probes(batch, self.max_tokens)
        return self.objective.begin(batch, self._score(probes) if probes else None)

    def _score(self, batch: Sequence[Example]) -> Scores:
        policy, references = self.policy_of(batch), self.reference_of(batch)
        return make_scores(
            batch, range(len(batch)), concatenate(policy), concatenate(references) if references else None
        )

"""One global batch: from examples to an update, or to metrics alone."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from preftune.core import world
from preftune.core.console import progress
from preftune.core.types import Example, Scores, Totals
from preftune.models.lora import adapter_dropout
from preftune.models.residuals import residual_of
from preftune.objectives import Objective, PackLoss
from preftune.scoring.engine import Engine
from preftune.scoring.memory import within_memory
from preftune.scoring.output import ScorerOutput, concatenate, make_scores
from preftune.scoring.pack import Pack
from preftune.scoring.reference import Reference
from preftune.training.batches import EvalBatches
from preftune.training.optimizer import LossScale, Optimizer

_MOST_ROWS_NAMED = 5


@dataclass
class StepOutput:
    metrics: dict[str, float]
    skipped: bool = False
    faulty_rows: list[str] = field(default_factory=list)  # empty where the weights are at fault


class Learner:
    def __init__(
        self,
        engine: Engine,
        objective: Objective,
        reference: Reference | None,
        optimizer: Optimizer,
        max_tokens: int | None,
    ) -> None:
        self.engine, self.objective, self.reference, self.optimizer = engine, objective, reference, optimizer
        self._max_tokens = max_tokens
        self._scale = LossScale(engine.spec.precision.compute)
        self.loss_scale_retries = 0
        self._prepared: tuple[Sequence[Example], list[ScorerOutput]] = [], []  # a batch, and its reference scores

    def train(
        self,
        batch: Sequence[Example],
        lr: float,
        upcoming: Callable[[], Sequence[Example]] = list,
        weights_work: Callable[[], bool] = lambda: True,
    ) -> StepOutput:
        """One update, unless the loss or the gradient is not finite.

        `upcoming` gives the next step's batch, which is prepared while the device runs this one.
        `weights_work` is asked before any row is blamed.
        """
        if not (places := self.objective.places_with_gradient(batch)):  # as where all rewards tie
            self.optimizer.update(lr, 0.0, 1.0)
            self.engine.scorer.zero_grad()
            self.engine.tokens_computed = 0
            return StepOutput({"loss": 0.0, "tokens": 0, "grad_norm": 0.0, "lr": lr})
        pack_loss = self._begin(batch)
        references = self._prepared[1] if self._prepared[0] == batch else self.reference_of(batch)

        def gradient(positions: Sequence[int]) -> tuple[dict[str, float], float]:
            examples = [batch[position] for position in positions]
            loss = partial(self._scaled_loss, pack_loss, references, positions)
            self.engine.scorer.zero_grad()
            backward = partial(
                self.engine.backward, examples, self.objective.needs, loss, partial(self._prepare, upcoming)
            )
            with adapter_dropout(self.engine.scorer.model):
                metrics = self.objective.report(within_memory(self.engine, examples, backward))
            norm = self.engine.gradient_norm() / self._scale.value
            return metrics, norm if math.isfinite(metrics["loss"]) else math.nan

        def faulty(positions: Sequence[int], wanted: int) -> list[int]:
            """Halve the batch until the rows to blame stand alone."""
            if wanted == 0 or not positions or math.isfinite(gradient(positions)[1]):
                return []
            if len(positions) == 1:
                return list(positions)
            first = faulty(positions[: len(positions) // 2], wanted)
            return first + faulty(positions[len(positions) // 2 :], wanted - len(first))

        everything, scale_before = places, self._scale.value
        metrics, norm = gradient(everything)
        while not math.isfinite(norm) and math.isfinite(metrics["loss"]) and self._scale.shrink():
            self.loss_scale_retries += 1
            metrics, norm = gradient(everything)
        output = StepOutput(metrics | {"grad_norm": norm, "lr": lr})
        if math.isfinite(norm):
            self.optimizer.update(lr, norm, self._scale.value)
            self._scale.after_update(self.optimizer.updates)
        else:
            output.skipped = True
            if weights_work():
                rows = faulty(everything, _MOST_ROWS_NAMED) or everything[:_MOST_ROWS_NAMED]
                output.faulty_rows = [batch[position].source for position in rows]
            self._scale.value = scale_before  # the scale was not at fault
        self.engine.scorer.zero_grad()
        return output

    def validate(self, batches: EvalBatches, title: str, before_batch: Callable[[], None]) -> dict[str, float]:
        totals, started = Totals(), time.monotonic()
        with progress(title, len(batches)) as advance:
            for batch in batches:
                before_batch()
                self._begin(batch)(self._score(batch), totals)
                advance()
        took = max(world.all_gather(time.monotonic() - started))
        return self.objective.report(totals.floats()) | {"step_time": took / len(batches), "time": took}

    def tensors(self) -> dict[str, Tensor]:
        """All that a checkpoint saves, or overwrites in place."""
        reference = {} if self.reference is None else self.reference.weights()
        trainable = self.engine.trainable().items()
        parts = {
            "weights": self.engine.weights(),
            "residuals": {name: found for name, weight in trainable if (found := residual_of(weight)) is not None},
            "optimizer": self.optimizer.tensors(),
            "reference": reference,
        }
        return {f"{part}/{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}

    def state_dict(self) -> dict[str, Any]:
        return {
            "updates": self.optimizer.updates,
            "loss_scale": self._scale.value,
            "loss_scale_retries": self.loss_scale_retries,
            "objective": self.objective.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.restore(state["updates"])
        self._scale.value, self.loss_scale_retries = state["loss_scale"], state["loss_scale_retries"]
        self.objective.load_state_dict(state["objective"])

    def _prepare(self, upcoming: Callable[[], Sequence[Example]]) -> None:
        if batch := upcoming():
            self.engine.prepare(batch)
        if batch and self.reference is not None and self.reference.engine is None:  # a live one needs the device
            self._prepared = batch, self.reference.score(batch)

    def _begin(self, batch: Sequence[Example]) -> PackLoss:
        probes = self.objective.probes(batch, self._max_tokens)
        return self.objective.begin(batch, self._score(probes) if probes else None)

    def _score(self, batch: Sequence[Example]) -> Scores:
        policy = within_memory(self.engine, batch, partial(self.engine.score, batch, self.objective.needs))
        references = self.reference_of(batch)
        return make_scores(
            batch, range(len(batch)), concatenate(policy), concatenate(references) if references else None
        )

    def reference_of(self, batch: Sequence[Example]) -> list[ScorerOutput]:
        if self.reference is None:
            return []
        return within_memory(self.reference.engine or self.engine, batch, partial(self.reference.score, batch))

    def _scaled_loss(
        self,
        pack_loss: PackLoss,
        references: Sequence[ScorerOutput],
        places: Sequence[int],
        pack: Pack,
        policy: ScorerOutput,
        totals: Totals,
    ) -> Tensor:
        """`places` says where in the global batch the engine's examples stand."""
        positions = [places[position] for position in pack.positions]
        reference = concatenate([references[position] for position in positions]) if references else None
        return pack_loss(make_scores(pack.examples, positions, policy, reference), totals) * self._scale.value

"""One step of a run: each source's batch adds its gradient, and the weights are updated unless that is not finite."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from preftune.scoring.engine import Work
from preftune.scoring.memory import within_memory
from preftune.trainer import Trainer
from preftune.training.batches import BatchSource
from preftune.training.criterion import BatchLoss, Criterion

_MOST_ROWS_NAMED = 5

RowIndex = tuple[int, int]  # a source's index, and an index into its batch


@dataclass(frozen=True)
class Source:
    """Batches, with the loss to take on them. A run has its main source, and one for each entry of `mix`."""

    batches: BatchSource
    criterion: Criterion
    weight: float = 1.0
    name: str = ""  # in `mix`

    def named(self, metrics: dict[str, float]) -> dict[str, float]:
        """Return the metrics under the names that the run logs them by."""
        return {f"mix/{self.name}/{key}": value for key, value in metrics.items()} if self.name else metrics


@dataclass
class StepOutput:
    """What a step measured, over all sources."""

    metrics: dict[str, float] = field(default_factory=dict)
    tokens_computed: int = 0
    loss_is_finite: bool = True
    norm: float = 0.0  # NaN if a loss is not finite
    faulty_rows: list[str] = field(default_factory=list)  # of a skipped step. Empty where the weights are at fault

    @property
    def skipped(self) -> bool:
        """Return whether the update was skipped, because the loss or the gradient is not finite."""
        return not math.isfinite(self.norm)


def train_step(
    trainer: Trainer,
    losses: Sequence[tuple[Source, BatchLoss]],
    lr: float,
    meanwhile: Work = lambda: None,
    weights_work: Callable[[], bool] = lambda: True,
) -> StepOutput:
    """Make one update from each source's loss, unless a loss or the gradient is not finite.

    `meanwhile` is called while the device runs the last batch. `weights_work` is asked before any row is blamed.
    """
    rows = [(number, position) for number, (_, loss) in enumerate(losses) for position in loss.indices]

    def gradient(rows: Sequence[RowIndex]) -> StepOutput:
        own = [
            (source, replace(loss, indices=[position for index, position in rows if index == number]))
            for number, (source, loss) in enumerate(losses)
        ]
        examples = [example for _, loss in own for example in loss.computed]
        return within_memory(trainer.engine, examples, lambda: _backward(trainer, own, meanwhile))

    def faulty(rows: Sequence[RowIndex], wanted: int) -> list[RowIndex]:
        """Halve the rows until those to blame stand alone."""
        if wanted == 0 or not rows or not gradient(rows).skipped:
            return []
        if len(rows) == 1:
            return list(rows)
        first = faulty(rows[: len(rows) // 2], wanted)
        return first + faulty(rows[len(rows) // 2 :], wanted - len(first))

    scale_before, output = trainer.loss_scale.value, gradient(rows)
    while output.skipped and output.loss_is_finite and trainer.loss_scale.shrink():
        trainer.loss_scale_retries += 1
        output = gradient(rows)
    output.metrics |= {"grad_norm": output.norm, "lr": lr}
    if not output.skipped:
        trainer.update(lr, output.norm)
        return output
    if weights_work():
        blamed = faulty(rows, _MOST_ROWS_NAMED) or rows[:_MOST_ROWS_NAMED]
        output.faulty_rows = [losses[number][1].batch[position].source for number, position in blamed]
    trainer.loss_scale.value = scale_before  # the scale was not at fault
    trainer.zero_grad()
    return output


def _backward(trainer: Trainer, losses: Sequence[tuple[Source, BatchLoss]], meanwhile: Work) -> StepOutput:
    output = StepOutput()
    trainer.zero_grad()
    for number, (source, loss) in enumerate(losses, 1):
        metrics = trainer.backward(loss, source.weight, meanwhile if number == len(losses) else lambda: None)
        output.metrics |= source.named(metrics)
        output.tokens_computed += trainer.engine.tokens_computed
        output.loss_is_finite &= math.isfinite(metrics["loss"])
    norm = trainer.gradient_norm()
    output.norm = norm if output.loss_is_finite else math.nan
    return output

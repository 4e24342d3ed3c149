"""The one loop. It knows no objective by name and no kind of parallelism."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch

from preftune import world
from preftune.config import Config
from preftune.console import log, progress
from preftune.errors import RunError
from preftune.run_folder import RunFolder
from preftune.scoring.device import peak_memory
from preftune.scoring.saving import local_part
from preftune.training.checkpoints import Checkpoint, Checkpoints
from preftune.training.config import seconds
from preftune.training.learner import Learner
from preftune.training.optimizer import rate_at
from preftune.training.plan import FixedBatches, Plan, portion
from preftune.training.stopping import EarlyStop, Interruption

# Called on every process with each line of metrics. Returning True, on any process, ends the run early.
Listener = Callable[[dict[str, Any]], bool | None]

_MOST_SKIPS_IN_A_ROW = 3
# Until a save has been timed, assume a slow disk.
_GUESSED_BYTES_PER_SECOND = 5e7
_EXIT_SECONDS = 3.0


@dataclass
class Position:
    """How far a run has come. A checkpoint holds it."""

    step: int = 0
    tokens: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    validation: dict[str, float] | None = None  # of this very step
    early_stop: str | None = None


@dataclass
class Loop:
    config: Config
    learner: Learner
    plan: Plan
    validation: FixedBatches | None
    folder: RunFolder
    checkpoints: Checkpoints
    interruption: Interruption
    listeners: Sequence[Listener]
    rounding: Callable[[], float]  # the share of the update that the source's dtype would lose

    def __post_init__(self) -> None:
        self.at = Position()
        self._early = EarlyStop(self.config.eval.stop)
        self._saved_step, self._saved_at = 0, time.monotonic()
        size = sum(local_part(tensor).nbytes for tensor in self.learner.tensors().values())
        self._longest = {"step": 0.0, "validation": 0.0, "save": size / _GUESSED_BYTES_PER_SECOND}

    def run(self) -> str | None:
        """Train to the end, or else return why the run was interrupted."""
        at = self.at
        if at.step == 0 and self.validation:
            self._validate()
        with progress("step", self.plan.steps, at.step) as advance:
            while at.step < self.plan.steps and not at.early_stop:
                if reason := self.interruption.reason(self.seconds_to_go_on()):
                    self._save()
                    return reason
                advance(1, self._train())
                if self._validation_due(at.step) or (self.validation and at.early_stop):
                    self._validate()
                if self._checkpoint_due():
                    self._save()
        return None

    def _train(self) -> str:
        """One step. Returns the status to show where the step is logged."""
        at, started = self.at, time.monotonic()
        step = at.step + 1
        batch = self.plan.batch(step)
        # Seeded by the step, so that the random state needs no saving and is the same under any layout.
        torch.manual_seed((self.config.train.seed * 2654435761 + step) % 2**32)
        outcome = self.learner.train(batch, rate_at(self.config.optim, step, self.plan.steps))
        at.step, at.validation = step, None
        at.tokens += round(outcome.metrics.get("tokens", 0))
        at.skipped += bool(outcome.faulty_rows)
        at.skipped_in_a_row = at.skipped_in_a_row + 1 if outcome.faulty_rows else 0
        if self.learner.reference is not None:
            self.learner.reference.after_step(step)

        times, peaks = zip(
            *world.gather((time.monotonic() - started, peak_memory(self.learner.engine.device))), strict=True
        )
        self._longest["step"] = max(self._longest["step"], *times)
        counters = {
            "examples": self.plan.examples_after(step),
            "total_tokens": at.tokens,
            "step_time": max(times),
        }
        if peaks[0] is not None:
            counters["peak_memory"] = max(peaks)
        if outcome.faulty_rows:
            counters["skipped"] = 1
            log.warning(
                f"Step {step} is skipped: the loss or gradient is not finite for {'; '.join(outcome.faulty_rows)}."
            )
        due = step % self.config.log.every == 0 or step == self.plan.steps or bool(outcome.faulty_rows)
        line = self.record("train", outcome.metrics | counters, due)
        if at.skipped_in_a_row >= _MOST_SKIPS_IN_A_ROW:
            raise RunError(
                f"{at.skipped_in_a_row} steps in a row were not finite, so the run stops; none reached the weights. "
                "Check the rows named above, lower optim.lr or widen model.precision, then add --resume."
            )
        return summary(line) + f"  {line.get('tokens', 0) / max(times):.0f} tokens/s" if due else ""

    def _validate(self) -> None:
        assert self.validation is not None
        line = self.record("val", self.learner.validate(self.validation, "validating"))
        self.at.validation = line
        self._longest["validation"] = max(self._longest["validation"], line["time"])
        log.info(f"validation at step {self.at.step}  {summary(line)}")

    def record(self, split: str, metrics: dict[str, Any], due: bool = True) -> dict[str, Any]:
        at = self.at
        line = {
            "step": at.step,
            "split": split,
            "epoch": self.plan.examples_after(at.step) / len(self.plan.corpus),
        }
        line |= {name: value for name, value in metrics.items() if math.isfinite(value)}
        at.early_stop = at.early_stop or self._early.observe(line)
        if due or at.early_stop:
            world.on_main(lambda: self.folder.add_metrics(line))
            asked = [listener(dict(line)) is True for listener in self.listeners]
            if any(world.gather(any(asked))) and split != "test":
                at.early_stop = at.early_stop or "a callback asked for it"
        return line

    def _validation_due(self, step: int) -> bool:
        every, epoch = self.config.eval.every, self.plan.epoch_steps
        interval = max(epoch // 4, 10) if every is None else portion(every, epoch)
        return self.validation is not None and (step % interval == 0 or step == self.plan.steps)

    def _checkpoint_due(self) -> bool:
        at, config = self.at, self.config.checkpoint
        if at.validation is not None and self.checkpoints.is_among_best(at.validation):
            return True
        if isinstance(config.every, str):
            due = any(world.gather(time.monotonic() - self._saved_at >= seconds(config.every)))
        else:
            due = at.step % portion(config.every, self.plan.epoch_steps) == 0
        return config.keep_last > 0 and (due or at.step == self.plan.steps or at.early_stop is not None)

    def seconds_to_go_on(self) -> float:
        """One more step and all that may follow it: a validation, a checkpoint and the model's files."""
        longest = self._longest
        validation = longest["validation"] * self._validation_due(self.at.step + 1)
        return 1.25 * (longest["step"] + validation + 2 * longest["save"]) + _EXIT_SECONDS

    def _save(self) -> None:
        if self._saved_step == self.at.step:
            return
        started = time.monotonic()
        state = asdict(self.at) | {
            "learner": self.learner.state_dict(),
            "best": self._early.best,
            "stale": self._early.stale,
            "rounding": self.rounding(),
        }
        world.on_main(self.folder.sync_metrics)
        self.checkpoints.save(self.at.step, self.learner.tensors(), state)
        self._saved_step, self._saved_at = self.at.step, time.monotonic()
        self._longest["save"] = self._saved_at - started

    def restore(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.load(self.learner.tensors())
        self.learner.load_state_dict(state["learner"])
        self.at = Position(**{name: state[name] for name in asdict(self.at)})
        self._early.best, self._early.stale = state["best"], state["stale"]
        self._saved_step = self.at.step


def summary(line: dict[str, Any]) -> str:
    shown = {
        "loss": "loss {:.4f}",
        "rewards/accuracies": "accuracy {:.2f}",
        "chosen_win": "chosen wins {:.2f}",
    }
    return "  ".join(form.format(line[name]) for name, form in shown.items() if name in line)

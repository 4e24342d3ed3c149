"""The one loop. It knows no objective by name and no kind of parallelism."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch

from preftune.config import Config
from preftune.core import world
from preftune.core.console import log, progress
from preftune.core.errors import RunError
from preftune.core.run_folder import RunFolder
from preftune.scoring.device import peak_memory
from preftune.scoring.saving import local_part
from preftune.training.checkpoints import Checkpoint, Checkpoints
from preftune.training.config import seconds
from preftune.training.learner import Learner
from preftune.training.memory import OutOfMemory
from preftune.training.optimizer import rate_at
from preftune.training.plan import FixedBatches, Plan, portion
from preftune.training.stopping import EarlyStop, Interrupted, Interruption

# Called on every process with each line of metrics. Returning True, on any process, ends the run early.
Listener = Callable[[dict[str, Any]], bool | None]

_MOST_SKIPS_IN_A_ROW = 3
# Until a save has been timed, assume a slow disk, but leave most of a time limit for training.
_GUESSED_BYTES_PER_SECOND = 1e8
_MOST_GUESSED_SHARE = 0.05
_EXIT_SECONDS = 3.0


class _NotFinite(RunError):
    """Raised on every process alike."""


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
    early: EarlyStop
    listeners: Sequence[Listener]
    rounding: Callable[[], float]  # the share of the update that the source's dtype would lose

    def __post_init__(self) -> None:
        self.at = Position()
        self._saved: Position | None = None
        self._saved_at = time.monotonic()
        guess = sum(local_part(tensor).nbytes for tensor in self.learner.tensors().values()) / _GUESSED_BYTES_PER_SECOND
        if self.config.train.max_time is not None:
            guess = min(guess, seconds(self.config.train.max_time) * _MOST_GUESSED_SHARE)
        self._longest = {"step": 0.0, "validation": 0.0, "save": guess}

    def run(self) -> str | None:
        """Train to the end, or else return why the run was interrupted."""
        try:
            self._validate_if_due()
            with progress("step", self.plan.steps, self.at.step) as advance:
                while self.at.step < self.plan.steps and not self.at.early_stop:
                    if self._checkpoint_due():
                        self.save()
                    self.interruption.check(self.seconds_to_go_on())
                    advance(1, self._train())
                    self._validate_if_due()
        except Interrupted as reason:
            self.save()
            return str(reason)
        except RunError as error:
            # The weights are whole. But one process of many that runs out of memory cannot ask the rest to save.
            if isinstance(error, _NotFinite) or (isinstance(error, OutOfMemory) and world.size() == 1):
                self.save()
            raise
        if self._checkpoint_due():
            self.save()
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
        line = self._record("train", outcome.metrics | counters, due)
        if at.skipped_in_a_row >= _MOST_SKIPS_IN_A_ROW:
            raise _NotFinite(
                f"{at.skipped_in_a_row} steps in a row were not finite, so the run stops; none reached the weights. "
                "Lower optim.lr or widen model.precision, and add --resume; or correct those rows for a new run."
            )
        return summary(line) + f"  {line.get('tokens', 0) / max(times):.0f} tokens/s" if due else ""

    def _validate_if_due(self) -> None:
        at = self.at
        if self.validation and at.validation is None and (self._validation_due(at.step) or at.early_stop):
            at.validation = line = self.score("val", self.validation)
            self._longest["validation"] = max(self._longest["validation"], line["time"])

    def score(self, split: str, batches: FixedBatches) -> dict[str, Any]:
        """Record a pass over held-out data. One that is interrupted is done again on resuming."""
        title = "validation" if split == "val" else split
        check = partial(self.interruption.check, 2 * self._longest["save"] + _EXIT_SECONDS)
        line = self._record(split, self.learner.validate(batches, title, check))
        log.info(f"{title} at step {self.at.step}  {summary(line)}")
        return line

    def _record(self, split: str, metrics: dict[str, Any], due: bool = True) -> dict[str, Any]:
        at = self.at
        line = {
            "step": at.step,
            "split": split,
            "epoch": self.plan.examples_after(at.step) / len(self.plan.corpus),
        }
        line |= {name: value for name, value in metrics.items() if math.isfinite(value)}
        at.early_stop = at.early_stop or self.early.observe(line)
        if due or at.early_stop:
            world.on_main(lambda: self.folder.add_metrics(line))
            asked = [_is_true(listener(dict(line))) for listener in self.listeners]
            if any(world.gather(any(asked))) and split != "test":
                at.early_stop = at.early_stop or "a callback asked for it"
        return line

    def _validation_due(self, step: int) -> bool:
        every, epoch = self.config.eval.every, self.plan.epoch_steps
        interval = max(epoch // 4, 10) if every is None else portion(every, epoch)
        return self.validation is not None and (step % interval == 0 or step == self.plan.steps)

    def _checkpoint_due(self) -> bool:
        at, config = self.at, self.config.checkpoint
        if at.step == 0 or self._saved == at:
            return False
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

    def save(self) -> None:
        if self.at.step == 0 or self._saved == self.at:
            return
        started = time.monotonic()
        state = asdict(self.at) | {
            "learner": self.learner.state_dict(),
            "best": self.early.best,
            "stale": self.early.stale,
            "stop_rule": self.early.rule,
            "steps": self.plan.steps,
            "rounding": self.rounding(),
        }
        world.on_main(self.folder.sync_metrics)
        if self._saved is not None and self._saved.step == self.at.step:
            self.checkpoints.amend(self.at.step, state)
        else:
            self.checkpoints.save(self.at.step, self.learner.tensors(), state)
            self._longest["save"] = time.monotonic() - started
        self._saved, self._saved_at = replace(self.at), time.monotonic()

    def restore(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.load(self.learner.tensors())
        self.learner.load_state_dict(state["learner"])
        self.at = Position(**{name: state[name] for name in asdict(self.at)})
        self._saved = replace(self.at)
        if state["stop_rule"] == self.early.rule:
            self.early.best, self.early.stale = state["best"], state["stale"]
        if (state["stop_rule"], state["steps"]) != (self.early.rule, self.plan.steps):
            self.at.early_stop = None


def _is_true(value: Any) -> bool:
    """NumPy's and torch's booleans count. A listener's other results, such as a write's length, do not."""
    return value is True or (str(getattr(value, "dtype", "")).endswith("bool") and bool(value))


def summary(line: dict[str, Any]) -> str:
    shown = {
        "loss": "loss {:.4f}",
        "rewards/accuracies": "accuracy {:.2f}",
        "chosen_win": "chosen wins {:.2f}",
    }
    return "  ".join(form.format(line[name]) for name, form in shown.items() if name in line)

"""The one loop. It knows no objective by name and no kind of parallelism."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, NoReturn

import torch

from preftune.core import world
from preftune.core.console import log, progress
from preftune.core.errors import InputError, RunError
from preftune.core.run_folder import RunFolder
from preftune.core.tensors import to_local
from preftune.core.types import Example
from preftune.models.device import peak_memory
from preftune.run.step import Source, train_step
from preftune.scoring.memory import OutOfMemory
from preftune.trainer import Trainer
from preftune.training.batches import portion
from preftune.training.checkpoints import Checkpoint, Checkpoints
from preftune.training.config import LoopConfig, seconds
from preftune.training.divergence import Condition, NotFinite, weight_condition
from preftune.training.optimizer import lr_at
from preftune.training.stopping import EarlyStop, Interrupted, Interruption

# Called on every process with each line of metrics. Returning True, on any process, ends the run early.
Listener = Callable[[dict[str, Any]], bool | None]
# From a title, and a check that raises if the run is to stop, to the held-out metrics.
Validation = Callable[[str, Callable[[], None]], dict[str, float]]

_MOST_SKIPS_IN_A_ROW = 3
# Until a save has been timed, assume a slow disk, but leave most of a time limit for training.
_GUESSED_BYTES_PER_SECOND = 1e8
_MOST_GUESSED_SHARE = 0.05
_EXIT_SECONDS = 3.0


@dataclass
class LoopState:
    """How far a run has come. A checkpoint holds it."""

    step: int = 0
    tokens: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    validation: dict[str, float] | None = None  # of this very step
    early_stop: str | None = None


@dataclass
class Loop:
    """Steps a Trainer through a run's sources, with validation, logging, checkpoints and early stopping."""

    config: LoopConfig
    trainer: Trainer
    sources: Sequence[Source]  # the main one first
    validation: Validation | None
    folder: RunFolder
    checkpoints: Checkpoints
    interruption: Interruption
    early: EarlyStop
    listeners: Sequence[Listener]
    share_of_peak: Callable[[float], float | None]  # of the device's FLOP/s, at so many tokens a second

    def __post_init__(self) -> None:
        self.state = LoopState()
        self.batches, self._criterion = self.sources[0].batches, self.sources[0].criterion
        self._saved: LoopState | None = None
        self._saved_at = time.monotonic()
        self._tried: tuple[int, Condition] | None = None  # the step of an update, and the weights that it left
        self._sound_batch: Sequence[Example] = []  # the latest that gave an update
        self._position = self.batches.state_dict()  # after the latest step that ended
        guess = sum(to_local(tensor).nbytes for tensor in self.trainer.tensors().values()) / _GUESSED_BYTES_PER_SECOND
        if self.config.train.max_time is not None:
            guess = min(guess, seconds(self.config.train.max_time) * _MOST_GUESSED_SHARE)
        self._longest = {"step": 0.0, "validation": 0.0, "save": guess}

    def run(self) -> str | None:
        """Train to the end, or else return why the run was interrupted."""
        try:
            self._validate_if_due()
            with progress("step", self.batches.steps, self.state.step) as advance:
                while self.state.step < self.batches.steps and not self.state.early_stop:
                    if self._checkpoint_due():
                        self.save()
                    self.interruption.check(self.seconds_to_go_on())
                    advance(1, self._train())
                    self._validate_if_due()
        except Interrupted as reason:
            self.save()
            return str(reason)
        except OutOfMemory:
            # The weights are whole. But a process of a split model that runs out of memory cannot ask the rest to save.
            if self.trainer.engine.can_retry:
                if self._tried is None or self._tried[0] != self._last_update:
                    self._tried = self._last_update, "unknown"  # trying them would take memory too
                self.save()
            raise
        self._refuse_diverged()
        if self._checkpoint_due():
            self.save()
        return None

    @contextmanager
    def keeping_steps(self) -> Iterator[None]:
        """Save a checkpoint if the enclosed work fails. That work must change no weight.

        A judge, a server or an environment may fail in it, on every process.
        """
        try:
            yield
        except (InputError, RunError) as error:
            if self.state.step and not isinstance(error, OutOfMemory):
                self.save()
                log.info(f"The run is saved at step {self.state.step}. Add --resume to go on.")
            raise

    @property
    def _last_update(self) -> int:
        return self.state.step - self.state.skipped_in_a_row

    def _condition(self) -> Condition:
        step = self._last_update
        if self._tried is None or self._tried[0] != step:
            self._tried = (
                step,
                weight_condition(self.trainer.engine, self._criterion.objective.needs, self._sound_batch),
            )
        return self._tried[1]

    def _refuse_diverged(self) -> None:
        if self._condition() == "diverged":
            self._stop_diverged()

    def _stop_diverged(self) -> NoReturn:
        step = self._last_update
        if step == 0:
            raise NotFinite("The starting model has weights that are NaN or infinite. Name another with --model.")
        world.on_main(lambda: self.checkpoints.back_to_healthy(before=step))
        raise NotFinite(
            f"Training diverged: the weights after step {step} give NaN or infinite values, and are not kept. "
            f"The data is not at fault. Lower optim.lr from {self.config.optim.lr:g} and add --resume, "
            f"{world.on_main(self.checkpoints.restart_point)}."
        )

    def _stop_for_rows(self) -> NoReturn:
        self.save()
        fix = "Correct those rows for a new run, or add --resume to go on past them."
        if self._last_update == 0:
            fix = "No step has worked yet, so the starting model or the objective may be at fault, and not those rows."
        if self.trainer.engine.spec.precision.compute == torch.float16:
            fix += " fp16 overflows easily: try model.precision=fp32 with --resume."
        raise NotFinite(
            f"The run stops: the loss or gradient was NaN or infinite for {self.state.skipped_in_a_row} steps in a "
            f"row. Those steps did not change the weights. {fix}"
        )

    def _train(self) -> str:
        """Take one step, and return the status to show where it is logged."""
        state, started = self.state, time.monotonic()
        step = state.step + 1
        with self.keeping_steps():
            batches = [source.criterion.annotated(source.batches.batch(step)) for source in self.sources]
        # Seeded by the step, so that the random state needs no saving and is the same however the model is split.
        torch.manual_seed((self.config.train.seed * 2654435761 + step) % 2**32)
        lr = lr_at(self.config.optim, step, self.batches.steps)
        losses = [(source, source.criterion.loss(own)) for source, own in zip(self.sources, batches, strict=True)]
        output = train_step(self.trainer, losses, lr, partial(self._prepare, step + 1), self._is_healthy)
        if output.skipped and not output.faulty_rows:
            self._stop_diverged()
        state.step, state.validation, self._position = step, None, self.batches.state_dict()
        self._sound_batch = self._sound_batch if output.skipped or not batches[0] else batches[0]
        state.tokens += round(output.metrics.get("tokens", 0))
        state.skipped += output.skipped
        state.skipped_in_a_row = state.skipped_in_a_row + 1 if output.skipped else 0
        self.trainer.frozen.after_step(step)

        own = time.monotonic() - started, peak_memory(self.trainer.engine.device), output.tokens_computed
        times, peaks, computed = zip(*world.all_gather(own), strict=True)
        self._longest["step"] = max(self._longest["step"], *times)
        counters = {
            "examples": self.batches.examples_after(step),
            "total_tokens": state.tokens,
            "tokens_computed": sum(computed),
            "step_time": max(times),
        }
        if peaks[0] is not None:
            counters["peak_memory"] = max(peaks)
        if output.skipped:
            counters["skipped"] = 1
            log.warning(
                f"Step {step} is skipped: the loss or gradient is NaN or infinite for {'; '.join(output.faulty_rows)}."
            )
        due = step % self.config.log.every == 0 or step == self.batches.steps or output.skipped
        due |= step == 1 and bool(self.batches.metrics)  # a judge that tells no answers apart should show at once
        line = self._record("train", self.batches.metrics | output.metrics | counters, due)
        if state.skipped_in_a_row >= _MOST_SKIPS_IN_A_ROW:
            self._stop_for_rows()
        speed = sum(computed) / max(times)
        share = self.share_of_peak(speed)
        return (
            f"{summary(line)}  {speed:,.0f} tokens/s{'' if share is None else f', {share:.0%} of peak'}" if due else ""
        )

    def _prepare(self, step: int) -> None:
        self._criterion.prepare(self.batches.upcoming(step))

    def _is_healthy(self) -> bool:
        return self._condition() == "healthy"

    def _validate_if_due(self) -> None:
        state = self.state
        if self.validation and state.validation is None and (self._validation_due(state.step) or state.early_stop):
            state.validation = line = self.score("val", self.validation)
            self._longest["validation"] = max(self._longest["validation"], line["time"])

    def score(self, split: str, validation: Validation) -> dict[str, Any]:
        """Record a pass over held-out data. One that is interrupted is done again on resuming."""
        title = "validation" if split == "val" else split
        check = partial(self.interruption.check, self.seconds_to_save())
        with self.keeping_steps():
            metrics = validation(title, check)
        line = self._record(split, metrics)
        log.info(f"{title} at step {self.state.step}  {summary(line)}")
        return line

    def _record(self, split: str, metrics: dict[str, Any], due: bool = True) -> dict[str, Any]:
        state = self.state
        line = {
            "step": state.step,
            "split": split,
            "epoch": self.batches.examples_after(state.step) / len(self.batches.corpus),
        }
        line |= {name: value for name, value in metrics.items() if math.isfinite(value)}
        state.early_stop = state.early_stop or self.early.observe(line)
        if due or state.early_stop:
            world.on_main(lambda: self.folder.add_metrics(line))
            asked = [_is_true(listener(dict(line))) for listener in self.listeners]
            if any(world.all_gather(any(asked))) and split != "test":
                state.early_stop = state.early_stop or "a callback asked for it"
        return line

    def _validation_due(self, step: int) -> bool:
        every, epoch = self.config.eval.every, self.batches.epoch_steps
        interval = max(epoch // 4, 10) if every is None else portion(every, epoch)
        return self.validation is not None and (step % interval == 0 or step == self.batches.steps)

    def _checkpoint_due(self) -> bool:
        state, config = self.state, self.config.checkpoint
        if state.step == 0 or self._saved == state:
            return False
        if state.validation is not None and self.checkpoints.is_among_best(state.validation):
            return True
        if isinstance(config.every, str):
            due = any(world.all_gather(time.monotonic() - self._saved_at >= seconds(config.every)))
        else:
            due = state.step % portion(config.every, self.batches.epoch_steps) == 0
        return config.keep_last > 0 and (due or state.step == self.batches.steps or state.early_stop is not None)

    def seconds_to_save(self) -> float:
        """Return the time to keep for a checkpoint, the model's files and exiting."""
        return 2 * self._longest["save"] + _EXIT_SECONDS

    def seconds_to_go_on(self) -> float:
        """Return the time for one more step, and a validation, a checkpoint and the model's files after it."""
        longest = self._longest
        validation = longest["validation"] * self._validation_due(self.state.step + 1)
        return 1.25 * (longest["step"] + validation + 2 * longest["save"]) + _EXIT_SECONDS

    def save(self) -> None:
        """Write a checkpoint of this step, unless there is one. Weights that have diverged raise NotFinite."""
        if self.state.step == 0 or self._saved == self.state:
            return
        started = time.monotonic()
        self._refuse_diverged()
        saved = asdict(self.state) | {
            "condition": self._condition(),
            "learner": self.trainer.state_dict() | self._objective_states(),
            "position": self._position,
            "best": self.early.best,
            "stale": self.early.stale,
            "stop_rule": self.early.rule,
            "steps": self.batches.steps,
        }
        world.on_main(self.folder.sync_metrics)
        if self._saved is not None and self._saved.step == self.state.step:
            self.checkpoints.amend(self.state.step, saved)
        else:
            self.checkpoints.save(self.state.step, self.trainer.tensors(), saved)
            self._longest["save"] = time.monotonic() - started
        self._saved, self._saved_at = replace(self.state), time.monotonic()

    def _objective_states(self) -> dict[str, Any]:
        return {_state_key(source): source.criterion.objective.state_dict() for source in self.sources}

    def restore(self, checkpoint: Checkpoint) -> None:
        """Restore the Trainer, the objectives, the position in the data and early stopping from a checkpoint."""
        saved = self.trainer.restore(checkpoint)
        for source in self.sources:
            source.criterion.objective.load_state_dict(saved["learner"][_state_key(source)])
        self.state = LoopState(**{name: saved[name] for name in asdict(self.state)})
        self._saved, self._position = replace(self.state), saved.get("position", {})
        self.batches.load_state_dict(self._position, self.state.step)
        if saved.get("condition", "unknown") != "unknown":
            self._tried = self._last_update, saved["condition"]
        else:
            self._sound_batch = self.batches.upcoming(self._last_update) if self._last_update else []
        if saved["stop_rule"] == self.early.rule:
            self.early.best, self.early.stale = saved["best"], saved["stale"]
        if (saved["stop_rule"], saved["steps"]) != (self.early.rule, self.batches.steps):
            self.state.early_stop = None


def _state_key(source: Source) -> str:
    return f"mix/{source.name}" if source.name else "objective"


def _is_true(value: Any) -> bool:
    """Return whether a callback's result is a true Python, NumPy or torch boolean. A number does not count."""
    return value is True or (str(getattr(value, "dtype", "")).endswith("bool") and bool(value))


def summary(line: dict[str, Any]) -> str:
    """Return the main metrics of a line, as the console shows them."""
    shown = {
        "loss": "loss {:.4f}",
        "divergence": "divergence {:.4f}",
        "reward": "reward {:.3f}",
        "entropy": "entropy {:.2f}",
        "completions/mean_length": "length {:.0f}",
        "frac_reward_zero_std": "tied {:.0%}",
        "completions/clipped_ratio": "unfinished {:.0%}",
        "rewards/accuracies": "reward accuracy {:.2f}",
        "chosen_win": "chosen token wins {:.2f}",
    }
    parts = [(name.split("/")[1], value) for name, value in line.items() if re.fullmatch(r"rewards/[^/]+/mean", name)]
    said = [form.format(line[name]) for name, form in shown.items() if name in line]
    said += [f"{name} {value:.3f}" for name, value in parts if len(parts) > 1]
    mixed = [(name.split("/")[1], value) for name, value in line.items() if re.fullmatch(r"mix/[^/]+/loss", name)]
    return "  ".join(said + [f"{name} loss {value:.4f}" for name, value in mixed])

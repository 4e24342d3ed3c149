"""TensorBoard, Weights & Biases and MLflow. A resumed run continues the same tracker run, and repeats no step."""

from __future__ import annotations

import importlib.util
import json
import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from preftune.core.console import log
from preftune.core.errors import InputError, first_line


class _Tracker(Protocol):
    run_id: str

    def __init__(self, folder: Path, settings: dict[str, Any], run_id: str | None, next_step: int) -> None: ...
    def log(self, step: int, values: dict[str, float]) -> None: ...
    def log_table(self, step: int, rows: list[dict[str, Any]]) -> None: ...
    def close(self, status: str) -> None: ...


class _TensorBoard:
    def __init__(self, folder: Path, settings: dict[str, Any], run_id: str | None, next_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.run_id = "tensorboard"
        self._writer = SummaryWriter(str(folder / self.run_id), purge_step=next_step if run_id else None)

    def log(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def log_table(self, step: int, rows: list[dict[str, Any]]) -> None:
        """Log the rows as text. They are indented, so that TensorBoard does not read them as Markdown."""
        self._writer.add_text("samples", "".join(f"    {json.dumps(row)}\n" for row in rows), step)

    def close(self, status: str) -> None:
        self._writer.close()


class _WandB:
    def __init__(self, folder: Path, settings: dict[str, Any], run_id: str | None, next_step: int) -> None:
        import wandb

        self.run_id = run_id or uuid.uuid4().hex[:12]
        self._run = wandb.init(
            id=self.run_id,
            resume="allow",
            dir=folder,
            project=os.environ.get("WANDB_PROJECT", "preftune"),
            name=os.environ.get("WANDB_NAME", folder.name),
            reinit="create_new",
        )
        self._run.config.update(settings, allow_val_change=True)
        # Its own counter advances with every line, and a step can have several.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log({"step": step, **values})

    def log_table(self, step: int, rows: list[dict[str, Any]]) -> None:
        import wandb

        self._run.log({"step": step, "samples": wandb.Table(list(rows[0]), [list(row.values()) for row in rows])})

    def close(self, status: str) -> None:
        self._run.finish(exit_code=int(status == "failed"))


class _MLflow:
    def __init__(self, folder: Path, settings: dict[str, Any], run_id: str | None, next_step: int) -> None:
        import mlflow

        self._mlflow = mlflow
        if run_id is None and not {"MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID"} & os.environ.keys():
            mlflow.set_experiment("preftune")
        run = mlflow.start_run(run_id, run_name=None if run_id else folder.name, nested=bool(mlflow.active_run()))
        self.run_id = run.info.run_id
        if run_id is None:  # parameters cannot be changed once logged
            sections = {name: values for name, values in settings.items() if isinstance(values, dict)}
            flat = {f"{name}.{key}": value for name, values in sections.items() for key, value in values.items()}
            mlflow.log_params({key: value for key, value in flat.items() if value is not None})

    def log(self, step: int, values: dict[str, float]) -> None:
        self._mlflow.log_metrics(values, step, run_id=self.run_id)

    def log_table(self, step: int, rows: list[dict[str, Any]]) -> None:
        self._mlflow.log_dict({"samples": rows}, f"samples/step-{step}.json", run_id=self.run_id)

    def close(self, status: str) -> None:
        self._mlflow.end_run({"finished": "FINISHED", "failed": "FAILED"}.get(status, "KILLED"))


_TRACKERS: dict[str, type[_Tracker]] = {"tensorboard": _TensorBoard, "wandb": _WandB, "mlflow": _MLflow}
_REWINDS = "tensorboard"  # it alone can drop the steps after a checkpoint


def rewindable(run_ids: Mapping[str, str]) -> dict[str, str]:
    """Return the tracker runs that can overwrite steps that are done again. The other trackers get a new run."""
    for name in run_ids.keys() - {_REWINDS}:
        log.info(f"{name} cannot take back the steps that are now done differently, so it gets a new run.")
    return {name: run_id for name, run_id in run_ids.items() if name == _REWINDS}


def check_trackers(names: Sequence[str]) -> None:
    """Raise `InputError` if a tracker's package is not installed."""
    for name in names:
        if importlib.util.find_spec(name) is None:
            raise InputError(f"log.trackers: {name} is not installed. Install preftune with its {name} extra.")


class Trackers:
    """Sends metrics to the trackers. One that fails is dropped with a warning, since `metrics.jsonl` has everything."""

    def __init__(
        self,
        names: Sequence[str],
        folder: Path,
        settings: dict[str, Any],
        run_ids: Mapping[str, str],
        next_step: int,
        sent: Mapping[str, int],
    ) -> None:
        """Open the trackers. `sent` is the last step of each split that the runs in `run_ids` already have."""
        self._sent = {name: dict(sent) for name in run_ids}
        if _REWINDS in self._sent:
            self._sent[_REWINDS] = {split: min(step, next_step - 1) for split, step in sent.items()}
        self._open: dict[str, _Tracker] = {}
        for name in dict.fromkeys(names):
            if tracker := self._guarded(name, _TRACKERS[name], folder, settings, run_ids.get(name), next_step):
                self._open[name] = tracker
        self.run_ids = {**run_ids, **{name: tracker.run_id for name, tracker in self._open.items()}}

    def log(self, line: Mapping[str, Any]) -> None:
        """Send a line of metrics to each tracker that does not have it yet."""
        values = {f"{line['split']}/{key}": value for key, value in line.items() if key not in ("step", "split")}
        for name, tracker in list(self._open.items()):
            if line["step"] > self._sent.get(name, {}).get(line["split"], -1):
                self._guarded(name, tracker.log, line["step"], values)

    def log_table(self, step: int, rows: list[dict[str, Any]]) -> None:
        """Send a step's sampled answers to each tracker that does not have them yet."""
        for name, tracker in list(self._open.items()):
            if step > self._sent.get(name, {}).get("train", -1):
                self._guarded(name, tracker.log_table, step, rows)

    def close(self, status: str) -> None:
        """End each tracker's run with this status."""
        for name, tracker in list(self._open.items()):
            self._guarded(name, tracker.close, status)

    def _guarded(self, name: str, call: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return call(*arguments)
        except Exception as error:
            log.warning(f"The {name} tracker failed, and training goes on without it: {first_line(error)}")
            self._open.pop(name, None)
            return None

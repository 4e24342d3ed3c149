"""Against the real libraries, offline."""

import json

import pytest
from runs import Crash, column, crash_at

from preftune.training import trackers


@pytest.fixture
def resumed(train):
    def run(tracker):
        pytest.importorskip(tracker)
        settings = {"log": {"trackers": tracker}, "train": {"max_steps": 4}, "checkpoint": {"every": 2}}
        with pytest.raises(Crash):
            train(callbacks=[crash_at(3)], **settings)
        run = train(resume=True, **settings)
        return run, json.loads((run.path / "run.json").read_text())["trackers"][tracker]

    return run


def test_tensorboard_shows_each_step_once(resumed):
    run, _ = resumed("tensorboard")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.step for event in events] == [1, 2, 3, 4]
    assert [event.value for event in events] == pytest.approx(column(run, "loss"))


def test_mlflow_continues_one_run(resumed, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(tmp_path)
    run, run_id = resumed("mlflow")
    import mlflow

    client = mlflow.MlflowClient()
    (only,) = client.search_runs([client.get_experiment_by_name("preftune").experiment_id])
    assert (only.info.run_id, only.info.status, only.data.params["objective.name"]) == (run_id, "FINISHED", "dpo")
    history = [(point.step, point.value) for point in client.get_metric_history(run_id, "train/loss")]
    assert sorted(history) == list(enumerate(column(run, "loss"), 1))


def test_wandb_continues_under_one_id(resumed, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    run, run_id = resumed("wandb")
    pytest.importorskip("wandb").teardown()
    files = sorted((run.path / "wandb").glob("offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{run_id}.wandb"}
    sent = b"".join(file.read_bytes() for file in files)
    counts = [sent.count(repr(norm).encode()) for norm in column(run, "grad_norm")]
    assert counts[0] > 0
    assert counts == counts[:1] * 4


def test_steps_that_are_done_differently_go_to_a_new_tracker_run(train, monkeypatch):
    sent = {}

    class Recording:
        def __init__(self, folder, settings, run_id, next_step):
            self.run_id = run_id or f"run {len(sent)}"

        def log(self, step, values):
            sent.setdefault(self.run_id, []).append(step)

        def close(self, status):
            pass

    pytest.importorskip("mlflow")
    monkeypatch.setitem(trackers._TRACKERS, "mlflow", Recording)
    settings = {"log": {"trackers": "mlflow"}, "train": {"max_steps": 6}, "checkpoint": {"every": 3}, "resume": True}
    for step in (5, 4, 5):
        with pytest.raises(Crash):
            train(callbacks=[crash_at(step)], **settings)
    train(optim={"lr": 1e-4}, **settings)
    assert sent == {"run 0": [1, 2, 3, 4, 5], "run 1": [4, 5, 6]}


def test_a_failing_tracker_does_not_stop_training(train, monkeypatch, caplog, expect_fallback):
    expect_fallback("no tracker")
    pytest.importorskip("tensorboard")

    def fail(*arguments):
        raise ConnectionError("gone")

    monkeypatch.setattr("torch.utils.tensorboard.SummaryWriter.add_scalar", fail)
    assert column(train(log={"trackers": ["tensorboard"]}), "step") == [1, 2, 3]
    assert caplog.text.count("tensorboard tracker failed") == 1

import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
import tiny
import torch
from forks import Fork, finish
from runs import (
    Crash,
    assert_identical,
    assert_same_weights,
    column,
    crash_at,
    saved_steps,
    weights_in,
)

import preftune
from preftune.core.run_folder import RunFolder
from preftune.objectives import PairObjective
from preftune.training import stopping

SIX_STEPS = {"train": {"epochs": 2}, "checkpoint": {"every": 2}}
VARIANTS = {
    "dpo": {"eval": {"holdout": 0.1, "every": 1}},
    "kto with lora": {"objective": "kto", "lora": {"rank": 2}},
    "live": {"reference": {"mode": "live"}},
    "moving": {"reference": {"sync_every": 1}},
    "sgd": {"optim": {"name": "sgd", "lr": 0.1}},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_crashed_run_resumes_exactly_even_without_its_cache(train, own_cache, variant):
    settings = SIX_STEPS | VARIANTS[variant]
    expected = train("unbroken", **settings)
    with pytest.raises(Crash):
        train(callbacks=[crash_at(3)], resume=True, **settings)
    shutil.rmtree(own_cache)
    steps = []
    assert_identical(train(resume=True, callbacks=[lambda line: steps.append(line["step"])], **settings), expected)
    assert steps[0] == 3


class Growing(PairObjective):
    """An objective with state and chance: its loss grows with each batch that it has seen."""

    _batches: int = 0

    def begin(self, batch, probed):
        self._batches += 1
        return super().begin(batch, probed)

    def loss(self, chosen, rejected):
        return (self._batches + torch.rand(())) * (rejected.logratio - chosen.logratio).sigmoid()

    def state_dict(self):
        return {"batches": self._batches}

    def load_state_dict(self, state):
        self._batches = state["batches"]


def test_the_state_of_an_objective_and_of_the_stopping_rule_is_resumed(train):
    stop = {"metric": "rewards/chosen", "goal": "min", "patience": 4}
    settings = SIX_STEPS | {"objective": Growing, "eval": {"stop": stop}}
    expected = train("unbroken", **settings)
    assert column(expected, "step") == [1, 2, 3, 4, 5]
    with pytest.raises(Crash):
        train(callbacks=[crash_at(3)], **settings)
    assert_identical(train(resume=True, **settings), expected)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_saves_and_stops(train, number):
    before = signal.getsignal(number)
    run = train(callbacks=[lambda line: os.kill(os.getpid(), number) if line["step"] == 2 else None])
    assert (run.status, saved_steps(run.path), column(run, "step")) == ("stopped", [2], [1, 2])
    assert signal.getsignal(number) == before
    assert_identical(train(resume=True), train("unbroken"))


def test_the_time_limit_leaves_room_for_another_step(train, monkeypatch):
    from preftune.run import loop

    ahead, clock, step = [0], time.monotonic, loop.train_step

    def slow_step(*arguments):
        ahead[0] += 1000
        return step(*arguments)

    monkeypatch.setattr(stopping.time, "monotonic", lambda: clock() + ahead[0])
    monkeypatch.setattr(loop, "train_step", slow_step)
    run = train(train={"epochs": 3, "max_time": "1h"}, checkpoint={"every": "25m"})
    assert (run.status, saved_steps(run.path), ahead) == ("stopped", [2, 3], [3000])
    assert weights_in(run.model_path)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"objective": {"beta": 0.2}}, "objective.beta was 0.1 and is now 0.2"),
        ({"objective": "ipo"}, 'objective.name was "dpo" and is now "ipo"'),
        ({"data": tiny.pairs(10, seed=1)}, "the training examples"),
        ({"train": {"batch_size": 5}}, "train.batch_size was 4 and is now 5"),
        ({"lora": {"rank": 2}}, "lora.rank was null"),
        ({"train": {"max_steps": 2}}, "past the 2"),
    ],
)
def test_a_changed_run_is_refused_and_left_alone(train, change, named):
    run = train()
    before = {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}
    with pytest.raises(preftune.InputError, match=named):
        train(resume=True, **change)
    assert {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()} == before


def test_a_model_may_move_but_not_change(train, tmp_path):
    train(model=tiny.saved_model(tmp_path / "first"))
    assert train(model=tiny.saved_model(tmp_path / "moved"), resume=True, train={"epochs": 2}).status == "finished"
    with pytest.raises(preftune.InputError, match="the model's weights"):
        train(model=tiny.saved_model(tmp_path / "moved", seed=1), resume=True)


def test_a_signal_does_not_wait_for_a_validation_which_is_done_on_resuming(train, tmp_path, monkeypatch):
    settings = {"eval": {"holdout": 0.1, "every": 1}, "checkpoint": {"keep_best": 1}}
    run = train(callbacks=[lambda line: os.kill(os.getpid(), signal.SIGTERM) if line["step"] else None], **settings)
    assert (column(run, "step", "val"), saved_steps(run.path)) == ([0], [1])
    monkeypatch.chdir(run.path)
    assert_identical(preftune.train("config.yaml", resume=True), train("unbroken", **settings))
    assert run.status == "finished"


def test_another_stopping_rule_starts_afresh(train):
    settings = {"train": {"epochs": 2}, "resume": True}
    assert column(train(eval={"stop": {"threshold": 0.69}}, **settings), "step") == [1, 2, 3]
    resumed = train(eval={"stop": {"metric": "rewards/margins", "patience": 3}}, **settings)
    assert column(resumed, "step") == [1, 2, 3, 4, 5, 6]


def test_a_finished_run_can_grow_and_otherwise_stays(train):
    constant = {"optim": {"schedule": "constant"}, "resume": True}
    first = train(**constant).metrics
    assert train(**constant).metrics == first
    assert_identical(train(train={"epochs": 2}, **constant), train("long", train={"epochs": 2}, **constant))


def test_a_folder_in_use_is_refused(train, tmp_path):
    holder = RunFolder(tmp_path / "run")
    holder.lock()
    with pytest.raises(preftune.InputError, match="Another run is using"):
        train(resume=True)
    holder.unlock()
    assert train().status == "finished"


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[-5] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("pattern", ["*.safetensors", "checkpoint.json"])
@pytest.mark.parametrize("harm", [flip_a_bit, Path.unlink, lambda file: os.truncate(file, 40)])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(
    train, tmp_path, caplog, pattern, harm, expect_fallback
):
    expect_fallback("older checkpoint")
    with pytest.raises(Crash):
        train(callbacks=[crash_at(5)], **SIX_STEPS)
    harm(next((tmp_path / "run/checkpoints/step-4").glob(pattern)))
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "spl')
    assert_identical(train(resume=True, **SIX_STEPS), train("unbroken", **SIX_STEPS))
    assert "step-4 is damaged" in caplog.text
    assert f"Resuming from {tmp_path}/run/checkpoints/step-2" in caplog.text


@pytest.mark.parametrize("variant", ["dpo", "kto"])
def test_killed_at_random_moments_it_ends_bit_identical(tmp_path, variant):
    """Set PREFTUNE_KILLS=20 for the long form."""
    kills, rng = int(os.environ.get("PREFTUNE_KILLS", 6)), random.Random(0)
    tiny.write_rows(tmp_path / "pairs.jsonl", tiny.pairs(6))
    tiny.saved_model(tmp_path / "model")

    def attempt(name, status, *kill, index=0):
        log = tmp_path / "attempt.log"
        fork = Fork("training.kill_and_resume", [tmp_path, name, variant, 2 * kills + 4, *kill], log, index)
        assert finish([fork]) == [status], (kill, log.read_text()[-3000:])

    attempt("unbroken", 0)
    timed = ["around a save", "around a commit", "in a step"]
    middle = ["in a save", *rng.choices(["in a save", *timed], k=kills - 4)]
    for index, moment in enumerate(["while starting", "while scoring the reference", *middle, "while finishing"]):
        fixed = {"while starting": 0, "while scoring the reference": 1, "while finishing": 0}
        calls, delay = fixed.get(moment, rng.randint(1, 2)), (moment in timed) * rng.uniform(0, 0.01)
        attempt("killed", -signal.SIGKILL, moment, calls, delay, index=index)
    attempt("killed", 0)
    assert_identical(preftune.Run(tmp_path / "killed"), preftune.Run(tmp_path / "unbroken"))


@pytest.mark.parametrize("kind", ["full", "lora"])
def test_a_run_folder_of_format_1_resumes_and_exports(tmp_path, monkeypatch, kind):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format-1", tmp_path / "old")
    monkeypatch.chdir(tmp_path / "old")
    exported = preftune.export(kind, out="exported")
    assert_same_weights(exported, Path(kind, "model"))
    resumed = preftune.train(f"{kind}/config.yaml", resume=True)
    assert column(resumed, "step") == [1, 2, 3, 4]
    tiny.assert_close_tensors(weights_in(resumed.model_path), weights_in(Path(f"{kind}-finished")))


def test_a_live_lora_run_resumes_at_an_epochs_end_past_a_half_written_checkpoint(train, tmp_path, caplog):
    settings = {"lora": {"rank": 2}, "reference": {"mode": "live"}, "train": {"epochs": 2}, "checkpoint": {"every": 3}}
    with pytest.raises(Crash):
        train(callbacks=[crash_at(4)], **settings)
    checkpoints = tmp_path / "run" / "checkpoints"
    (shutil.copytree(checkpoints / "step-3", checkpoints / ".step-6.partial") / "checkpoint.json").unlink()
    resumed = train(resume=True, **settings)
    assert ".step-6.partial, a checkpoint that was never finished" in caplog.text
    assert f"Resuming from {checkpoints / 'step-3'}" in caplog.text
    assert_identical(resumed, train("unbroken", **settings))

import json

import numpy as np
import pytest
import tiny
from runs import column, saved_steps

HELD_OUT = tiny.pairs(5, seed=9)


@pytest.fixture
def held_out(tmp_path):
    return tiny.write_rows(tmp_path / "held-out.jsonl", HELD_OUT)


@pytest.fixture
def flipped(tmp_path):
    rows = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in tiny.pairs(10)]
    return tiny.write_rows(tmp_path / "flipped.jsonl", rows)


@pytest.mark.parametrize(("every", "steps"), [(2, [0, 2, 4, 6, 7]), (1.0, [0, 3, 6, 7]), (None, [0, 7])])
def test_it_runs_first_at_intervals_and_last(train, held_out, every, steps):
    run = train(train={"max_steps": 7}, eval={"data": held_out, "every": every, "test_data": held_out})
    assert column(run, "step", "val") == steps
    assert column(run, "step", "test") == [7]
    assert column(run, "loss", "test") == column(run, "loss", "val")[-1:]


def test_means_are_weighted_by_example(train, tiny_model, held_out):
    run = train(eval={"data": held_out})  # batches of 4 and 1
    settings = {"data": held_out, "reference": {"path": tiny_model}, "train": {"batch_size": 5}}
    at_once = train("at-once", model=run.model_path, **settings)
    for name in ("loss", "rewards/margins", "rewards/std", "logps/accuracies", "tokens"):
        assert column(run, name, "val")[-1] == pytest.approx(column(at_once, name)[0], rel=1e-4)


def test_a_limit_takes_the_first_batches(train, held_out):
    run = train(train={"shuffle": "none"}, eval={"data": held_out, "limit": 1})
    words = sum(len(row[side].split()) + 1 for row in HELD_OUT[:4] for side in ("chosen", "rejected"))
    assert column(run, "tokens", "val") == [words, words]


def test_a_holdout_leaves_the_training_data(train):
    run = train(eval={"holdout": 0.2})
    counts = json.loads((run.path / "run.json").read_text())["counts"]
    assert (counts["train"]["examples"], counts["val"]["examples"]) == (8, 2)
    assert column(run, "examples") == [4, 8]


def test_patience_stops_a_run_that_gets_worse_and_the_best_checkpoint_stays(train, flipped):
    settings = {"train": {"epochs": 5}, "checkpoint": {"every": 1, "keep_last": 1, "keep_best": 1}}
    run = train(eval={"data": flipped, "every": 1, "stop": {"patience": 3}}, **settings)
    assert column(run, "step") == [1, 2, 3]
    assert saved_steps(run.path) == [1, 3]
    assert run.status == "finished"
    resumed = train(eval={"data": flipped, "every": 1, "stop": {"patience": 3}}, resume=True, **settings)
    assert column(resumed, "step") == [1, 2, 3]


def test_a_threshold_on_a_training_metric(train):
    run = train(train={"epochs": 9}, eval={"stop": {"metric": "rewards/margins", "threshold": 0.2}})
    margins = column(run, "rewards/margins")
    assert max(margins[:-1]) < 0.2 <= margins[-1]


def test_a_callback_sees_every_line_and_may_end_the_run(train, held_out):
    seen = []
    run = train(eval={"data": held_out}, callbacks=[seen.append, lambda line: np.int64(line["step"]) == 2])
    assert seen == run.metrics
    assert [(line["split"], line["step"]) for line in seen] == [("val", 0), ("train", 1), ("train", 2), ("val", 2)]

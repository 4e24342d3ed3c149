"""Reading and comparing what runs leave behind."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

SGD = {"name": "sgd", "lr": 0.05, "schedule": "constant", "clip": 0}
MEASURED = ("step_time", "time", "peak_memory", "tokens_computed")


def column(run, name, split="train"):
    return [line[name] for line in run.metrics if line["split"] == split]


def weights_in(folder):
    weights = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
    assert weights, f"{folder} holds no weights"
    return weights


def assert_identical(run, expected):
    """Every line of metrics and every weight, bit for bit."""

    def computed(lines):
        return [{key: value for key, value in line.items() if key not in MEASURED} for line in lines]

    assert expected.metrics
    assert computed(run.metrics) == computed(expected.metrics)
    assert_same_weights(run.model_path, expected.model_path)


def assert_same_weights(folder, expected_folder):
    found, expected = weights_in(folder), weights_in(expected_folder)
    assert found.keys() == expected.keys()
    assert [name for name in found if not torch.equal(found[name], expected[name])] == []


def assert_same_curve(run, expected):
    assert column(expected, "step")
    for name in ("loss", "grad_norm"):
        assert column(run, name) == pytest.approx(column(expected, name), rel=1e-4)


def saved_steps(run_folder):
    return sorted(int(path.name[5:]) for path in (run_folder / "checkpoints").glob("step-*[0-9]"))


class Crash(Exception):
    pass


def crash_at(step):
    def callback(line):
        if line["step"] == step:
            raise Crash

    return callback


def update(run, model):
    start = weights_in(Path(model))
    return {name: weight - start[name] for name, weight in weights_in(run.model_path).items()}

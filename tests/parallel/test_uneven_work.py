"""Two processes whose shares of a batch differ in length, class or experts, against one."""

import json

import pytest
import tiny
from data_helpers import id_pair
from parallel.launch import Launch
from runs import SGD, assert_same_curve, column, update
from scored import with_log_ratios
from transformers import AutoModelForCausalLM

import preftune


def two_process_settings(root, model):
    loaded = AutoModelForCausalLM.from_pretrained(model)
    lengths = [(2, 40), (40, 3), (7, 2), (19, 11), (3, 25)]
    uneven = [id_pair([row, 50], range(c), range(1, r + 1)) for row, (c, r) in enumerate(lengths)]
    held_out = [with_log_ratios(loaded, [row, 50], *((3, 1) if row < 3 else (1, 3))) for row in range(5)]
    # The first batch has one desirable row, so one process sees none. The last batch has one row.
    votes = [tiny.labelled(f"w{row}", "good " * 30 if row == 0 else f"bad w{row}", row == 0) for row in range(5)]
    # Two tokens, each sent to two of the 16 experts, on each process.
    short = [id_pair([row, 50], [1], [2]) for row in range(2)]
    rows = {"uneven": uneven, "held_out": held_out, "votes": votes, "short": short}
    files = {name: tiny.write_rows(root / f"{name}.jsonl", content) for name, content in rows.items()}
    cases = {
        "uneven": {"objective": {"sft_weight": 0.5}, "train": {"batch_size": 5, "epochs": 2}},
        "held_out": {"reference": {"mode": "data"}, "eval": {"data": files["held_out"], "samples": 0}},
        "votes": {"objective": "kto", "train": {"batch_size": 4, "pack_tokens": 1, "shuffle": "none"}},
        "short": {"model": tiny.saved_model(root / "experts", "mixtral", num_local_experts=16), "train": {"epochs": 2}},
    }
    common = {"model": model, "optim": SGD, "checkpoint": {"keep_last": 0}}
    return {name: common | {"data": files[name]} | settings for name, settings in cases.items()}


@pytest.fixture(scope="module")
def on_two_processes(tiny_model, tmp_path_factory):
    """A function from a case's name to its settings and its run."""
    root = tmp_path_factory.mktemp("two")
    settings = two_process_settings(root, tiny_model)
    jobs = {name: ("train", case | {"out": root / name, "parallel": {"shard": 2}}) for name, case in settings.items()}
    launch = Launch(2, jobs, root / "launch")

    def result(name):
        assert launch.results(name) == [{}, {}]
        assert json.loads((root / name / "run.json").read_text())["processes"] == 2
        return settings[name], preftune.Run(root / name)

    return result


def test_one_pack_five_packs_and_two_processes_make_the_same_sgd_update(on_two_processes, tiny_model, tmp_path):
    settings, on_two = on_two_processes("uneven")
    whole, apart = (
        preftune.train(**settings | {"train": settings["train"] | {"pack_tokens": size}}, out=tmp_path / str(size))
        for size in (1000, 1)
    )
    for run in (apart, on_two):
        assert_same_curve(run, whole)
        tiny.assert_close_tensors(update(run, tiny_model), update(whole, tiny_model), 1e-3)


def test_three_right_of_five_on_two_processes_is_three_fifths(on_two_processes):
    _, run = on_two_processes("held_out")
    first = tiny.read_metrics(run.path, "val")[0]
    names = ("rewards/accuracies", "rewards/chosen", "rewards/rejected", "tokens")
    assert [first[name] for name in names] == pytest.approx([0.6, 0.22, 0.18, 10], abs=1e-5)


@pytest.mark.parametrize("case", ["votes", "short"], ids=["a class on one process", "idle experts"])
def test_processes_with_unlike_work_equal_one_process(on_two_processes, tmp_path, case):
    settings, run = on_two_processes(case)
    expected = preftune.train(**settings, out=tmp_path / "one")
    assert column(run, "step") == [1, 2]
    assert_same_curve(run, expected)
    tiny.assert_close_tensors(update(run, settings["model"]), update(expected, settings["model"]), 1e-3)

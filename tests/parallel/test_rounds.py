"""`rounds`, `sample`, the checks and the verdict's samples in two processes, against one."""

import json

import pytest
import tiny
from evaluation.cases import result_of
from online import PROMPTS
from parallel.launch import Launch
from runs import SGD, weights_in
from servers import TinyVllm

import preftune
from preftune.sampling import local

ROUNDS = {
    "replicated": ("rounds", {"replicate": 2}, {"lora": {"rank": 4}, "rounds": {"count": 2, "reference": "start"}}),
    "sharded": ("rounds_stopped_and_resumed", {"shard": 2}, {}),
    "rehearsing": ("rounds", {"shard": 2}, {"mix": {"rehearse": {"objective": "distill"}}}),
    "served": ("rounds", {"tensor": 2}, {"rounds": {"count": 1}}),
}


def fails_on_one_prompt(prompt, answer, row):
    return 1 / (row["prompt"] != PROMPTS[1]["prompt"])


@pytest.fixture(scope="module")
def launched(speaker, tmp_path_factory):
    folder, short = tmp_path_factory.mktemp("rounds"), {"count": 3, "max_tokens": 4}
    unseen = tiny.write_rows(folder / "unseen.jsonl", PROMPTS[50:57])
    checks = {"judged": {"data": unseen, "judge": "online:graded", "max_tokens": 4}}
    checks |= {"scored": {"data": tiny.write_rows(folder / "pairs.jsonl", tiny.pairs(7, 5))}}
    sampled = {"model": speaker, "data": PROMPTS[:19], "judge": "online:graded", "sample": short}
    trained = {"optim": SGD | {"lr": 0.5}, "train": {"batch_size": 4, "max_steps": 2}, "reference": {"cache": False}}
    held_out = {"holdout": 0.25, "checks": checks}
    settings = {
        name: sampled | trained | {"rounds": {"count": 2}, "eval": held_out} | own
        for name, (_, _, own) in ROUNDS.items()
    }
    general = tiny.write_rows(folder / "general.jsonl", PROMPTS[40:44])
    settings["rehearsing"] |= {"train": trained["train"] | {"rehearse": str(general)}, "reference": {"cache": True}}
    settings["pairs"] = trained | {"model": speaker, "data": tiny.pairs(16), "eval": held_out | {"sample_tokens": 4}}
    settings["sample"] = sampled
    with TinyVllm(speaker) as server:
        served = {"server": server.url, "server_model": "m"}
        settings["served"] |= {"sample": short | served}
        settings["pairs"] |= {"sample": served}
        jobs = {name: (function, settings[name] | {"parallel": dims}) for name, (function, dims, _) in ROUNDS.items()}
        jobs["pairs"] = "train", settings["pairs"] | {"parallel": {"pipeline": 2}}
        jobs["no server"] = "rounds", settings["sharded"] | {"parallel": {"tensor": 2}}
        jobs["sample"] = "sample", sampled
        jobs["failing"] = "sample", sampled | {"judge": "parallel.test_rounds:fails_on_one_prompt"}
        jobs = {name: (function, own | {"out": folder / name}) for name, (function, own) in jobs.items()}
        yield Launch(2, jobs, folder / "launch"), settings, folder


def assert_same_evaluation(two, one):
    found, expected = (json.loads((run / "evaluation.json").read_text()) for run in (two, one))
    assert found["samples"] == expected["samples"] != []
    for name in ("judged", "scored"):
        own, other = (side["result"]["checks"][name] for side in (found, expected))
        assert (own["before"], own["after"], own["items"]) == pytest.approx((other["before"], other["after"], 7))


@pytest.mark.parametrize("name", ROUNDS)
def test_two_processes_give_the_rounds_of_one(launched, tmp_path, name):
    launch, settings, folder = launched
    first, second = launch.results(name)
    assert first == second
    assert first.get("statuses") == (["stopped"] * 2 if name == "sharded" else None)
    two, one = folder / name, tmp_path / "one"
    assert first["record"]["rounds"] == preftune.rounds(**settings[name], out=one)["rounds"]
    for run in (f"round-{number + 1}" for number in range(settings[name]["rounds"]["count"])):
        assert (two / run / "samples.jsonl").read_text() == (one / run / "samples.jsonl").read_text()
        tiny.assert_close_tensors(weights_in(two / run / "model"), weights_in(one / run / "model"), 1e-4)
        assert_same_evaluation(two / run, one / run)
    assert {path.name for path in two.iterdir()} == {path.name for path in one.iterdir()}


def test_a_split_run_on_a_file_has_its_samples_and_checks_from_a_server(launched, tmp_path):
    (launch, settings, folder), name = launched, "pairs"
    assert launch.results(name) == [{}, {}]
    one = preftune.train(**settings[name], out=tmp_path / "one")
    assert_same_evaluation(folder / name, one.path)
    assert result_of(one)["samples/kl"] == pytest.approx(result_of(preftune.Run(folder / name))["samples/kl"], abs=1e-4)
    assert not (folder / name / "served").exists()
    answers = json.loads((one.path / "evaluation.json").read_text())["samples"]
    assert any(before != after for before, after in (row["answers"] for row in answers))  # it got the tuned weights


def test_another_split_asks_for_a_server(launched):
    assert all("Set sample.server" in result["refusal"] for result in launched[0].results("no server"))


def test_sample_writes_the_file_of_one_process_and_a_failed_judge_loses_no_answer(launched, tmp_path, monkeypatch):
    launch, settings, folder = launched
    assert launch.results("sample") == [{}, {}]
    expected = preftune.sample(**settings["sample"], out=tmp_path / "one").read_text()
    assert (folder / "sample").read_text() == expected

    assert all("row 2: ZeroDivisionError" in result["refusal"] for result in launch.results("failing"))
    assert len((folder / "failing.partial.process-1").read_text().splitlines()) > 9 * 3  # its share of the answers
    monkeypatch.delattr(local, "generate")
    assert preftune.sample(**settings["sample"], out=folder / "failing").read_text() == expected
    assert list(folder.glob("*.partial*")) == []

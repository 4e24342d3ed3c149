"""Sampling in two processes gives the samples and the weights of one."""

import pytest
import tiny
from commands.test_episodes import TASKS
from evaluation.cases import result_of
from online import PROMPTS, samples_of
from parallel.launch import Launch
from receiving import ReceivingVllm
from runs import SGD, weights_in

import preftune

EPISODES = {"data": TASKS[:8], "judge": None, "env": {"factory": "commands.test_episodes:Game"}}
CASES = {
    "replicated": ({"replicate": 2}, {}),
    "sharded": ({"shard": 2}, {"objective": {"beta": 0.1, "num_iterations": 2}}),
    "sharded adapter": ({"shard": 2}, {"lora": {"rank": 4}}),
    "one prompt for two": ({"shard": 2}, {"train": {"batch_size": 1, "max_steps": 3}}),
    "episodes": ({"shard": 2}, EPISODES),
}


def fails_on_one_prompt(prompt, answer, row):
    return 1 / (row["prompt"] != PROMPTS[1]["prompt"])


@pytest.fixture(scope="module")
def launched(speaker, folder):
    common = {"model": speaker, "data": PROMPTS[:12], "judge": "online:graded", "optim": SGD, "log": {"samples": 1}}
    common |= {"train": {"batch_size": 3, "max_steps": 3}, "sample": {"count": 4, "max_tokens": 30}}
    settings = {name: common | own for name, (_, own) in CASES.items()}
    jobs = {name: settings[name] | {"parallel": layout} for name, (layout, _) in CASES.items()}
    in_order = {"train": {"batch_size": 2, "shuffle": "none"}, "eval": {"holdout": 0}}
    jobs["failing"] = common | in_order | {"judge": "parallel.test_online:fails_on_one_prompt"}
    jobs["no server"] = common | {"parallel": {"tensor": 2}}
    with ReceivingVllm(speaker) as server:
        settings["tensor"] = common | {
            "sample": {"count": 2, "max_tokens": 4, "server": server.url, "server_model": "m"}
        }
        jobs["tensor"] = settings["tensor"] | {"parallel": {"tensor": 2}}
        settings["broadcast"] = settings["tensor"]
        jobs["broadcast"] = settings["tensor"] | {"sample": settings["tensor"]["sample"] | {"weight_transfer": "nccl"}}
        jobs["broadcast"] |= {"parallel": {"shard": 2}}
        calls = {"broadcast": "train_over_gloo"}
        jobs = {name: (calls.get(name, "train"), job | {"out": folder / name}) for name, job in jobs.items()}
        yield Launch(2, jobs, folder / "l"), settings


@pytest.mark.parametrize("name", [*CASES, "tensor", "broadcast"])
def test_two_processes_give_the_samples_weights_and_verdict_of_one(launched, folder, tmp_path, name):
    launch, settings = launched
    assert launch.results(name) == [{}, {}]
    one, two = preftune.train(**settings[name], out=tmp_path / "one"), preftune.Run(folder / name)
    assert [[a["token_ids"] for a in row["answers"]] for row in samples_of(two)] == [
        [a["token_ids"] for a in row["answers"]] for row in samples_of(one)
    ]
    tiny.assert_close_tensors(weights_in(two.model_path), weights_in(one.model_path), 1e-4)
    assert result_of(two)["samples/reward_change"] == pytest.approx(result_of(one)["samples/reward_change"])


def test_a_judge_that_fails_on_one_process_ends_both(launched):
    assert all("row 2: ZeroDivisionError" in result["refusal"] for result in launched[0].results("failing"))


def test_another_split_asks_for_a_server(launched):
    assert all("Set sample.server" in result["refusal"] for result in launched[0].results("no server"))

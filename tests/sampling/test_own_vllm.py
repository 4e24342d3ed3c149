"""`sample.engine`, with a stand-in for the vLLM that a run starts. test_real_servers.py has the real one."""

import json
import logging
import os
import signal
import stat
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import tiny
import torch
import transformers
from online import PROMPTS, graded, samples_of
from own_vllm import stand_ins
from parallel.launch import Launch
from receiving import GlooCommunicator
from runs import SGD, column, weights_in

import preftune
from preftune import InputError, RunError
from preftune.commands.sample import program
from preftune.core.section import parse_section
from preftune.models.config import LoraConfig, ModelConfig
from preftune.models.source import find_model
from preftune.sampling import broadcasting
from preftune.sampling.config import SampleConfig, VllmConfig
from preftune.sampling.sampler import Request, split_evenly
from preftune.sampling.vllm import placement, servers
from preftune.setup import engine_choice
from preftune.setup import sampling as setup
from preftune.trainer.frozen import FrozenModels

CUDA = torch.device("cuda", 0)


@pytest.fixture
def vllm(speaker, tmp_path):
    with stand_ins(speaker, tmp_path / "started") as own:
        yield own
    assert not own.left()


@pytest.fixture
def online(speaker, tmp_path):
    def run(sample, name="run", **settings):
        common = {"model": speaker, "data": PROMPTS[:12], "judge": graded, "optim": SGD, "eval": {"holdout": 0}}
        common |= {"train": {"batch_size": 3, "max_steps": 3}, "log": {"samples": 1}}
        return preftune.train(**common | settings, sample=sample, out=tmp_path / name)

    return run


def value_of(started, flag):
    return started["arguments"][started["arguments"].index(flag) + 1]


@pytest.mark.parametrize("lora", [{}, {"rank": 12}])
def test_each_step_samples_from_its_weights_and_trains_while_the_server_sleeps(vllm, online, speaker, lora, caplog):
    caplog.set_level(logging.INFO, "preftune")
    (mock,), asleep, modes = vllm.mocks, [], []

    def look(line):
        asleep.append(mock.asleep)
        modes.append(stat.S_IMODE(Path(value_of(vllm.started[0], "--uds")).parent.stat().st_mode))

    run = online(vllm.sample(temperature=0.7), lora=lora, callbacks=[look])
    assert max(column(run, "sampling/logp_gap")) < 1e-4 < column(run, "grad_norm")[0]
    assert len(mock.answered) == 3 * 3 * 4
    assert set(asleep) == {True}
    assert set(modes) == {0o700}
    (started,) = vllm.started
    assert started["arguments"][0] == str(Path(speaker).resolve())
    assert value_of(started, "--logprobs-mode") == "processed_logprobs"
    assert value_of(started, "--dtype") == ("bfloat16" if lora else "float32")
    assert not lora or value_of(started, "--max-lora-rank") == "16"
    assert "stand-in starting" in (run.path / "vllm.log").read_text()
    assert not (run.path / "served").exists()
    assert not Path(value_of(started, "--uds")).parent.exists()
    assert "Sampling with vLLM, since sample.engine is vllm" in caplog.text


def test_a_server_that_ignores_new_weights_ends_the_run(vllm, online):
    vllm.mocks[0].faults.add("ignores_reloads")
    with pytest.raises(RunError, match="vLLM accepted the new weights, and does not use them"):
        online(vllm.sample())


def test_with_gpus_of_its_own_each_has_a_server_with_work_and_none_sleeps(speaker, online, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    with stand_ins(speaker, tmp_path / "started", count=2) as vllm:
        run = online(vllm.sample(devices=[1, 2], overlap=True))
    assert sorted(one["variables"]["CUDA_VISIBLE_DEVICES"] for one in vllm.started) == ["5", "6"]
    assert [len(mock.answered) for mock in vllm.mocks] == [18, 18]
    assert not any("sleep" in path for mock in vllm.mocks for path, _ in mock.posts)
    assert column(run, "sampling/staleness") == [0, 1, 1]
    assert (run.path / "vllm-1.log").exists()
    assert not vllm.left()


def test_weights_go_over_nccl_to_each_server(speaker, online, tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(broadcasting, "Communicator", GlooCommunicator)
    with stand_ins(speaker, tmp_path / "started", count=2) as vllm:
        run = online(vllm.sample(devices=[1, 2], weight_transfer="nccl"))
    assert [len(mock.received) for mock in vllm.mocks] == [3, 3]
    assert max(column(run, "sampling/logp_gap")) < 1e-4
    assert json.loads(value_of(vllm.started[0], "--weight-transfer-config")) == {"backend": "nccl"}


def test_a_failure_to_start_quotes_its_cause(vllm, online, tmp_path):
    with pytest.raises(RunError) as caught:
        online(vllm.sample(args=["--fail"]))
    for said in ("exited with status 1", "No available memory for the cache", str(tmp_path / "run" / "vllm.log")):
        assert said in str(caught.value)


def test_a_server_that_dies_is_named_and_its_worker_is_ended(vllm, online):
    def kill(line):
        if line["step"] == 1:
            os.kill(vllm.started[0]["pids"][1], signal.SIGKILL)

    with pytest.raises(RunError, match="vLLM was killed"):
        online(vllm.sample(), callbacks=[kill])


def test_after_sigkill_to_the_runs_group_nothing_is_left(vllm, tmp_path):
    script = (
        "import os, sys, pathlib; from preftune.sampling.vllm.process import ServerProcess\n"
        "server = ServerProcess(sys.argv[2:], os.environ, pathlib.Path(sys.argv[1]))\n"
        "server.wait_until_ready(lambda: None); print('ready', flush=True); sys.stdin.read()"
    )
    command = [sys.executable, "-c", script, tmp_path / "log", *vllm.command]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as run:
        assert run.stdout.readline() == b"ready\n"
        assert len(vllm.left()) == 3
        os.killpg(run.pid, signal.SIGKILL)
    assert not vllm.left(seconds=60)
    assert not Path(value_of(vllm.started[0], "--uds")).parent.exists()


def test_a_run_resumes_with_another_engine(vllm, online):
    online({"count": 4, "max_tokens": 4})
    run = online(vllm.sample(), train={"batch_size": 3, "max_steps": 4}, resume=True)
    assert len(vllm.mocks[0].answered) == 3 * 4
    assert run.metrics[-1]["sampling/logp_gap"] < 1e-4


def test_sample_serves_the_files_and_says_where_the_servers_limit_cuts(vllm, speaker, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(setup, "loaded_engine", lambda spec: pytest.fail("the model was loaded"))
    (mock,) = vllm.mocks
    mock.max_length = 40
    mock.restart()
    out = preftune.sample(model=speaker, data=PROMPTS[:3], sample=vllm.sample(max_tokens=50), out=tmp_path / "a.jsonl")
    assert [len(json.loads(line)["answers"]) for line in out.read_text().splitlines()] == [4, 4, 4]
    assert {path for path, _ in mock.posts} == {"/v1/completions"}
    assert {len(body["prompt"]) + body["max_tokens"] for body in mock.answered} == {40}
    assert caplog.text.count("vLLM takes at most 40 tokens") == 1
    assert {path.name for path in tmp_path.glob("a.*")} == {"a.jsonl", "a.jsonl.vllm.log"}


def test_rounds_share_one_server(vllm, speaker, tmp_path):
    settings = {"model": speaker, "data": PROMPTS[:24], "judge": graded, "rounds": {"count": 2}}
    preftune.rounds(**settings, sample=vllm.sample(), out=tmp_path / "rounds")
    assert len(vllm.started) == 1
    assert [path for path, _ in vllm.mocks[0].posts].count("/collective_rpc") >= 3


def test_a_trainer_with_a_loaded_model_starts_its_server_when_it_first_samples(vllm, speaker):
    model = transformers.AutoModelForCausalLM.from_pretrained(speaker)
    with preftune.Trainer(model=model, tokenizer=tiny.tokenizer(), sample=vllm.sample()) as trainer:
        assert not vllm.started
        assert [len(group) for group in trainer.sample(["w1 w2", "w3"], count=3)] == [3, 3]
        assert weights_in(Path(vllm.started[0]["arguments"][0])).keys() <= model.state_dict().keys()
        assert vllm.mocks[0].asleep


def test_sample_stops_its_server_before_the_judge_runs(vllm, speaker, tmp_path):
    running = []

    def judge(prompt, answer):
        running.append((tmp_path / "a.jsonl.vllm.log").exists() and bool(sampler[0].servers.own))
        return len(answer)

    sampler, find = [], program.find_sampler
    with patch.object(program, "find_sampler", lambda *a, **k: sampler.append(find(*a, **k)) or sampler[0]):
        preftune.sample(model=speaker, data=PROMPTS[:6], judge=judge, sample=vllm.sample(), out=tmp_path / "a.jsonl")
    assert (len(vllm.started), len(running) > 6, any(running)) == (1, True, False)


def test_a_trainer_loads_its_reference_before_its_server_takes_the_free_memory(vllm, speaker):
    started_before, load = [], FrozenModels.load
    with (
        patch.object(FrozenModels, "load", lambda *a: started_before.append(len(vllm.started)) or load(*a)),
        preftune.Trainer(model=speaker, reference={"path": speaker}, sample=vllm.sample()) as trainer,
    ):
        trainer.sample(["w1 w2"])
    assert (started_before, len(vllm.started)) == ([0], 1)


def test_a_plan_starts_no_server(vllm, speaker):
    preftune.plan(model=speaker, data=PROMPTS, judge=graded, sample=vllm.sample())
    assert not vllm.started


def test_under_torchrun_each_process_has_a_server_with_work(speaker, tmp_path):
    common = {"model": speaker, "data": PROMPTS[:12], "judge": "online:graded", "optim": SGD, "log": {"samples": 1}}
    common |= {"train": {"batch_size": 1, "max_steps": 3}, "eval": {"holdout": 0}}
    with stand_ins(speaker, tmp_path / "started", count=2) as vllm:
        job = common | {"sample": vllm.sample(), "parallel": {"shard": 2}, "out": tmp_path / "two"}
        assert Launch(2, {"run": ("train", job)}, tmp_path / "l").results("run") == [{}, {}]
    assert [len(mock.answered) for mock in vllm.mocks] == [6, 6]
    assert not any({"RANK", "WORLD_SIZE", "MASTER_PORT"} & one["variables"].keys() for one in vllm.started)
    assert not vllm.left()
    with stand_ins(speaker, tmp_path / "alone") as vllm:
        one, two = preftune.train(**common, sample=vllm.sample(), out=tmp_path / "one"), preftune.Run(tmp_path / "two")
    assert samples_of(one) == samples_of(two)
    tiny.assert_close_tensors(weights_in(two.model_path), weights_in(one.model_path), 1e-4)


@pytest.mark.parametrize(("prompts", "count", "parts"), [(8, 8, 8), (3, 8, 8), (5, 3, 4), (1, 2, 4)])
def test_answers_are_split_evenly(prompts, count, parts):
    found = split_evenly([Request(name, range(10, 10 + count)) for name in range(prompts)], parts)
    answers = [[(name, number) for name, numbers in part for number in numbers] for part in found]
    assert sorted(sum(answers, [])) == [(name, 10 + n) for name in range(prompts) for n in range(count)]  # noqa: RUF017
    assert max(map(len, answers)) - min(map(len, answers)) <= 1
    assert sum(map(len, found)) <= prompts + (parts - 1) * bool(prompts % parts)


@pytest.mark.parametrize(
    ("command", "lora", "is_vllm", "reason"),
    [
        ([sys.executable], {}, True, "it is installed"),
        ([], {}, False, "not installed"),
        ([sys.executable], {"rank": 4, "variant": "dora"}, False, "DoRA"),
        ([sys.executable], {"rank": 4, "quantize": "4bit"}, False, "lora.quantize"),
    ],
)
def test_auto_takes_vllm_on_cuda_where_it_can_serve(speaker, monkeypatch, command, lora, is_vllm, reason):
    monkeypatch.setattr(engine_choice, "has_bf16", lambda device: True)
    monkeypatch.setattr("preftune.sampling.vllm.command._search_path", lambda: "/nowhere")
    given = SampleConfig(vllm={"command": command}), find_model(ModelConfig(path=speaker)), LoraConfig(**lora)
    choice = engine_choice.choose_engine(*given, CUDA)
    assert (choice.is_vllm, reason in choice.reason) == (is_vllm, True)
    assert not engine_choice.choose_engine(*given, torch.device("cpu")).is_vllm


def test_auto_goes_on_aloud_with_the_built_in_decoder_if_vllm_fails(vllm, online, monkeypatch, caplog, expect_fallback):
    caplog.set_level(logging.INFO, "preftune")
    expect_fallback("built-in decoder")
    expected = online({"count": 4, "max_tokens": 4}, "builtin")
    assert caplog.text.count("Sampling with the built-in decoder, since the model is on cpu") == 1
    monkeypatch.setattr(setup, "choose_engine", lambda *_: (True, "it is there"))
    run = online({"count": 4, "max_tokens": 4, "vllm": {"command": vllm.command, "args": "--fail"}})
    assert samples_of(run) == samples_of(expected)
    assert len(vllm.started) == caplog.text.count("No available memory for the cache") == 1


def test_on_a_shared_gpu_vllm_gets_what_the_trainer_will_leave(speaker, monkeypatch):
    monkeypatch.setattr(servers, "has_bf16", lambda device: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (60e9, 80e9))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 16e9)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    settings = SampleConfig(engine="vllm", vllm={"command": [sys.executable]})
    given = settings, find_model(ModelConfig(path=speaker)), LoraConfig(), CUDA, None, ()
    own = engine_choice.vllm_servers(*given, reason="", served=Path("served"), log_file=None)
    assert own.placements == [(0, ("3",))]
    flags = replace(own, resident=36e9)._flags(None)
    assert (flags["--enable-sleep-mode"], flags["--gpu-memory-utilization"]) == (True, 0.42)  # 40 of 80 GB, less 8%
    with pytest.raises(RunError, match="leaves no memory"):
        replace(own, resident=72e9)._flags(None)


def test_servers_are_placed_on_the_gpus_that_are_asked_for(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(placement.world, "all_gather", lambda _: [("a", "0"), ("a", "1"), ("b", "0"), ("b", "1")])

    def placed(**keys):
        return placement.place_servers(VllmConfig(**keys), CUDA)

    assert placed() == [(0, ("0",)), (1, ("1",)), (2, ("0",)), (3, ("1",))]
    assert placed(args="-tp 2") == [(0, ("0", "1")), (2, ("0", "1"))]
    assert placed(args="--tensor-parallel-size=2", devices="4,5,6,7") == [(0, ("4", "5")), (0, ("6", "7"))]
    for keys, said in [
        ({"args": "-tp 4"}, "multiple of 4"),
        ({"devices": 1}, "GPU 1 trains"),
        ({"devices": 8}, "no GPU"),
    ]:
        with pytest.raises(InputError, match=said):
            placed(**keys)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"server": "http://localhost:1"}, "keep one"),
        ({"engine": "builtin", "vllm": {"devices": [1]}}, "sample.vllm.devices has no effect"),
        ({"vllm": {"args": "--host=0.0.0.0"}}, "remove --host"),
        ({"vllm": {"args": ["--logprobs_mode", "raw_logprobs"]}}, "remove --logprobs-mode"),
        ({"vllm": {"args": ["-tp", 2], "devices": [1, 2, 3]}}, "a multiple"),
        ({"vllm": {"devices": [1, 1]}}, "twice"),
        ({"overlap": True}, "set sample.vllm.devices"),
        ({"weight_transfer": "nccl"}, "set sample.vllm.devices"),
    ],
)
def test_settings_that_cannot_work_are_refused(keys, said):
    with pytest.raises(InputError, match=said):
        parse_section(SampleConfig, {"engine": "vllm"} | keys, "sample")


def test_a_missing_program_or_an_unservable_adapter_is_refused_before_the_run(vllm, online, tmp_path, monkeypatch):
    monkeypatch.setattr("preftune.sampling.vllm.command._search_path", lambda: "/nowhere")
    with pytest.raises(InputError, match="pip install vllm"):
        online({"engine": "vllm"})
    with pytest.raises(InputError, match=r"sample.vllm.command: there is no program 'vlm'"):
        online({"vllm": {"command": "vlm serve"}})
    with pytest.raises(InputError, match=r"sample.engine=vllm: vLLM takes no DoRA"):
        online(vllm.sample(), lora={"rank": 4, "variant": "dora"})
    assert not (tmp_path / "run").exists()

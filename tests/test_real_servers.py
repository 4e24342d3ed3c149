"""Against vLLM itself. PREFTUNE_TEST_VLLM is a command that takes what `vllm serve` takes."""

import json
import os
import shlex
import subprocess
import sys
import time

import psutil
import pytest
import tiny
import torch
from commands.test_distill import on_file
from distilled import CHATS, IN_ORDER, assert_follows, teacher_in
from evaluation.cases import result_of
from own_vllm import still_running
from runs import column
from servers import running

import preftune
from preftune import RunError

COMMAND = shlex.split(os.environ.get("PREFTUNE_TEST_VLLM", ""))
pytestmark = pytest.mark.skipif(not COMMAND, reason="set PREFTUNE_TEST_VLLM to the command that starts vLLM")
SHAPE = {"hidden_size": 128, "num_attention_heads": 2, "head_dim": 64, "max_position_embeddings": 1024}


def trained(model, url, out, **settings):
    return preftune.train(
        model=model,
        data=[{"prompt": row["prompt"]} for row in tiny.pairs(120, 3)],
        judge=lambda prompt, answer: sum(word in tiny.WORDS[:16] for word in answer.split()) / 4,
        out=out,
        train={"max_steps": 10},
        eval={"holdout": 0.4},
        **{"optim": {"lr": 1e-3}}
        | settings
        | {"sample": {"server": url, "max_tokens": 4} | settings.get("sample", {})},
    )


@pytest.mark.parametrize("tied", [False, True])
def test_full_tuning_raises_the_held_out_reward(tmp_path, tied):
    model = tiny.saved_model(tmp_path / "m", tie_word_embeddings=tied, **SHAPE)
    with running([*COMMAND, model, "--logprobs-mode", "processed_logprobs"], tmp_path) as url:
        run = trained(model, url, tmp_path / "run", sample={"temperature": 0.8, "top_p": 0.95})
        overlapped = trained(model, url, tmp_path / "overlapped", sample={"overlap": True})
    assert max(line.get("sampling/logp_gap", 0) for line in run.metrics) < 0.002 < column(run, "grad_norm")[0]
    assert all(result_of(one)["samples/reward_change_interval"][0] > 0 for one in (run, overlapped))


def test_an_adapter_does_too_and_one_of_too_high_a_rank_is_refused(tmp_path):
    model = tiny.saved_model(tmp_path / "m", **SHAPE)
    with running([*COMMAND, model, "--dtype", "bfloat16", "--enable-lora"], tmp_path) as url:
        run = trained(model, url, tmp_path / "run", lora={"rank": 8}, optim={"lr": 1e-2})
        with pytest.raises((RunError, preftune.InputError), match="max-lora-rank"):
            trained(model, url, tmp_path / "wide", lora={"rank": 32}, sample={"retries": 0})
    assert result_of(run)["samples/reward_change_interval"][0] > 0


def share_of_early_words(prompt, answer):
    return sum(word in tiny.WORDS[:16] for word in answer.split()) / 4


@pytest.mark.parametrize(("lora", "lr"), [({}, 1e-3), ({"rank": 24}, 1e-2)], ids=["full", "lora"])
def test_a_run_with_its_own_vllm_survives_a_kill_raises_the_reward_and_leaves_no_process(tmp_path, lora, lr):
    model, out = tiny.saved_model(tmp_path / "m", tie_word_embeddings=True, **SHAPE), tmp_path / "run"
    data = tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": row["prompt"]} for row in tiny.pairs(120, 3)])
    settings = {"model": model, "data": str(data), "out": str(out), "judge": "test_real_servers:share_of_early_words"}
    settings |= {"lora": lora, "optim": {"lr": lr}, "train": {"max_steps": 12}, "eval": {"holdout": 0.4}}
    settings |= {"sample": {"engine": "vllm", "vllm": {"command": COMMAND}, "max_tokens": 4, "temperature": 0.9}}
    settings |= {"checkpoint": {"every": 2}}
    script = "import json, sys, preftune; preftune.train(**json.loads(sys.argv[1]))"
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", script, json.dumps(settings)], env=variables) as first:
        while not (out / "checkpoints" / "step-4").exists():
            assert first.poll() is None
            time.sleep(0.05)
        descendants = {process.pid for process in psutil.Process(first.pid).children(recursive=True)}
        first.kill()
    assert len(descendants) >= 3  # the supervisor, the API server and its engine
    assert not still_running(descendants, seconds=60)
    assert preftune.Run(out).status == "running"

    before = set(psutil.Process().children(recursive=True))
    run = preftune.train(
        **settings,
        resume=True,
        callbacks=[lambda _: descendants.update(p.pid for p in set(psutil.Process().children(True)) - before)],
    )
    assert len(descendants) >= 6
    assert not still_running(descendants)
    assert column(run, "step") == list(range(1, 13))
    assert 0 < max(line.get("sampling/logp_gap", 0) for line in run.metrics) < (0.05 if lora else 0.002)
    assert result_of(run)["samples/reward_change_interval"][0] > 0


def test_a_served_teacher_gives_the_plain_divergence_of_its_top_tokens(tmp_path):
    model, teacher = tiny.saved_model(tmp_path / "m", **SHAPE), teacher_in(tmp_path / "teacher", **SHAPE)
    train = {"batch_size": 4, "max_steps": 2, "shuffle": "none"}
    with running([*COMMAND, teacher, "--max-model-len", "256"], tmp_path) as url:
        settings = IN_ORDER | {"model": model, "teacher": {"server": url, "top_k": 5}, "train": train}
        run = preftune.train(**settings, data=CHATS, out=tmp_path / "run")
        with pytest.raises(preftune.InputError, match="its limit is 255"):
            preftune.train(**settings, data=[CHATS[0] | {"prompt": "w1 " * 300}, *CHATS], out=tmp_path / "long")
    assert_follows(run, model, on_file(teacher, top_k=5))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="the server needs a CUDA device of its own")
def test_weights_go_over_nccl(tmp_path):
    model = tiny.saved_model(tmp_path / "m", tie_word_embeddings=True, **SHAPE)
    second = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[1]
    command = [*COMMAND, model, "--weight-transfer-config", '{"backend": "nccl"}']
    with running(command, tmp_path, CUDA_VISIBLE_DEVICES=second, VLLM_SERVER_DEV_MODE="1") as url:
        for name in ("first", "second"):  # which finds the server with another run's weights and group
            run = trained(model, url, tmp_path / name, sample={"weight_transfer": "nccl", "timeout": 60})
            assert max(line.get("sampling/logp_gap", 0) for line in run.metrics) < 0.05
            assert result_of(run)["samples/reward_change_interval"][0] > 0

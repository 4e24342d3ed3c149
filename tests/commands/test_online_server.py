"""Training through a server. `tests/test_real_servers.py` has the same against vLLM itself."""

import json
import zlib

import pytest
import torch
import transformers
from commands.test_episodes import TASKS, Game
from online import PROMPTS, assert_replays, graded, samples_of, token_logps
from runs import SGD, assert_identical, column
from servers import Mock, TinyVllm

import preftune
from preftune import InputError, RunError

USUAL = {"train": {"batch_size": 2, "max_steps": 3}, "optim": SGD, "eval": {"holdout": 0}, "log": {"samples": 1}}


@pytest.fixture
def server(speaker):
    with TinyVllm(speaker) as running:
        yield running


@pytest.fixture
def served(speaker, tmp_path):
    def run(server, folder="run", sample=(), **settings):
        sample = {"count": 4, "max_tokens": 5, "server": server.url, "server_model": "m", "retries": 0} | dict(sample)
        given = {"model": speaker, "data": PROMPTS, "out": tmp_path / folder, "judge": graded, "sample": sample}
        return preftune.train(**given | USUAL | settings)

    return run


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_each_step_samples_from_its_own_weights_and_is_the_plain_computation(served, speaker, kind):
    with TinyVllm(speaker, kind) as server:
        run = served(server, sample={"temperature": 0.7})
    assert max(column(run, "sampling/logp_gap")) < 1e-4
    assert_replays(run, speaker, sample={"temperature": 0.7})
    assert [path for path, _ in server.posts].count("/reset_prefix_cache") == 3 * (kind == "vllm")
    assert not (run.path / "served").exists()


def test_episodes_go_through_a_server(served, server, speaker):
    run = served(server, data=TASKS, env={"factory": Game}, judge=None, sample={"max_tokens": 40})
    assert (column(run, "episodes/turns")[0], max(column(run, "sampling/logp_gap")) < 1e-4) == (3, True)
    assert_replays(run, speaker)


@pytest.mark.parametrize("lora", [{}, {"rank": 4}])
def test_a_server_that_restarts_or_dies_changes_nothing(served, server, monkeypatch, caplog, lora):
    whole, reply, asked = served(server, "whole", lora=lora), server.reply, []

    def restarting(path, body):
        asked.extend([body] * ("seed" in body))
        if len(asked) == 11 and "seed" in body:  # in the middle of the second step's answers
            server.restart()
        return reply(path, body)

    monkeypatch.setattr(server, "reply", restarting)
    with pytest.raises(RunError, match="status 503"):
        served(
            server,
            lora=lora,
            sample={"concurrency": 1},
            callbacks=[lambda line: server.faults.update(["down"] * (line["step"] == 2))],
        )
    assert "lost the weights" in caplog.text
    server.faults.clear()
    server.restart()
    resumed = served(server, lora=lora, resume=True)
    assert "Resuming from" in caplog.text
    assert_identical(resumed, whole)
    assert (samples_of(resumed), list(server.models)) == (samples_of(whole), ["m"])


def test_a_server_that_keeps_its_old_weights_is_caught(served, server, tmp_path):
    server.faults.add("ignores_reloads")
    with pytest.raises(RunError, match="accepted the new weights, and does not use them"):
        served(server, optim={"warmup": 0})  # at the default rate, the weights hardly move
    assert [json.loads(line)["step"] for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()] == [1]


def test_in_bf16_a_server_is_called_stale_only_if_it_is(served, speaker):
    job = {"model": {"path": speaker, "precision": "bf16"}, "train": {"batch_size": 1, "max_steps": 20, "epochs": 9}}
    job |= {"optim": {"lr": 1e-5, "warmup": 0}, "judge": lambda prompt, answer: zlib.crc32(answer.encode()) % 7}
    with TinyVllm(speaker, dtype=torch.bfloat16) as server:
        assert len(column(served(server, **job), "loss")) == 20
        server.restart()
        server.faults.add("ignores_reloads")
        with pytest.raises(RunError, match="have not moved"):
            served(server, "stale", **job)


def test_what_a_server_cannot_do_is_refused_before_training(served, server, speaker, tmp_path):
    with pytest.raises(RunError, match=r"(?s)max_lora_rank 16.*--max-lora-rank"):
        served(server, "rank", lora={"rank": 17})
    sample = {"server": server.url, "server_model": "m", "retries": 0}
    with pytest.raises(RunError, match="max_lora_rank"):
        preftune.rounds(model=speaker, data=PROMPTS, out=tmp_path / "r", judge=graded, lora={"rank": 17}, sample=sample)
    assert not any("seed" in body for _, body in server.posts)
    server.faults.add("raw_logprobs")
    with pytest.raises(InputError, match="--logprobs-mode processed_logprobs"):
        served(server, sample={"temperature": 0.7})
    with Mock(None, routes=["/load_model"]) as other, pytest.raises(InputError, match="gives no token ids"):
        served(other)


def test_overlap_samples_one_step_behind_and_corrects_for_it(served, server, speaker):
    run = served(server, sample={"overlap": True}, train={"batch_size": 2, "max_steps": 2})
    assert column(run, "sampling/staleness") == [0, 1]
    start = transformers.AutoModelForCausalLM.from_pretrained(speaker)
    first = served(server, "one step", train={"batch_size": 2, "max_steps": 1}).model_path
    model, losses = transformers.AutoModelForCausalLM.from_pretrained(first), []
    for row in (row for row in samples_of(run) if row["step"] == 2):
        rewards = torch.tensor([answer["reward"] for answer in row["answers"]])
        for answer, advantage in zip(row["answers"], (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
            logps = token_logps(model, row, answer)
            weight = (logps - token_logps(start, row, answer)).exp().clamp(max=2).detach()
            losses.append(-advantage * weight * (logps - logps.detach()).exp())
    loss = torch.cat(losses).mean()
    norm = torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))]).norm()
    assert column(run, "sampling/logp_gap")[1] > 1e-3
    assert (column(run, "loss")[1], column(run, "grad_norm")[1]) == pytest.approx((loss.item(), norm.item()), rel=1e-3)

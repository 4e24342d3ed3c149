"""Against vLLM itself. PREFTUNE_TEST_VLLM is a command that takes what `vllm serve` takes."""

import os
import shlex

import pytest
import tiny
from evaluation.cases import result_of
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


def test_full_tuning_raises_the_held_out_reward(tmp_path):
    model = tiny.saved_model(tmp_path / "m", tie_word_embeddings=False, **SHAPE)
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


def test_a_tied_model_is_either_served_as_trained_or_caught(tmp_path):
    """On a CPU, vLLM 0.30 answers 200 and keeps the old head."""
    model = tiny.saved_model(tmp_path / "m", tie_word_embeddings=True, **SHAPE)
    with running([*COMMAND, model], tmp_path) as url:
        try:
            outcome = max(line.get("sampling/logp_gap", 0) for line in trained(model, url, tmp_path / "run").metrics)
        except RunError as error:
            outcome = str(error)
    print(outcome)
    assert "does not use them" in outcome if isinstance(outcome, str) else outcome < 0.002

"""Online training and episodes in bf16, on a model with large activations, against the plain computation in fp32."""

import pytest
import torch
from commands.test_episodes import REWRITING, TASKS, Game, plain_entropy
from online import PROMPTS, graded, replayed, samples_of, save_with_large_activations
from runs import SGD, column
from servers import TinyVllm

import preftune
from preftune.training import sampled


@pytest.fixture(scope="module")
def large(speaker, tmp_path_factory):
    return save_with_large_activations(speaker, tmp_path_factory.mktemp("large"))


@pytest.fixture
def in_bf16(large, tmp_path):
    def run(sample=(), train=(), **settings):
        usual = {"data": PROMPTS, "judge": graded, "optim": SGD, "eval": {"holdout": 0}, "log": {"samples": 1}}
        usual |= {"sample": {"count": 4, "max_tokens": 6} | dict(sample)}
        usual |= {"train": {"batch_size": 6, "max_steps": 1, "pack_tokens": 48} | dict(train)}
        return preftune.train(model={"path": large, "precision": "bf16"}, out=tmp_path / "run", **usual | settings)

    return run


def update_error(run, start, *arguments, **settings):
    """How far the run's update is from the plain one, as a share of its length."""
    moves = replayed(run, start, *arguments, **settings)[2]
    found, expected = (torch.cat([move.flatten() for move in side.values()]) for side in moves)
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    ("objective", "sample"),
    [
        ({"name": "grpo", "beta": 0.1}, {"temperature": 0.7, "top_p": 0.9}),
        ({"name": "rloo", "beta": 0.05}, {}),
        ({"name": "gspo", "num_iterations": 2}, {}),
    ],
    ids=str,
)
def test_an_update_is_the_plain_one_but_for_rounding(in_bf16, large, objective, sample):
    def often_tied(prompt, answer):  # a tied group is scored for its old log-probabilities, but is not trained on
        return len(prompt) % 3 and graded(prompt, answer, {"wanted": "good"})

    run = in_bf16(sample, objective=objective, judge=often_tied)
    assert update_error(run, large, objective["name"], sample, beta=objective.get("beta", 0)) < 0.1
    assert column(run, "clip_ratio") == [0]


def test_rounding_in_the_old_log_probabilities_clips_nothing_in_a_batchs_first_update(in_bf16, monkeypatch):
    real = sampled.by_answer
    monkeypatch.setattr(sampled, "by_answer", lambda *given: [[one - 0.01 for one in own] for own in real(*given)])
    assert column(in_bf16(objective={"name": "gspo", "num_iterations": 2}), "clip_ratio") == [0]


def test_episodes_are_sampled_from_the_model_and_trained_on(in_bf16, large):
    settings = {"data": {"path": TASKS, "template": REWRITING}, "env": {"factory": Game}, "judge": None}
    run = in_bf16({"max_tokens": 60}, **settings)
    assert column(run, "entropy")[0] == pytest.approx(plain_entropy(large, samples_of(run)), rel=5e-3)
    assert update_error(run, large) < 0.1


def test_a_server_in_bf16_is_not_called_stale_for_its_rounding(in_bf16, large):
    with TinyVllm(large, dtype=torch.bfloat16) as server:
        sample = {"max_tokens": 5, "server": server.url, "server_model": "m"}
        run = in_bf16(sample, {"batch_size": 2, "max_steps": 3})
    assert max(column(run, "sampling/logp_gap")) < 0.1

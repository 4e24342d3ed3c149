"""Judging inside a run must leave the run itself alone."""

import json
import signal

import pytest
import tiny
from evaluation import cases
from evaluation.cases import result_of
from parallel.launch import Launch
from runs import Crash, assert_identical, crash_at

import preftune
from preftune.evaluation import evaluator
from preftune.run import monitor
from preftune.sampling import generation, local
from preftune.sampling.generation import GenerationError

ROWS = tiny.pairs(20)
SHORT = {"train": {"batch_size": 4}, "eval": {"samples": 4, "every": 1, "sample_tokens": 12}}


@pytest.fixture
def generations(monkeypatch):
    calls, generate = [], local.generate
    monkeypatch.setattr(local, "generate", lambda *arguments: calls.append(1) or generate(*arguments))
    return calls


def test_sampling_and_resuming_change_neither_the_training_nor_the_result(tune, generations):
    plain = tune(ROWS, "plain", train={"batch_size": 4}, eval={"samples": 0, "every": 1})
    assert not generations
    whole = tune(ROWS, "whole", **SHORT)
    with pytest.raises(Crash):
        tune(ROWS, checkpoint={"every": 2}, callbacks=[crash_at(3)], **SHORT)
    generations.clear()
    resumed = tune(ROWS, resume=True, **SHORT)
    assert len(generations) == 2  # at steps 3 and 4: the starting model's answers were kept
    assert_identical(resumed, plain)
    assert result_of(resumed) == result_of(whole)
    sampled = json.loads((resumed.path / "observations.json").read_text())["sampled"]
    assert [line["step"] for line in sampled] == [1, 2, 3, 4]


def test_without_held_out_data_it_cannot_tell(tune, generations, caplog):
    run = tune(ROWS, eval={"holdout": 0})
    assert "Verdict: cannot tell. Nothing was held out." in caplog.text
    assert "<h1>Cannot tell</h1>" in (run.path / "report.html").read_text()
    assert not generations
    with pytest.raises(preftune.InputError, match=r"eval\.samples needs held-out prompts"):
        tune(ROWS, "other", eval={"holdout": 0, "samples": 4})


def failing(error):
    def fail(*arguments, **keywords):
        raise error

    return fail


@pytest.mark.parametrize(
    ("owner", "name", "error", "fallback"),
    [(generation, "_extend", GenerationError, "no samples"), (monitor, "write_report", OSError, "no evaluation")],
)
def test_a_model_that_cannot_generate_or_a_full_disk_costs_a_warning(
    tune, monkeypatch, caplog, owner, name, error, fallback, expect_fallback
):
    expect_fallback(fallback)
    monkeypatch.setattr(owner, name, failing(error("planted")))
    run = tune(ROWS)
    assert (run.status, result_of(run)["prompts"]) == ("finished", 4)
    assert any("planted" in record.message and record.levelname == "WARNING" for record in caplog.records)


@pytest.mark.parametrize(
    ("owner", "name", "status", "fallback"),
    [
        (local, "generate", "failed", None),
        (evaluator, "Comparison", "failed", None),
        (monitor, "training_findings", "failed", "no evaluation"),
        (monitor, "write_report", "finished", "no evaluation"),
    ],
)
def test_a_bug_in_evaluation_is_raised_once_the_model_is_saved(
    tune, tmp_path, monkeypatch, owner, name, status, fallback, expect_fallback
):
    if fallback:
        expect_fallback(fallback)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, failing(KeyError("planted")))
        with pytest.raises(KeyError, match="planted"):
            tune(ROWS)
    run = preftune.Run(tmp_path / "run")
    assert run.status == status
    assert (run.model_path / "model.safetensors").exists()
    assert (tune(ROWS, resume=True).status, result_of(run)["prompts"]) == ("finished", 4)


def test_a_model_that_ends_with_scores_that_are_not_finite_is_worse(tmp_path, expect_fallback):
    expect_fallback("no samples")
    model = tiny.model()

    def poison(line):
        if line["split"] == "test":  # any earlier, and the run would end as diverged
            model.model.norm.weight.data.fill_(float("nan"))

    settings = {"tokenizer": tiny.tokenizer(), "callbacks": [poison]}
    settings["eval"] = {"sample_tokens": 2, "test_data": tiny.write_rows(tmp_path / "test.jsonl", tiny.pairs(2, 7))}
    run = cases.tune(model, ROWS, tmp_path / "run", **settings)
    assert json.loads(json.dumps(result_of(run), allow_nan=False))["verdict"] == "worse"
    assert "NaN or infinite" in (run.path / "report.html").read_text()


def test_a_stopped_run_is_not_judged_until_asked(tune, tmp_path, generations):
    def stop(line):
        if line["step"] == 1:
            signal.raise_signal(signal.SIGTERM)

    run = tune(tiny.write_rows(tmp_path / "rows.jsonl", ROWS), train={"batch_size": 4}, callbacks=[stop])
    assert (run.status, len(generations)) == ("stopped", 0)
    assert not (run.path / "report.html").exists()
    assert preftune.evaluate(run, eval={"samples": 0})["prompts"] == 4


def test_a_signal_in_the_last_sampling_leaves_the_verdict_to_resuming(tune, monkeypatch, generations):
    generate = local.generate

    def interrupted(*arguments):
        if len(generations) == 1:
            signal.raise_signal(signal.SIGTERM)
        return generate(*arguments)

    monkeypatch.setattr(local, "generate", interrupted)
    assert tune(ROWS).status == "stopped"
    run = tune(ROWS, resume=True)
    assert (run.status, result_of(run)["samples"], len(generations)) == ("finished", 4, 3)


def test_two_processes_reach_the_verdict_of_one(speaker, tmp_path):
    settings = SHORT | {"model": speaker, "data": tiny.write_rows(tmp_path / "rows.jsonl", ROWS), "optim": {"lr": 1e-3}}
    settings["eval"] = {"holdout": 0.2, "samples": 3, "every": 2, "sample_tokens": 12}
    layouts = {"replicate": {"replicate": 2}, "shard": {"shard": 2}}
    jobs = {name: ("train", settings | {"out": tmp_path / name, "parallel": one}) for name, one in layouts.items()}
    launch, expected = Launch(2, jobs, tmp_path / "launch"), result_of(preftune.train(out=tmp_path / "one", **settings))
    assert [launch.results(name) for name in layouts] == [[{}, {}]] * 2
    replicated, sharded = (result_of(preftune.Run(tmp_path / name)) for name in layouts)
    for name in ("rewards/margins", "samples/length", "samples/kl"):
        assert [replicated[name], sharded[name]] == pytest.approx([expected[name]] * 2, abs=1e-4)

import json
import resource
import signal

import pytest
import tiny
import torch
from runs import assert_identical, assert_same_curve, column, saved_steps, weights_in

import preftune
from preftune.scoring.engine import Engine
from preftune.scoring.scorer import Scorer

POISON = tiny.VOCABULARY.index("<system>")


def poison(monkeypatch, where):
    """A pack that holds the poison token gets an infinite gradient, or a loss that is no number."""
    forward = Scorer.forward

    def poisoned(self, pack, *arguments):
        readout = forward(self, pack, *arguments)
        if not (readout.token_logps.requires_grad and (pack.tokens == POISON).any()):
            return readout
        if where == "loss":
            return readout._replace(token_logps=readout.token_logps * torch.nan)
        readout.token_logps.register_hook(lambda gradient: gradient * torch.inf)
        return readout

    monkeypatch.setattr(Scorer, "forward", poisoned)


def poisoned_rows(tmp_path, numbers, count):
    rows = tiny.pairs(count)
    for number in numbers:
        rows[number - 1]["prompt"] += " <system>"
    data = tiny.write_rows(tmp_path / "poisoned.jsonl", rows)
    return {"path": data, "template": "none"}


@pytest.mark.parametrize("where", ["loss", "gradient"])
def test_a_step_that_is_not_finite_is_skipped_and_its_row_named(
    train, tmp_path, monkeypatch, caplog, where, expect_fallback
):
    expect_fallback("skipped step")
    poison(monkeypatch, where)
    settings = {"train": {"shuffle": "none"}, "optim": {"schedule": "constant"}}
    run = train(data=poisoned_rows(tmp_path, [6], 12), **settings)
    (warning,) = (message for message in caplog.messages if "is skipped" in message)
    assert warning.startswith("Step 2 ")
    assert warning.endswith("poisoned.jsonl, line 6.")
    assert warning.count("line") == 1
    assert [line.get("skipped") for line in run.metrics] == [None, 1, None]
    assert "NaN" not in (run.path / "metrics.jsonl").read_text()

    others = tiny.pairs(12)[:4] + tiny.pairs(12)[8:]
    without = train("without", data={"path": others, "template": "none"}, **settings)
    tiny.assert_close_tensors(weights_in(run.model_path), weights_in(without.model_path), 1e-6)


def test_several_such_steps_in_a_row_stop_the_run(train, tmp_path, monkeypatch, expect_fallback):
    expect_fallback("skipped step")
    poison(monkeypatch, "gradient")
    data = poisoned_rows(tmp_path, [5, 9, 13], 20)
    with pytest.raises(preftune.RunError, match="3 steps in a row"):
        train(data=data, train={"shuffle": "none"})
    assert saved_steps(tmp_path / "run") == [4]
    assert json.loads((tmp_path / "run/run.json").read_text())["status"] == "failed"
    exported = preftune.export(tmp_path / "run", out=tmp_path / "exported")
    assert all(weight.isfinite().all() for weight in weights_in(exported).values())


def limit_memory(monkeypatch, tokens):
    """Larger packs make a real allocation fail in backward, after part of their gradient has been added."""
    states = Scorer.states

    def limited(self, pack, **options):
        result = states(self, pack, **options)
        if pack.tokens.numel() > tokens and result.requires_grad:
            result.register_hook(lambda gradient: torch.empty(2**60, dtype=torch.uint8))
        return result

    monkeypatch.setattr(Scorer, "states", limited)


def test_running_out_of_memory_shrinks_the_packs_and_redoes_the_step(train, monkeypatch, caplog, expect_fallback):
    expect_fallback("smaller packs")
    expected = train("roomy")
    limit_memory(monkeypatch, 40)
    assert_same_curve(train(), expected)
    assert "Going on with train.pack_tokens=" in caplog.text


def test_an_example_that_cannot_fit_is_named_and_the_steps_before_it_are_kept(
    train, tmp_path, monkeypatch, expect_fallback
):
    expect_fallback("smaller packs")
    with pytest.raises(preftune.RunError, match=r"one example .*pairs.jsonl, line \d+.*model.recompute=true"):
        train(callbacks=[lambda line: limit_memory(monkeypatch, 5)])
    assert saved_steps(tmp_path / "run") == [1]


def test_the_longest_example_is_tried_before_the_reference_pass(train, monkeypatch, expect_fallback):
    expect_fallback("smaller packs")
    monkeypatch.setattr("preftune.run.starting._SWAPPING_DEVICES", set())
    monkeypatch.setattr(Engine, "score", lambda *_: pytest.fail("the reference pass began"))
    limit_memory(monkeypatch, 18)
    with pytest.raises(preftune.RunError, match="one example"):
        train()


@pytest.fixture
def fill_disk():
    """From then on the system refuses to write large files, as a full disk does."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    yield lambda full: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]) if full else limits)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_leaves_the_last_checkpoint_whole(train, tmp_path, fill_disk):
    settings = {"checkpoint": {"every": 1, "keep_last": 1}}
    with pytest.raises(preftune.RunError, match=r"Cannot write .*step-2.*--resume"):
        train(callbacks=[lambda line: fill_disk(line["step"] == 2)], **settings)
    fill_disk(False)
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-1"]
    assert_identical(train(resume=True, **settings), train("unbroken", **settings))
    assert saved_steps(tmp_path / "run") == [3]


def test_a_full_disk_leaves_no_half_written_export(train, tmp_path, fill_disk):
    run = train()
    fill_disk(True)
    with pytest.raises(preftune.RunError, match=r"Cannot write .*exported"):
        preftune.export(run, out=tmp_path / "exported")
    fill_disk(False)
    assert list(tmp_path.glob("*exported*")) == []
    assert column(run, "step") == [1, 2, 3]

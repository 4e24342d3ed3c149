"""A project folder that moves whole, and a run whose training data is gone."""

import shutil

import peft
import pytest
import tiny
from evaluation import cases
from evaluation.cases import checks, result_of

import preftune

NO_SAMPLES = {"samples": 0}


@pytest.mark.parametrize("kind", ["full", "lora", "lora from the first release", "lora on an adapter"])
def test_a_project_that_moved_evaluates_and_exports(speaker, tmp_path, monkeypatch, kind):
    old, new = tmp_path / "old", tmp_path / "deeper" / "new place"
    shutil.copytree(speaker, old / "model")
    tiny.write_rows(old / "pairs.jsonl", tiny.pairs(60))
    monkeypatch.chdir(old)
    settings = {"eval": NO_SAMPLES | {"holdout": 0.4}, "optim": {"lr": 1e-2 if "lora" in kind else 1e-3}}
    run = cases.tune("model", "*.jsonl", "runs/a", lora={"rank": 2} if "lora" in kind else {}, **settings)
    if kind == "lora on an adapter":
        run = cases.tune("runs/a/model", "pairs.jsonl", "runs/b", **settings)
    if "first release" in kind:
        (run.path / "trained_prompts.json").unlink()
        config = run.path / "config.yaml"
        config.write_text(config.read_text().replace(f"out: {old}/", "out: "))
    expected = result_of(run)
    monkeypatch.chdir(tmp_path)
    new.parent.mkdir()
    moved = old.rename(new) / run.path

    found = preftune.evaluate(moved)
    assert (found["verdict"], found["prompts"]) == (expected["verdict"], 24)
    assert found["rewards/margins"] == pytest.approx(expected["rewards/margins"], abs=1e-4)
    whole = preftune.evaluate(moved, data=new / "pairs.jsonl")
    assert (whole["prompts"], whole["trained_prompts_left_out"] > 24) == (24, True)
    exported = preftune.export(moved, out=tmp_path / "exported")
    again = preftune.evaluate(moved, model=exported)
    assert again["rewards/margins"] == pytest.approx(expected["rewards/margins"], abs=1e-4)
    if "lora" in kind:
        assert peft.AutoPeftModelForCausalLM.from_pretrained(exported).name_or_path == str(new / "model")
    if kind in ("full", "lora"):
        assert preftune.train(moved / "config.yaml", resume=True, train={"epochs": 2}).status == "finished"


def test_training_prompts_are_never_taken_for_held_out_ones(tune):
    rows = tiny.pairs(240)
    run = tune(rows, eval=NO_SAMPLES | {"holdout": 0})
    found = preftune.evaluate(run, data=rows[:40])
    assert (found["verdict"], found["findings"][0]["evidence"][:19]) == ("unclear", "40 of these prompts")
    assert preftune.evaluate(run, data=tiny.pairs(24, seed=7))["verdict"] == "better"

    (run.path / "trained_prompts.json").write_text('{"version": 1, "hashes": "?"}')
    with pytest.raises(preftune.InputError, match=r"trained_prompts.json is damaged"):
        preftune.evaluate(run, data=rows[:40])
    (run.path / "trained_prompts.json").unlink()
    found = preftune.evaluate(run, data=rows[:40])
    assert (found["verdict"], checks(found)) == ("unclear", {"not_held_out"})

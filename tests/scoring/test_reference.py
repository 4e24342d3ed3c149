import copy
import json
import math
import os
import shutil
import signal

import peft
import pytest
import tiny
import torch
import transformers
from runs import assert_identical, assert_same_curve, column, weights_in

import preftune
from preftune.scoring.engine import Engine

OVERFIT = {"train": {"epochs": 5}, "optim": {"lr": 1e-2}}


@pytest.fixture
def scored_answers(monkeypatch):
    """How many answers each pass without gradient took."""
    counts, score = [], Engine.score

    def counting(self, batch, needs):
        counts.append(sum(len(example.answers) for example in batch))
        return score(self, batch, needs)

    monkeypatch.setattr(Engine, "score", counting)
    return counts


@pytest.mark.parametrize("lora", [{}, {"rank": 4, "targets": ["all-linear", "lm_head"]}])
def test_the_mode_does_not_change_the_result(train, tiny_model, tmp_path, lora):
    expected = train(lora=lora, **OVERFIT)
    assert column(expected, "loss")[0] == pytest.approx(math.log(2), abs=1e-7)
    assert column(expected, "loss")[-1] < 0.3
    scored = preftune.score(model=tiny_model, data=tmp_path / "pairs.jsonl", out=tmp_path / "scored.jsonl")
    others = {
        "live": {"reference": {"mode": "live"}},
        "second": {"reference": {"mode": "live", "path": tiny_model}},
        "uncached": {"reference": {"cache": False}},
        "data": {"reference": {"mode": "data"}, "data": scored},
    }
    for name, settings in others.items():
        assert_same_curve(train(name, lora=lora, **settings, **OVERFIT), expected)


def test_logit_rows_are_the_same_precomputed_or_live(train):
    rows = [
        {"context_with_chat_template": row["prompt"], "multi_chosen_decoded": ["good"], "rejected_decoded": "bad"}
        for row in tiny.pairs(8)
    ]
    cached, live = (train(m, data=rows, objective="ftpo", reference={"mode": m}) for m in ("precompute", "live"))
    assert column(live, "ftpo/mse")[-1] > 0
    assert_same_curve(cached, live)


@pytest.mark.parametrize("mode", ["precompute", "live"])
def test_another_checkpoint_as_the_reference(train, tmp_path, mode):
    other = tiny.saved_model(tmp_path / "other", seed=1)
    run = train(reference={"mode": mode, "path": other}, train={"max_steps": 1})
    of_other = train("of-other", model=other, train={"max_steps": 1})
    gap = column(run, "logps/chosen")[0] - column(of_other, "logps/chosen")[0]
    assert abs(gap) > 0.01
    assert column(run, "rewards/chosen")[0] == pytest.approx(0.1 * gap, rel=1e-3)


def test_the_cache_is_keyed_by_content(train, tmp_path, scored_answers):
    def scored(name, **settings):
        scored_answers.clear()
        train(name, **{"model": tmp_path / "model"} | settings)
        return sum(scored_answers)

    tiny.saved_model(tmp_path / "model")
    assert scored("first") == 20
    assert scored("beta", objective={"beta": 0.5}, optim={"lr": 0.1}) == 0
    assert scored("moved", model=tiny.saved_model(tmp_path / "elsewhere")) == 0
    edited = tiny.pairs(10)
    edited[3]["chosen"] += " w1"
    assert scored("edited", data=edited) == 1
    assert scored("template", data={"path": tmp_path / "pairs.jsonl", "template": "none"}) == 20
    assert scored("precision", model={"path": tmp_path / "model", "precision": "bf16"}) == 20
    tiny.saved_model(tmp_path / "model", seed=1)
    assert scored("overwritten") == 20


def test_an_interrupted_pass_goes_on_where_it_stopped(train, scored_answers, monkeypatch):
    expected, score = train("unbroken", reference={"cache": False}), Engine.score
    scored_answers.clear()
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "score", lambda *args: (os.kill(os.getpid(), signal.SIGTERM), score(*args))[1])
        assert train().status == "stopped"
    assert scored_answers == [8]
    assert_identical(train(resume=True), expected)
    assert scored_answers == [8, 8, 4]


def test_continuing_an_adapter_takes_it_as_the_reference(train, tiny_model):
    first = train("first", lora={"rank": 4}, **OVERFIT)
    assert all(weight.any() for weight in weights_in(first.model_path).values())
    shutil.copy(f"{tiny_model}/config.json", first.model_path)  # as other trainers leave it
    for mode in ("precompute", "live"):
        run = train(mode, model=first.model_path, reference={"mode": mode})
        assert column(run, "loss")[0] == pytest.approx(math.log(2), abs=1e-7)
        assert column(run, "rewards/chosen")[0] == 0
        assert abs(column(run, "logps/rejected")[0] - column(first, "logps/rejected")[0]) > 1
        assert column(run, "grad_norm")[0] > 0
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    frozen = peft.PeftModel.from_pretrained(copy.deepcopy(base), first.model_path)
    with pytest.raises(preftune.InputError, match="is_trainable"):
        train("frozen", model=frozen, tokenizer=tiny.tokenizer())
    loaded = peft.PeftModel.from_pretrained(base, first.model_path, is_trainable=True)
    assert_same_curve(train("loaded", model=loaded, tokenizer=tiny.tokenizer()), run)


def test_a_moving_reference_is_the_blend_of_start_and_policy(train, tiny_model, tmp_path):
    settings = {"optim": {"lr": 1e-2, "schedule": "constant"}}
    moving = train(reference={"sync_every": 2, "sync_alpha": 0.25}, **settings)
    fixed = train("fixed", train={"max_steps": 2}, **settings)
    assert column(moving, "loss")[:2] == pytest.approx(column(fixed, "loss"))

    blend, tuned = map(transformers.AutoModelForCausalLM.from_pretrained, (tiny_model, fixed.model_path))
    with torch.no_grad():
        for start, end in zip(blend.parameters(), tuned.parameters(), strict=True):
            start.copy_(0.75 * start + 0.25 * end)
    of_blend = train("blend", model=blend, tokenizer=tiny.tokenizer(), optim={"lr": 1e-30})
    gap = column(moving, "logps/chosen")[2] - column(of_blend, "logps/chosen")[2]
    assert column(moving, "rewards/chosen")[2] == pytest.approx(0.1 * gap, rel=1e-3)


def test_an_objective_without_a_reference_scores_nothing_beforehand(train, scored_answers):
    assert len(column(train(objective="simpo"), "loss")) == 3
    assert scored_answers == []


@pytest.mark.parametrize("bits", ["4bit", "8bit"])
def test_a_quantised_base_starts_at_ln_2_learns_and_merges(train, tmp_path, bits):
    pytest.importorskip("bitsandbytes")
    model = tiny.saved_model(tmp_path / "wide", hidden_size=64, intermediate_size=64, head_dim=16)
    run = train(model=model, lora={"rank": 4, "quantize": bits}, **OVERFIT)
    assert json.loads((run.path / "run.json").read_text())["scoring_path"] == "shared"
    assert column(run, "loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    assert column(run, "loss")[-1] < 0.3
    exact = train("exact", model=model, lora={"rank": 4}, train={"max_steps": 1})
    assert 0 < abs(column(run, "logps/chosen")[0] - column(exact, "logps/chosen")[0]) < 2
    merged = preftune.export(run, out=tmp_path / "merged", merge=True)
    assert weights_in(merged).keys() == weights_in(tmp_path / "wide").keys()

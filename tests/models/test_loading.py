import math
from types import SimpleNamespace

import pytest
import tiny
import torch
from runs import column
from transformers import AutoConfig, PreTrainedModel

import preftune
from preftune.models.loading import mention_limits
from preftune.scoring import engine


@pytest.mark.parametrize("lora", [{}, {"rank": 2}], ids=["full", "lora"])
def test_a_balancing_loss_that_the_model_asks_for_is_left_out_aloud(train, tmp_path, caplog, lora):
    model = tiny.saved_model(tmp_path / "experts", "mixtral", output_router_logits=True, router_aux_loss_coef=1.0)
    run = train(model=model, lora=lora, train={"max_steps": 1})
    assert "balancing loss is not applied" in caplog.text
    assert column(run, "loss") == pytest.approx([math.log(2)], abs=1e-6)
    assert column(run, "grad_norm")[0] > 0


@pytest.mark.parametrize(("architecture", "said"), [("jetmoe", True), ("deepseek_v3", True), ("llama", False)])
def test_experts_are_noticed_under_each_familys_name(architecture, said, caplog):
    caplog.set_level("INFO", "preftune")
    mention_limits(SimpleNamespace(config=AutoConfig.for_model(architecture)))
    assert ("balancing loss is not applied" in caplog.text) == said


def test_no_kernel_is_fetched_from_the_hub(train, monkeypatch):
    asked = []
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda model, wanted, *_, **__: asked.append(wanted))
    train(train={"max_steps": 1})
    assert set(asked) == {False}


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
def test_a_model_that_is_not_trained_loads_in_its_own_dtype(tmp_path, monkeypatch, stored):
    held, load = set(), engine.load_model

    def noting(spec):
        model = load(spec)
        held.update(weight.dtype for weight in model.parameters())
        return model

    monkeypatch.setattr(engine, "load_model", noting)
    model = {"path": tiny.saved_model(tmp_path / "model", dtype=stored), "precision": "bf16"}  # as on a GPU
    preftune.sample(model=model, data=[{"prompt": "w1"}], out=tmp_path / "out.jsonl", sample={"max_tokens": 2})
    preftune.evaluate(model=model, reference=model["path"], data=tiny.pairs(4), eval={"samples": 0})
    assert held == {stored}

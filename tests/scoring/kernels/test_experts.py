import pytest
import tiny
import torch
from scored import BATCH, assert_same, engine_for, fast, plain
from transformers.integrations import moe

from preftune.models.config import LoraConfig


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_experts_multiply_in_the_precision_of_the_rest(family, dtype, monkeypatch):
    model = tiny.model(family, num_experts_per_tok=4)  # all of them, so that rounding cannot change a token's choice
    expected = plain(model, BATCH)
    engine, product, seen = engine_for(model, dtype=dtype), moe._grouped_mm, set()
    monkeypatch.setattr(moe, "_grouped_mm", lambda x, w, offs: seen.add((x.dtype, w.dtype)) or product(x, w, offs))
    found = fast(engine, BATCH)
    assert seen == {(dtype, dtype)}
    assert {gradient.dtype for gradient in found[1].values()} == {torch.float32}
    assert_same(found, expected, 1e-4 if dtype == torch.float32 else 0.15)


def test_a_callers_model_gets_its_own_forwards_back():
    model = tiny.model("qwen3_moe")
    engine = engine_for(model, lora=LoraConfig(rank=2, experts=True))
    assert "preftune_forward" in vars(model.model.layers[0].mlp.experts)
    engine.release()
    assert not any("forward" in vars(module) or hasattr(module, "preftune_forward") for module in model.modules())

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


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_small_adapter_on_experts_in_bf16_is_not_rounded_away(family):
    def gain(dtype):
        """Of one small step up the gradient, over many tokens so that the rounding of activations cancels."""
        model = tiny.model(family, num_experts_per_tok=4).bfloat16()
        engine = engine_for(model, dtype=dtype, lora=LoraConfig(rank=2, experts=True, targets="q_proj"))
        experts = model.model.layers[0].mlp.experts
        states = torch.randn(20000, 32, generator=torch.Generator().manual_seed(0))
        routed = states, torch.arange(4).expand(len(states), 4), torch.full((len(states), 4), 0.25)
        with torch.autocast("cpu", enabled=dtype != torch.float32):
            before = experts(*routed)
            direction = before.detach().sign()
            (before * direction).sum().backward()
            for weight in engine.trainable().values():
                if weight.grad is not None:
                    weight.data += 1e-4 * weight.grad.sign()
        with torch.autocast("cpu", enabled=dtype != torch.float32):
            return float(((experts(*routed) - before) * direction).sum().detach())

    assert gain(torch.bfloat16) == pytest.approx(gain(torch.float32), rel=0.1)

"""New adapters go where they were asked to, and whatever peft saved comes out again."""

import json
import math

import peft
import pytest
import tiny
import torch
from runs import column, weights_in
from scored import BATCH, assert_same, engine_for, fast, plain
from transformers import AutoModelForCausalLM

import preftune
from preftune import InputError
from preftune.models.config import LoraConfig
from preftune.models.rounding import Rounding

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers|ensure_weight_tying)")

IDS = torch.tensor([[59, 5, 3, 9, 56, 7, 1, 4, 4, 20, 60]])
TIED = {"ensure_weight_tying": True}
SAVED_BY_PEFT = {
    "own embeddings": {},
    "added tokens": {},
    "adapted embeddings": {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
    "whole head": {"modules_to_save": ["lm_head", "norm"]},
    "tied whole embeddings": {"modules_to_save": ["embed_tokens"]} | TIED,
    "tied adapted embeddings": {"target_modules": ["q_proj", "embed_tokens"]} | TIED,
    "some tokens": {"trainable_token_indices": [3, 5]},
    "biases": {"bias": "all"},
    "dora": {"use_dora": True, "rank_pattern": {"q_proj": 3}},
}


def base_model(folder, kind):
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    if kind == "added tokens":
        model.resize_token_embeddings(70, mean_resizing=False)
    return model


def saved_adapter(folder, kind):
    base = tiny.saved_model(folder / "base", tie_word_embeddings=True, attention_bias=True)
    model = base_model(base, kind)
    model.get_input_embeddings().weight.data += 0.1 * torch.randn(1, 32) * (kind in list(SAVED_BY_PEFT)[:3])
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"]} | SAVED_BY_PEFT[kind]))
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(folder / "adapter", save_embedding_layers=kind == "own embeddings" or "auto")
    return base, folder / "adapter"


@pytest.mark.parametrize("kind", SAVED_BY_PEFT)
def test_whatever_peft_saved_comes_out_again(kind, train, tmp_path):
    base, adapter = saved_adapter(tmp_path, kind)

    def logits(folder):
        return peft.PeftModel.from_pretrained(base_model(base, kind), folder)(IDS).logits

    run = train(model=str(adapter), optim={"lr": 1e-9})
    for result in (run.model_path, preftune.export(run.path, out=tmp_path / "exported")):
        torch.testing.assert_close(weights_in(result), weights_in(adapter))
        torch.testing.assert_close(logits(result), logits(adapter))
    merged = AutoModelForCausalLM.from_pretrained(preftune.export(run.path, out=tmp_path / "merged", merge=True))
    torch.testing.assert_close(merged(IDS).logits, logits(adapter), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", [kind for kind in SAVED_BY_PEFT if kind.startswith("tied")])
def test_tied_adapters_reload_as_they_were_trained(kind, train, tmp_path, monkeypatch):
    base, adapter = saved_adapter(tmp_path, kind)
    engines = []
    monkeypatch.setattr("preftune.scoring.engine.Engine.release", lambda engine: engines.append(engine))
    run = train(model=str(adapter), optim={"lr": 1e-2})
    with engines[0].scorer.own_attention() as model:
        trained = model(IDS).logits
    for result in (run.model_path, preftune.export(run.path, out=tmp_path / "exported")):
        reloaded = peft.PeftModel.from_pretrained(base_model(base, kind), result)
        torch.testing.assert_close(reloaded(IDS).logits, trained, atol=1e-4, rtol=1e-4)


def test_a_callers_own_peft_model_is_saved_as_peft_would(train, tmp_path):
    base, adapter = saved_adapter(tmp_path, "adapted embeddings")
    model = peft.PeftModel.from_pretrained(base_model(base, None), adapter, is_trainable=True)
    run = train(model=model, tokenizer=tiny.tokenizer(), optim={"lr": 1e-9})
    torch.testing.assert_close(weights_in(run.model_path), weights_in(adapter))


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("llama", {"variant": "dora"}),
        ("gpt2", {"variant": "rslora"}),
        *((family, {"experts": True}) for family in ("qwen3_moe", "gpt_oss", "deepseek_v3", "nemotron_h", "llama4")),
    ],
)
def test_variants_and_experts_equal_pefts_own_computation(family, lora, tmp_path):
    engine = engine_for(tiny.model(family), lora=LoraConfig(rank=2, **lora))
    for weight in engine.trainable().values():
        weight.data += 0.05 * torch.randn_like(weight)
    engine.save(tmp_path, Rounding())
    described = json.loads((tmp_path / "adapter_config.json").read_text())
    assert (described["use_dora"], described["use_rslora"]) == tuple(
        lora.get("variant") == v for v in ("dora", "rslora")
    )
    assert any(".experts." in name for name in engine.trainable()) == lora.get("experts", False)
    assert not any(".gate." in name or ".router." in name for name in engine.trainable())
    reloaded = peft.PeftModel.from_pretrained(tiny.model(family), tmp_path, is_trainable=True).eval()
    assert_same(fast(engine, BATCH), plain(reloaded, BATCH))


@pytest.mark.parametrize("layers", [2, 8], ids=["few names", "names that peft shortens"])
def test_experts_are_not_adapted_unasked_nor_when_the_adapter_loads(layers, tmp_path):
    """peft reads `down_proj` as the experts' stack too, where a dense layer of that name is meant."""
    model = tiny.model("deepseek_v3", num_hidden_layers=layers)
    engine = engine_for(model, lora=LoraConfig(rank=2))
    engine.save(tmp_path, Rounding())
    reloaded = peft.PeftModel.from_pretrained(tiny.model("deepseek_v3", num_hidden_layers=layers), tmp_path)
    assert {name for name, _ in reloaded.named_parameters() if "lora_" in name} == engine.trainable().keys()
    assert any("shared_experts.down_proj" in name for name in engine.trainable())
    assert not any(".experts." in name for name in engine.trainable())


def test_a_regular_expression_picks_whole_names_in_the_decoder():
    engine = engine_for(
        tiny.model("gemma3"), lora=LoraConfig(rank=2, targets=[r".*\.0\..*\.[qv]_proj", "1.mlp.up_proj"])
    )
    adapted = {name.partition("model.model.")[2].partition(".lora_")[0] for name in engine.trainable()}
    wanted = "0.self_attn.q_proj", "0.self_attn.v_proj", "1.mlp.up_proj"
    assert adapted == {f"model.language_model.layers.{name}" for name in wanted}


@pytest.mark.parametrize(
    ("family", "lora", "message"),
    [
        ("llama", {"targets": "[qv]_proj"}, "must match a whole name, such as model.layers"),
        ("llama", {"targets": "(q_proj"}, "neither a name nor a regular expression"),
        ("llama", {"experts": True}, "has no stacked experts"),
        ("gemma3", {"targets": "fc1"}, "only in a tower"),
        ("qwen3_moe", {"targets": ["q_proj", "down_proj"]}, "set lora.experts=true"),
        ("qwen3_moe", {"experts": True, "variant": "dora"}, "no DoRA for stacked experts"),
        ("llama", {"rank": None, "variant": "dora"}, "lora.variant describes a new adapter"),
    ],
)
def test_a_wrong_target_is_named_before_the_weights_load(family, lora, message, train, tmp_path):
    model = tiny.saved_model(tmp_path / "model", family)
    (tmp_path / "model" / "model.safetensors").write_bytes(b"not weights")
    with pytest.raises(InputError, match=message):
        train(model=model, lora={"rank": 2} | lora)


@pytest.mark.parametrize("lora", [{"rank": 2}, {"rank": 2, "quantize": "4bit"}, {}], ids=["lora", "qlora", "full"])
def test_a_reference_with_the_policys_weights_gives_its_scores(lora, train, tiny_model, tmp_path):
    reference = tiny_model
    if not lora:  # an adapter that does nothing yet, beside a policy that is held in fp32
        fresh = peft.get_peft_model(base_model(tiny_model, None), peft.LoraConfig(target_modules=["q_proj"]))
        fresh.save_pretrained(reference := str(tmp_path / "adapter"))
    model = {"path": tiny_model, "precision": "bf16"}
    run = train(model=model, lora=lora, reference={"path": reference}, train={"max_steps": 1})
    assert column(run, "loss") == pytest.approx([math.log(2)], abs=1e-6)

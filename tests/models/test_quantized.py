"""Checkpoints that come quantised, written here as their makers' tools write them."""

import json

import peft
import pytest
import tiny
import torch
from bitsandbytes.functional import dequantize_4bit
from runs import column, weights_in
from safetensors.torch import save_file
from scored import BATCH, assert_same, fast, logp, plain
from transformers import AutoModelForCausalLM

import preftune
from preftune import InputError
from preftune.models import quantized
from preftune.models.config import LoraConfig, ModelConfig
from preftune.models.precision import Precision
from preftune.models.rounding import Rounding
from preftune.models.source import find_model
from preftune.scoring.engine import EngineSpec, whole_engine

IDS = torch.tensor([[59, 5, 3, 9, 56, 7, 1]])


def as_fp8(key, weight):
    if "_proj.weight" not in key:
        return {key: weight}
    scales = torch.full([size // 16 for size in weight.shape], 2**-7)
    return {key: (weight * 2**7).to(torch.float8_e4m3fn), f"{key}_scale_inv": scales}


def as_mxfp4(key, weight):
    if not key.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {key: weight}
    shape = len(weight), weight.shape[2], weight.shape[1] // 32
    blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
    return {f"{key}_blocks": blocks, f"{key}_scales": torch.full(shape, 122, dtype=torch.uint8)}


METHODS = {
    "fp8": ("llama", as_fp8, {"weight_block_size": [16, 16]}),
    "mxfp4": ("gpt_oss", as_mxfp4, {}),
}


def checkpoint(folder, family, convert, **described):
    tiny.saved_model(folder, family, intermediate_size=32)
    tensors = {name: value for item in weights_in(folder).items() for name, value in convert(*item).items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": described}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("lora", [{}, {"rank": 2}], ids=["full", "lora"])
def test_they_are_dequantised_train_and_load_again(method, lora, train, tmp_path, caplog):
    family, convert, described = METHODS[method]
    model = checkpoint(tmp_path / "model", family, convert, quant_method=method, **described)
    run = train(model=model, lora=lora, optim={"lr": 1e-9})
    assert lora or "are dequantised" in caplog.text

    def load(folder):  # on a CPU, transformers dequantises too
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).float()

    whole = preftune.export(run.path, out=tmp_path / "whole", merge=bool(lora))
    result = peft.PeftModel.from_pretrained(load(model), run.model_path) if lora else load(run.model_path)
    for trained in (result, load(whole)):
        torch.testing.assert_close(trained(IDS).logits, load(model)(IDS).logits)
    assert "quantization_config" not in json.loads((whole / "config.json").read_text())


@pytest.mark.parametrize(
    ("method", "lora", "message"),
    [
        ("vptq", {}, "quantised with vptq.*Name the unquantised model"),
        ("unheard-of", {}, "cannot load weights quantised with unheard-of"),
        ("fp8", {"quantize": "4bit"}, "quantised already, with fp8"),
    ],
)
def test_what_cannot_train_is_refused(method, lora, message, train, tmp_path):
    model = checkpoint(tmp_path / "model", "llama", as_fp8, quant_method=method)
    with pytest.raises(InputError, match=message):
        train(model=model, lora={"rank": 2} | lora)


def test_quantised_weights_load_onto_the_runs_device():
    config, device = tiny.model().config, torch.device("cuda", 3)
    config.quantization_config = {"quant_method": "fp8"}
    for dequantize in (False, True):
        arguments = quantized.loading_arguments(config, LoraConfig(), device, torch.bfloat16, dequantize=dequantize)
        assert arguments["device_map"] == {"": device}


def test_qlora_has_the_gradients_of_its_dequantised_base(tmp_path, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)  # where its default kernel has none
    source = find_model(ModelConfig(path=tiny.saved_model(tmp_path / "base", hidden_size=64, intermediate_size=64)))
    engine = whole_engine(EngineSpec(source, LoraConfig(rank=2, quantize="4bit"), torch.device("cpu"), Precision()))
    for weight in engine.trainable().values():
        weight.data += 0.05 * torch.randn_like(weight)
    engine.save(tmp_path / "adapter", Rounding())
    base = AutoModelForCausalLM.from_pretrained(source.base)
    for name, layer in engine.scorer.model.get_base_model().named_modules():
        if hasattr(layer, "base_layer"):
            packed = layer.base_layer.weight
            base.get_submodule(name).weight.data = dequantize_4bit(packed.data, packed.quant_state)
    expected = plain(peft.PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True), BATCH)
    assert_same(fast(engine, BATCH), expected)


def test_qlora_says_that_stacked_experts_stay_wide(train, tmp_path, caplog):
    train(model=tiny.saved_model(tmp_path / "model", "qwen3_moe"), lora={"rank": 2, "quantize": "4bit"})
    assert f"cannot quantise stacked experts, so {2 * 4 * 3 * 16 * 32:,} weights" in caplog.text


@pytest.mark.parametrize(("family", "stored"), [("llama", False), ("gpt2", False), ("llama", True)])
def test_a_merged_qlora_is_the_model_that_was_judged(train, tmp_path, family, stored):
    start = tiny.saved_model(tmp_path / "base", family, hidden_size=64, intermediate_size=64)
    if stored:
        arguments = quantized.loading_arguments(
            tiny.model().config, LoraConfig(quantize="4bit"), torch.device("cpu"), torch.float32, dequantize=False
        )
        AutoModelForCausalLM.from_pretrained(start, **arguments).save_pretrained(start := tmp_path / "packed")
        tiny.tokenizer().save_pretrained(start)
    rows = [{"prompt_ids": [3, 4], "chosen_ids": [5, 6], "rejected_ids": [7]}]
    run = train(
        model=start, lora={"rank": 2, "quantize": None if stored else "4bit"}, eval={"data": rows, "samples": 0}
    )
    merged = AutoModelForCausalLM.from_pretrained(preftune.export(run, out=tmp_path / "merged", merge=True))
    assert logp(merged, [3, 4], [5, 6]) == pytest.approx(column(run, "logps/chosen", "val")[-1], abs=1e-4)

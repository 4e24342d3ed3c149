"""Each family, saved as the Hub holds it: exact gradients, shared prefixes, and a result in the class it came in."""

import json
import re
from pathlib import Path

import peft
import pytest
import tiny
import torch
from runs import weights_in
from safetensors.torch import save_file
from scored import BATCH, assert_same, fast, plain

import preftune
from preftune.models import architecture
from preftune.models.config import LoraConfig, ModelConfig
from preftune.models.precision import Precision
from preftune.models.rounding import Rounding
from preftune.models.source import find_model
from preftune.scoring.engine import EngineSpec, whole_engine

UNSHARED = {"bloom", "jamba"}  # attention that is not behind transformers' interface, and the first Mamba's scan
# Past the 64 tokens at which a delta rule hands its state on.
LONG = tiny.example([token % 50 for token in range(70)], [1] * 70, [1] * 62 + [2, 3], [4, 5])
IDS = torch.tensor([[59, 5, 3, 9, 56, 7, 1, 4, 4, 20, 60]])
EXTRA = {"mtp.fc.weight": torch.arange(6.0).view(2, 3)}
LORAS = {"full": {}, "lora": {"rank": 4}}


@pytest.fixture(scope="module", params=tiny.FAMILIES)
def family(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    tiny.saved_model(folder, request.param)
    save_file(weights_in(folder) | EXTRA, folder / "model.safetensors", metadata={"format": "pt"})
    if request.param in tiny.MULTIMODAL:
        (folder / "preprocessor_config.json").write_text(json.dumps({"patch_size": 4}))
    return request.param, folder


def load(name, base, result=None):
    """As the user will."""
    if result and (result / "adapter_config.json").exists():
        return peft.PeftModel.from_pretrained(load(name, base), result, is_trainable=True).eval()
    model, loading = tiny.auto_class(name).from_pretrained(
        result or base, attn_implementation="eager", output_loading_info=True
    )
    assert not loading["missing_keys"]
    return model


@pytest.mark.parametrize("lora", LORAS)
def test_gradients_equal_the_plain_computation(family, lora, tmp_path, expect_fallback):
    name, folder = family
    if name in UNSHARED:
        expect_fallback("plain path")
    source = find_model(ModelConfig(path=str(folder)))
    engine = whole_engine(EngineSpec(source, LoraConfig(**LORAS[lora]), torch.device("cpu"), Precision()))
    for weight in engine.trainable().values():
        weight.data += 0.03 * torch.randn_like(weight)
    engine.save(tmp_path, Rounding())
    assert_same(fast(engine, [*BATCH, LONG]), plain(load(name, folder, tmp_path), [*BATCH, LONG]))
    assert engine.scorer.path == ("rows" if name in UNSHARED else "shared")
    assert engine.scorer.attention.kernel == ("sdpa" if name in UNSHARED else "blocks")


@pytest.mark.parametrize("lora", LORAS)
def test_the_result_is_the_trained_model_in_its_own_class(family, lora, train, tmp_path, monkeypatch, expect_fallback):
    name, folder = family
    if name in UNSHARED:
        expect_fallback("plain path")
    engines = []
    monkeypatch.setattr("preftune.scoring.engine.Engine.release", lambda engine: engines.append(engine))
    optim = {"lr": 1e-2, "weight_decay": 0.1, "warmup": 0}
    run = train(model=str(folder), tokenizer=tiny.tokenizer(), lora=LORAS[lora], optim=optim, train={"max_steps": 1})
    record = json.loads((run.path / "run.json").read_text())
    assert record["scoring_path"] == ("rows" if name in UNSHARED else "shared")

    start = load(name, folder)
    with engines[0].scorer.own_attention() as trained:
        logits = trained(IDS).logits
    assert (logits - start(IDS).logits).abs().max() > 1e-3
    whole = preftune.export(run.path, out=tmp_path / "exported", merge=lora == "lora")
    for result in (run.model_path, whole):
        torch.testing.assert_close(load(name, folder, result)(IDS).logits, logits, atol=1e-4, rtol=1e-4)
        assert (result / "preprocessor_config.json").exists() == (name in tiny.MULTIMODAL)

    assert not any(map(tiny.IN_TOWER.search, engines[0].trainable()))
    source = weights_in(folder)
    untouched = [*EXTRA, *filter(tiny.IN_TOWER.search, source)]
    assert (len(untouched) > 1) == (name in tiny.MULTIMODAL)
    for result in (whole, run.model_path)[: 1 + (lora == "full")]:
        saved = weights_in(result)
        assert saved.keys() == source.keys()
        assert all(torch.equal(saved[key], source[key]) for key in untouched)
        assert json.loads((result / "config.json").read_text())["architectures"] == [type(start).__name__]


def table_row(name):
    model = tiny.model(name)
    config = model.config.get_text_config()
    layers = {type(module).__name__ for module in model.modules()}
    traits = {
        "towers": name in tiny.MULTIMODAL,
        "delta nets": any("DeltaNet" in layer for layer in layers),
        "Mamba2": any("Mamba" in layer or "Mixer" in layer for layer in layers) and name != "jamba",
        "Mamba": name == "jamba",
        "convolutions": any("ShortConv" in layer for layer in layers),
        "chunked attention": getattr(config, "attention_chunk_size", None),
        "reused keys": architecture.reuses_keys(config),
        "experts": architecture.stacked_experts(model),
    }
    has = ", ".join(trait for trait, present in traits.items() if present)
    return f"| `{name}` | `{type(model).__name__}` | {has} | {'no' if name in UNSHARED else 'yes'} |"


def test_the_docs_list_these_families():
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    listed = re.findall(r"^\| `\w+` \| `\w+` \|.*", page, re.MULTILINE)
    expected = [table_row(name) for name in sorted(tiny.FAMILIES)]
    assert listed == expected, "The table should be:\n" + "\n".join(expected)

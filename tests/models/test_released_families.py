"""Runs and adapters that the first release made of models which now load or adapt otherwise."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import tiny
import torch
from runs import weights_in
from transformers import AutoModelForCausalLM

import preftune

RUNS = ["qwen3_5-full", "qwen3_5-lora", "gemma3-lora", "deepseek_v3-lora"]
IDS = torch.tensor([[59, 5, 3, 9, 56, 7, 1]])


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1/families", tmp_path / "stored"))


def text_weights(folder):
    """Text never reached the tower, so the adapter on it did nothing. A decoder loads with or without its prefix."""
    return {key.replace("language_model.", ""): x for key, x in weights_in(folder).items() if "vision" not in key}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_goes_on_as_it_began_and_exports(name, caplog):
    preftune.export(name, out="before")
    run = preftune.train(f"{name}/config.yaml", out=name, resume=True)
    assert ("made for the decoder alone" in caplog.text) == name.startswith("qwen3_5")
    expected = text_weights(Path(f"{name}-finished"))
    for folder in (run.model_path, preftune.export(name, out="after")):
        tiny.assert_close_tensors(text_weights(folder), expected, 1e-3)
    assert text_weights(Path("before")).keys() == expected.keys()
    assert not json.loads((run.path / "run.json").read_text())["own_class"]


@pytest.mark.parametrize("name", RUNS[1:])
def test_an_adapter_trains_on_and_keeps_every_tensor(name):
    def logits(adapter):
        base = AutoModelForCausalLM.from_pretrained(name.removesuffix("-lora"))
        return peft.PeftModel.from_pretrained(base, adapter)(IDS).logits

    model = {"path": f"{name}/model", "tokenizer": "gemma3"}
    run = preftune.train(model=model, data="pairs.jsonl", out="more", optim={"lr": 1e-9})
    assert weights_in(run.model_path).keys() == weights_in(Path(name, "model")).keys()
    torch.testing.assert_close(logits(run.model_path), logits(f"{name}/model"))

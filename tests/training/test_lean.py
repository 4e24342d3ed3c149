"""Weights in bf16 with residuals, and AdamW with 8-bit state."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
import transformers
from runs import Crash, assert_identical, assert_same_weights, column, crash_at, weights_in

import preftune
from preftune.models import residuals
from preftune.training import lean
from preftune.training.config import OptimConfig

WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "initializer_range": 0.02}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return tiny.saved_model(tmp_path_factory.mktemp("wide"), dtype=torch.bfloat16, tie_word_embeddings=True, **WIDE)


def lean_settings(model, name="adamw8bit", **optim):
    return {"model": {"path": model, "weights": "bf16"}, "optim": {"name": name} | optim}


def update(run, start):
    before, after = weights_in(Path(start)), weights_in(run.model_path)
    return torch.cat([(after[name] - before[name].float()).flatten() for name in sorted(before)])


def test_a_residual_keeps_every_bit_but_the_last_of_a_tie():
    ties = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8])
    values = torch.cat(
        [ties, torch.tensor([0.0, -0.0, 1e-42, 2 - 2**-23]), torch.randn(9999) * torch.logspace(-9, 3, 9999)]
    )
    rounded, residual = torch.empty_like(values, dtype=torch.bfloat16), torch.empty_like(values, dtype=torch.int16)
    residuals.split(values, rounded, residual)
    assert torch.equal(rounded, values.bfloat16())
    lost = values.view(torch.int32) - residuals.join(rounded, residual).view(torch.int32)
    assert lost[:7].tolist() == [1, 0, 1, 0, 0, 0, 0]
    assert lost.abs().max() == 1


@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_given_the_same_gradients_bf16_weights_move_as_fp32_ones(name, monkeypatch):
    monkeypatch.setattr(lean, "SLICE", 2 * lean.BLOCK)
    torch.manual_seed(0)
    first = (0.02 * torch.randn(37, 50)).bfloat16()
    exact, rounded = torch.nn.Parameter(first.float()), torch.nn.Parameter(first.clone())
    residuals.add_residual(rounded)
    ours = lean.LeanUpdate({"weight": rounded}, OptimConfig(name=name, lr=2e-6, weight_decay=0.1))
    plain = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[name]([exact], lr=2e-6, weight_decay=0.1)
    for number in range(1, 6):
        rounded.grad = torch.randn_like(rounded)
        exact.grad = rounded.grad.float() / 2
        ours.step(number, 2e-6, 0.5)
        plain.step()
    tiny.assert_close_tensors({"": residuals.in_fp32(rounded) - first}, {"": exact.detach() - first}, 5e-3)


def test_at_a_usual_learning_rate_the_lean_update_is_the_fp32_one(train, start, monkeypatch):
    def exact_update(run):
        return update(SimpleNamespace(model_path=preftune.export(run, out=run.path / "fp32", dtype="fp32")), start)

    monkeypatch.setattr(lean, "SLICE", 16 * lean.BLOCK)
    common, optim = {"data": tiny.pairs(80), "train": {"batch_size": 4}}, {"lr": 2e-6, "schedule": "constant"}
    expected = exact_update(train("fp32", model=start, optim=optim, **common))
    run = train(**lean_settings(start, **optim), **common)
    found = exact_update(run)
    assert torch.cosine_similarity(found, expected, 0) > 0.95
    assert float(found.norm() / expected.norm()) == pytest.approx(1, abs=0.1)
    stored = sum(file.stat().st_size for file in (run.path / "checkpoints" / "step-20").iterdir())
    assert 6 < stored / len(found) < 6.5


@pytest.mark.parametrize("name", ["adamw", "adamw8bit"])
@pytest.mark.parametrize("lora", [{}, {"rank": 2}], ids=["full", "lora"])
def test_it_resumes_exactly_and_exports_what_it_saved(train, start, tmp_path, name, lora):
    settings = lean_settings(start, name, lr=2e-6) | {"lora": lora, "checkpoint": {"every": 1}}
    expected = train("unbroken", **settings)
    with pytest.raises(Crash):
        train(callbacks=[crash_at(2)], **settings)
    assert_identical(train(resume=True, **settings | {"model": start}), expected)  # `auto` follows the run
    assert_same_weights(preftune.export(expected, out=tmp_path / "out"), expected.model_path)
    assert {weight.dtype for weight in weights_in(expected.model_path).values()} == {
        torch.float32 if lora else torch.bfloat16
    }


def test_an_fp32_start_keeps_its_low_bits_from_a_file_and_in_place(train, tiny_model):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    from_file = train("file", **lean_settings(tiny_model, lr=1e-7))
    train("loaded", **lean_settings(loaded, lr=1e-7), tokenizer=tiny.tokenizer())
    assert 0 < update(from_file, tiny_model).abs().max() < 1e-6
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(from_file.model_path)
    torch.testing.assert_close(loaded.state_dict(), reloaded.state_dict(), atol=0, rtol=0)


def test_a_callers_model_keeps_its_bits_when_scored_or_refused(tmp_path):
    model = tiny.model("bloom")
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    settings = {"data": tiny.pairs(2), "tokenizer": tiny.tokenizer()}
    section = {"path": model, "weights": "bf16"}
    preftune.score(model=section | {"share_prefixes": False}, out=tmp_path / "scores.jsonl", **settings)
    with pytest.raises(preftune.InputError, match="cannot share prefixes"):
        preftune.train(model=section | {"share_prefixes": True}, out=tmp_path / "run", **settings)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=2e-7)


def test_8_bit_state_beside_fp32_weights(train):
    run, expected = train(optim={"name": "adamw8bit"}), train("adamw")
    assert column(run, "loss") == pytest.approx(column(expected, "loss"), rel=0.01)
    assert column(run, "loss")[-1] < 0.69
    assert json.loads((run.path / "run.json").read_text())["weights"] == "fp32"


def test_settings_that_would_lose_updates_are_refused(train, tiny_model):
    with pytest.raises(preftune.InputError, match="cannot compute in fp16"):
        train(model={"path": tiny_model, "weights": "bf16", "precision": "fp16"})
    with pytest.raises(preftune.InputError, match=r"reference\.sync_every"):
        train(**lean_settings(tiny_model), reference={"sync_every": 1})
    train()
    with pytest.raises(preftune.InputError, match="started with fp32"):
        train(**lean_settings(tiny_model, "adamw"), resume=True)


def test_a_wrong_8_bit_kernel_stops_the_run_at_once(train, monkeypatch):
    monkeypatch.setattr("bitsandbytes.functional.optimizer_update_8bit_blockwise", lambda *_: None)
    with pytest.raises(preftune.InputError, match="adamw8bit does not work on this cpu: its update differs"):
        train(optim={"name": "adamw8bit"})


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
def test_the_8_bit_kernel_on_a_gpu():
    assert lean.check_8bit_kernel(torch.device("cuda")) is None  # it raises where the update differs from AdamW's

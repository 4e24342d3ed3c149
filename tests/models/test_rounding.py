"""What is saved in 16 bits keeps the update, as plain transformers loads it."""

from pathlib import Path

import peft
import pytest
import tiny
import torch
from runs import assert_same_weights, column, weights_in
from transformers import AutoModelForCausalLM

import preftune
from preftune.models.rounding import Rounding

HALF = torch.bfloat16
UNSEEN = tiny.pairs(24, seed=7)


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """Wide enough for rounding errors to cancel."""
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128, "initializer_range": 0.02}
    return tiny.saved_model(tmp_path_factory.mktemp("half"), dtype=HALF, tie_word_embeddings=True, **sizes)


@torch.no_grad()
def margin(model):
    """In fp32, so that only the weights' rounding shows."""
    tokenizer, model, total = tiny.tokenizer(), model.float(), 0.0
    for row in UNSEEN:
        for side, sign in (("chosen", 1), ("rejected", -1)):
            texts = f"<s><user> {row['prompt']} </s><assistant>", f"{row[side]} </s>"
            ids = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
            total += sign * float(tiny.plain_token_logps(model, *ids).sum())
    return 0.1 * total / len(UNSEEN)


def served(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=HALF)


@pytest.mark.parametrize("dtype", [HALF, torch.float16])
def test_rounding_takes_a_neighbour_and_is_right_on_average(dtype):
    start = torch.randn(1000, 500, generator=torch.Generator().manual_seed(0)).to(dtype)
    gap = start.nextafter(torch.full_like(start, torch.inf)).float() - start.float()
    rounding = Rounding(dtype, seed="a")
    moves = (rounding("w", start.float() + gap / 32).float() - start.float()) / gap
    assert moves.unique().tolist() == [0, 1]
    assert float(moves.mean()) == pytest.approx(1 / 32, rel=0.03)
    assert torch.equal(rounding("w", start.float()), start)


@pytest.mark.parametrize(
    ("lora", "precision", "rate"),
    [({}, "fp32", 2e-6), ({}, "bf16", 1e-5), ({"rank": 8}, "fp32", 5e-5), ({"rank": 8}, "bf16", 1e-4)],
    ids=["full", "full in bf16", "merged", "merged in bf16"],
)
def test_the_served_model_has_the_reported_margin(train, start, tmp_path, lora, precision, rate):
    settings = {"data": tiny.pairs(24), "eval": {"data": UNSEEN, "samples": 0}, "optim": {"lr": rate}}
    run = train(model={"path": start, "precision": precision}, lora=lora, **settings)
    out = preftune.export(run, out=tmp_path / "out", merge=bool(lora))
    assert weights_in(out).keys() == weights_in(Path(start)).keys()
    assert (
        {weight.dtype for weight in weights_in(out).values()}
        == {AutoModelForCausalLM.from_pretrained(out).dtype}
        == {HALF}
    )
    if not lora:
        assert_same_weights(out, run.model_path)
    before, reported = margin(served(start)), column(run, "rewards/margins", "val")[-1]
    if lora and precision == "bf16":  # so small a margin is a tenth off when computed in bf16, whatever is saved
        exact = preftune.export(run, out=tmp_path / "exact", merge=True, dtype="fp32")
        in_fp32 = margin(AutoModelForCausalLM.from_pretrained(exact)) - before
        assert in_fp32 == pytest.approx(reported, rel=0.15)
        assert margin(served(out)) - before == pytest.approx(in_fp32, rel=0.05)
    else:
        assert margin(served(out)) - before == pytest.approx(reported, rel=0.1)
    if precision == "fp32":
        exact = preftune.export(run, out=tmp_path / "exact", merge=bool(lora), dtype="fp32")
        assert margin(served(exact)) - before < 0.7 * reported  # which is what rounding to nearest leaves


def test_what_an_adapter_trains_whole_survives_a_base_in_bf16(train, start):
    lora = {"rank": 1, "targets": "q_proj", "also_train": "down_proj"}
    run = train(model=start, lora=lora, data=tiny.pairs(24), eval={"data": UNSEEN, "samples": 0}, optim={"lr": 4e-6})
    gain = margin(peft.PeftModel.from_pretrained(served(start), run.model_path)) - margin(served(start))
    assert gain == pytest.approx(column(run, "rewards/margins", "val")[-1], rel=0.1)


def test_a_later_stage_starts_from_exact_weights_and_saves_as_the_first(train, tmp_path):
    settings = {"eval": {"data": UNSEEN, "samples": 0}, "optim": {"lr": 1e-5}}
    first = train(model=tiny.saved_model(tmp_path / "start", dtype=HALF), **settings)
    second = train("second", model=preftune.export(first, out=tmp_path / "exact", dtype="fp32"), **settings)
    assert column(second, "logps/chosen", "val")[0] == pytest.approx(column(first, "logps/chosen", "val")[-1], abs=1e-5)
    assert {weight.dtype for weight in weights_in(second.model_path).values()} == {HALF}

"""`export --dtype`, against the exported files as transformers loads them."""

import json
import shutil

import peft
import pytest
import tiny
import torch
from evaluation import cases
from runs import weights_in
from transformers import AutoModelForCausalLM

import preftune

UNSEEN = tiny.pairs(24, seed=7)


def margin(model):
    tokenizer, total = tiny.tokenizer(), 0.0
    for row in UNSEEN:
        for side, sign in (("chosen", 1), ("rejected", -1)):
            texts = f"<s><user> {row['prompt']} </s><assistant>", f"{row[side]} </s>"
            ids = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
            with torch.no_grad():
                total += sign * float(tiny.plain_token_logps(model, *ids).sum())
    return total / len(UNSEEN)


def result_in(folder):
    return json.loads((folder / "rescoring.json").read_text())


@pytest.mark.parametrize(
    ("name", "dtype", "lora", "merge"),
    [
        ("bf16", torch.bfloat16, {}, False),
        ("fp16", torch.float16, {"rank": 2}, True),
        ("bf16", torch.bfloat16, {"rank": 2}, False),
    ],
    ids=["full", "merged", "adapter"],
)
def test_the_gain_is_that_of_the_files_as_they_load(tune, speaker, tmp_path, caplog, name, dtype, lora, merge):
    held_out = {"holdout": None, "data": tiny.write_rows(tmp_path / "unseen.jsonl", UNSEEN), "samples": 0}
    run = tune(tiny.pairs(96), lora=lora, optim={"lr": 1e-2 if lora else 1e-3}, eval=held_out)
    out = preftune.export(run, out=tmp_path / "out", dtype=name, merge=merge)
    assert {weight.dtype for weight in weights_in(out).values()} == {dtype}
    start = AutoModelForCausalLM.from_pretrained(speaker, dtype=dtype)
    before = margin(start)
    served = (
        peft.PeftModel.from_pretrained(start, out) if lora and not merge else AutoModelForCausalLM.from_pretrained(out)
    )
    assert served.dtype == dtype
    result = result_in(out)
    assert result["gain"] == pytest.approx(margin(served) - before, rel=0.03)
    assert result["gain_fp32"] == pytest.approx(cases.result_of(run)["rewards/margins"] / 0.1, rel=1e-3)
    assert result["gain_left"] == pytest.approx(1, abs=0.05)
    assert result["gain_left"] == pytest.approx(result["gain"] / result["gain_fp32"])
    assert f"In {name}, {result['gain_left']:.0%} (" in caplog.text
    assert "--dtype fp32" not in caplog.text


def test_what_cannot_be_measured_is_said_and_still_exported(train, command, tmp_path, caplog):
    start = tiny.saved_model(tmp_path / "start")
    run = train(model=start, optim={"lr": 1e-12})
    assert not (preftune.export(run, out=tmp_path / "a", dtype="bf16") / "rescoring.json").exists()
    assert "is not measured. The run has no held-out data to be found. Pass --data" in caplog.text
    assert result_in(preftune.export(run, out=tmp_path / "b", dtype="bf16", data=UNSEEN))["gain_left"] is None
    assert "no clear gain" in caplog.text

    moved, unseen = shutil.move(start, tmp_path / "moved"), tiny.write_rows(tmp_path / "unseen.jsonl", UNSEEN)
    refusals = {
        "Name it as --model": ("--dtype", "bf16", "--data", unseen),
        "expected bf16": ("--dtype", "int8"),
        "Add --dtype": ("--data", unseen),
    }
    for message, arguments in refusals.items():
        status, _, said = command("export", run.path, "--out", tmp_path / "c", *arguments)
        assert (status, message in said, (tmp_path / "c").exists()) == (2, True, False), said
    assert (
        command("export", run.path, "--out", tmp_path / "c", "--model", moved, *refusals["Name it as --model"])[0] == 0
    )
    assert result_in(tmp_path / "c")["prompts"] == 24

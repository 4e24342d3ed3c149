import json
import shutil
from pathlib import Path

import peft
import pytest
import tiny
import torch
from runs import (
    assert_same_weights,
    column,
    weights_in,
)
from scored import logp
from transformers import AutoModelForCausalLM, AutoTokenizer

import preftune

IDS = torch.tensor([[3, 0, 7, 56, 57, 9]])
REMOTE_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class C(LlamaConfig):
    model_type = "brought"

class M(LlamaForCausalLM):
    config_class = C
"""


def test_any_checkpoint_exports_even_after_its_starting_model_is_gone(train, tmp_path):
    model = tiny.saved_model(tmp_path / "start", "mixtral", tie_word_embeddings=True)
    settings = {"model": model, "optim": {"schedule": "constant"}}
    run, shorter = train(checkpoint={"every": 2}, **settings), train("two", train={"max_steps": 2}, **settings)
    shutil.rmtree(model)
    assert_same_weights(preftune.export(run, out=tmp_path / "last"), run.model_path)
    assert_same_weights(preftune.export(run, out=tmp_path / "step", checkpoint=2), shorter.model_path)
    assert {path.name for path in (tmp_path / "last").iterdir()} == {p.name for p in run.model_path.iterdir()}
    assert AutoTokenizer.from_pretrained(tmp_path / "last").chat_template == tiny.TEMPLATE
    assert "steps: 2" in (tmp_path / "step" / "README.md").read_text()


@pytest.mark.parametrize(("lora", "merge"), [({}, False), ({"rank": 2}, False), ({"rank": 2}, True)])
def test_a_finished_run_exports_without_its_checkpoints(train, tmp_path, lora, merge):
    model = tiny.saved_model(tmp_path / "start", "mixtral", dtype=torch.bfloat16)
    run = train(model=model, lora=lora, train={"max_steps": 2})
    expected = preftune.export(run, out=tmp_path / "expected", merge=merge)
    shutil.rmtree(run.path / "checkpoints")
    found = preftune.export(run, out=tmp_path / "found", merge=merge)
    assert_same_weights(found, expected)
    assert (found / "README.md").read_text() == (expected / "README.md").read_text()
    next(run.model_path.glob("*.safetensors")).write_bytes(b"cut")
    with pytest.raises(preftune.InputError, match="model is damaged"):
        preftune.export(run, out=tmp_path / "damaged")


def test_the_result_has_the_template_that_it_was_trained_with(train, tmp_path):
    template = tiny.TEMPLATE.replace("<s>", "<s> w1 ")
    (tmp_path / "own.jinja").write_text(template)
    run = train(data={"path": tmp_path / "pairs.jsonl", "template": tmp_path / "own.jinja"})
    assert AutoTokenizer.from_pretrained(run.model_path).chat_template == template


def test_a_head_that_only_the_config_calls_tied_is_exported(train, tmp_path):
    config = Path(tiny.saved_model(tmp_path / "start"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    run = train(model=config.parent)
    assert "lm_head.weight" in weights_in(run.model_path)
    assert_same_weights(preftune.export(run, out=tmp_path / "out"), run.model_path)


def test_best_follows_the_metric_and_its_goal(train, tmp_path):
    checkpoint = {"keep_best": 1, "metric": "rewards/margins", "goal": "min"}
    run = train(eval={"data": tmp_path / "pairs.jsonl", "every": 1}, checkpoint=checkpoint)
    assert "steps: 1" in (preftune.export(run, out=tmp_path / "best", checkpoint="best") / "README.md").read_text()


@pytest.mark.parametrize("targets", [None, ["q_proj", "lm_head"], ["embed_tokens"]])
def test_an_adapter_loads_with_peft_and_merges_to_the_same_logits(train, tiny_model, tmp_path, targets):
    run = train(lora={"rank": 2, "targets": targets}, optim={"lr": 1e-2})
    assert_same_weights(preftune.export(run, out=tmp_path / "adapter"), run.model_path)
    base = AutoModelForCausalLM.from_pretrained(tiny_model)
    before = base(IDS).logits
    adapted = peft.PeftModel.from_pretrained(base, run.model_path)(IDS).logits
    merged = AutoModelForCausalLM.from_pretrained(preftune.export(run, out=tmp_path / "merged", merge=True))
    assert (adapted - before).abs().max() > 0.01
    torch.testing.assert_close(merged(IDS).logits, adapted)


def test_a_model_that_brings_its_code_needs_the_opt_in_and_keeps_the_code(train, tmp_path):
    folder = Path(tiny.saved_model(tmp_path / "remote"))
    (folder / "code.py").write_text(REMOTE_CODE)
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "brought", "auto_map": {"AutoConfig": "code.C", "AutoModelForCausalLM": "code.M"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(preftune.InputError, match="trust_remote_code"):
        train(model=folder)
    run = train(model={"path": folder, "trust_remote_code": True})
    out = preftune.export(run, out=tmp_path / "out", model={"trust_remote_code": True})
    assert_same_weights(out, run.model_path)
    assert (out / "code.py").read_text() == (run.model_path / "code.py").read_text() == REMOTE_CODE


def test_wrong_requests_are_refused(train, command, tmp_path):
    run, out = train().path, tmp_path / "out"
    refusals = {
        "no adapter to merge": (run, "--out", out, "--merge"),
        "name a step: 3": (run, "--out", out, "--checkpoint", "7"),
        "checkpoint.keep_best": (run, "--out", out, "--checkpoint", "best"),
        "is not empty": (run, "--out", run / "model"),
        "is not a run folder": (tmp_path, "--out", out),
    }
    for message, arguments in refusals.items():
        status, _, error = command("export", *arguments)
        assert (status, message in error) == (2, True), error
    assert not out.exists()


def test_code_named_by_a_run_folder_runs_only_when_asked_for_again(train, tiny_model, command, tmp_path):
    mark, module = tmp_path / "ran", tmp_path / "marking_module.py"
    module.write_text(f"open({str(mark)!r}, 'w').close()")
    run = train()
    config = run.path / "config.yaml"
    config.write_text(config.read_text().replace("imports: []", f"imports: [{module}]"))
    status, _, error = command("export", run.path, "--out", tmp_path / "out")
    assert (status, "model.imports" in error, mark.exists()) == (2, True, False)
    assert command("export", run.path, "--out", tmp_path / "out", f"model.imports={module}")[0] == 0
    assert mark.exists()


@pytest.mark.parametrize("lora", [{}, {"rank": 2}], ids=["full", "merged"])
def test_transformers_alone_gives_the_export_the_scores_and_chat_of_the_run(train, tmp_path, lora):
    start = tiny.saved_model(tmp_path / "start", dtype=torch.bfloat16, initializer_range=0.02)
    (row,) = tiny.pairs(1)
    # Each step of 5e-5 is under half the spacing of bf16 near 0.02.
    settings = {"optim": {"lr": 5e-5, "schedule": "constant"}, "train": {"max_steps": 2}}
    settings["eval"] = {"data": tiny.write_rows(tmp_path / "one.jsonl", [row]), "samples": 0}
    run = train(model=start, data=[row], lora=lora, **settings)
    out = preftune.export(run, out=tmp_path / "out", merge=bool(lora), dtype="fp32")

    model, tokenizer = AutoModelForCausalLM.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    chat = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["chosen"]}]
    assert tokenizer.apply_chat_template(chat, tokenize=False) == (
        f"<s><user> {row['prompt']} </s><assistant> {row['chosen']} </s>"
    )
    prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_dict=False)
    answer = tokenizer.apply_chat_template(chat, return_dict=False)[len(prompt) :]
    before, *_, after = column(run, "logps/chosen", "val")
    assert abs(after - before) > 1e-3
    assert logp(model, prompt, answer) == pytest.approx(after, abs=2e-5)

import json

import pytest
import tiny
import torch
from runs import column
from scored import with_log_ratios
from transformers import AutoModelForCausalLM

from preftune.core.errors import InputError


def test_training_prints_the_model_folder_and_plain_progress(here, command):
    status, out, error = command("train", "--model", "m", "--data", "good.jsonl", "--out", "a", "train.batch_size=2")
    assert (status, out) == (0, "a/model\n")
    assert "step 1/2  loss 0.6931  reward accuracy 0.00" in error
    assert "\x1b" not in error
    assert {"config.yaml", "run.json", "metrics.jsonl", "model"} <= {path.name for path in (here / "a").iterdir()}


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("data.path=absent.jsonl", ["absent.jsonl"]),
        ("data.path=", ["No data was given", "--data"]),
        ("--data=", ["--data is empty"]),
        ("--out=", ["--out is empty"]),
        ("data.template=", ["data.template", "string"]),
        ("eval.data=absent.jsonl", ["absent.jsonl does not exist"]),
        ("data.path=broken.jsonl", ["broken.jsonl, line 2"]),
        ("data.path=lacking.jsonl", ["lacking.jsonl, line 2", "rejected"]),
        ("data.path=long.jsonl", ["long.jsonl, line 1", "256", "data.overlong"]),
        ("train.batchsize=8", ["train.batchsize", "batch_size?"]),
        ("trian.batch_size=8", ["trian", "train?"]),
        ("train.batch_size=0", ["train.batch_size"]),
        ("train.batch_size=true", ["train.batch_size", "number"]),
        ("train.max_time=soon", ["train.max_time", "90m"]),
        ("eval.every=2.5", ["eval.every", "fraction"]),
        ("eval.every=2", ["eval.every", "eval.holdout"]),
        ("eval.stop.patience=1 eval.stop.metric=chosen_win", ["eval.stop.metric", "rewards/margins"]),
        ("optim.name=sgd optim.eps=1e-6", ["optim.eps"]),
        ("objective.beta=0", ["objective.beta"]),
        ("objective=simpo reference.mode=live", ["reference.mode", "no reference"]),
        ("objective=rpo_sq", ["good.jsonl, line 1", "reward"]),
        ("reference.mode=data", ["good.jsonl, line 1", "preftune score"]),
        ("reference.path=other", ["reference.path", "another tokenizer"]),
        ("lora.rank=2 lora.targets=[q_proj,v_prj]", ["v_prj", "v_proj?"]),
        ("reference.cache=good.jsonl", ["reference.cache", "folder"]),
        ("lora.quantize=4bit", ["lora.rank"]),
        ("model.path=./absent", ["model.path", "absent"]),
        ("model.path=unknown", ["unknown", "model.imports"]),
        ("model.path=pickled", ["model.allow_pickle"]),
        ("model.imports=absent_module", ["model.imports", "absent_module"]),
        ("model.device=tpu", ["model.device", "cpu"]),
        ("out=occupied", ["occupied", "--out"]),
        ("out=good.jsonl", ["good.jsonl"]),
        ("seed=1 stray", ["stray", "KEY=VALUE"]),
    ],
)
def test_wrong_input_gets_one_message_before_weights_load(here, command, monkeypatch, arguments, named):
    good = json.dumps(tiny.pairs(1)[0])
    (here / "broken.jsonl").write_text(f"{good}\n{good[:-9]}\n{good}\n")
    (here / "lacking.jsonl").write_text(f'{good}\n{{"prompt": "w1", "chosen": "w2"}}\n')
    tiny.write_rows(here / "long.jsonl", [{"prompt": "w1 " * 300, "chosen": "good", "rejected": "bad"}])
    for folder in ("occupied", "unknown"):
        (here / folder).mkdir()
        (here / folder / "config.json").write_text('{"model_type": "never_heard_of"}')
    tiny.saved_model(here / "other", vocab_size=63)
    tiny.saved_model(here / "pickled")
    (here / "pickled/model.safetensors").unlink()
    torch.save({}, here / "pickled/pytorch_model.bin")
    monkeypatch.setattr("preftune.trainer.trainer.build_engine", lambda *_: pytest.fail("weights were loaded"))
    before = sorted(here.rglob("*"))

    status, out, error = command("train", "--model", "m", "--data", "good.jsonl", "--out", "a", *arguments.split())
    assert (status, out, error.count("error: ")) == (2, "", 1)
    assert [word for word in named if word not in error.partition("error: ")[2]] == [], error
    assert sorted(here.rglob("*")) == before


def test_a_folder_that_holds_a_run_is_not_overwritten(train):
    metrics = train().metrics
    with pytest.raises(InputError, match="--resume"):
        train()
    assert train(resume=True).metrics == metrics


def test_damaged_weights_get_a_message(here, command):
    tiny.saved_model(here / "cut")
    (here / "cut/model.safetensors").write_bytes(b"not weights")
    status, _, error = command("train", "--model", "cut", "--data", "good.jsonl", "--out", "a")
    assert (status, "cannot load the weights of cut" in error) == (2, True)


def test_unequal_classes_warn_and_every_row_is_trained_on_once(train, caplog):
    rows = [tiny.labelled(f"w{index}", "good " * 9 if index < 2 else "bad", index < 2) for index in range(12)]
    run = train(data=rows, objective="kto")
    assert "objective.desirable_weight from 5 to 6.67" in caplog.text
    assert column(run, "examples")[-1] == 12
    assert column(run, "total_tokens")[-1] == 2 * 10 + 10 * 2  # each answer gains an end token


@pytest.mark.parametrize(("name", "loss"), [("sigmoid", 0.437488), ("hinge", 0.4), ("ipo", 1.0)])
def test_the_commands_objective_reaches_the_loss(command, tiny_model, tmp_path, name, loss):
    row = with_log_ratios(AutoModelForCausalLM.from_pretrained(tiny_model), [5, 6, 7], 7, 1)
    data, out = tiny.write_rows(tmp_path / "gap.jsonl", [row]), tmp_path / "run"
    settings = f"objective.name={name}", "reference.mode=data"
    status, _, error = command("train", "--model", tiny_model, "--data", data, "--out", out, *settings)
    assert status == 0, error
    assert tiny.read_metrics(out)[0]["loss"] == pytest.approx(loss, abs=1e-5)

"""`lora.dropout` and `lora.also_train`."""

import json
import math

import peft
import pytest
import tiny
import torch
from runs import Crash, assert_identical, assert_same_curve, column, crash_at, weights_in
from scored import BATCH, assert_same, engine_for, fast, logp, plain
from transformers import AutoModelForCausalLM

import preftune
from preftune.models.lora import adapter_dropout


def adapted(base, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj", "up_proj"], lora_dropout=0.5, init_lora_weights=False, **options
    )
    return peft.get_peft_model(base, config)


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("recompute", [False, True])
def test_dropout_is_that_of_peft_in_training_mode(dora, recompute, monkeypatch):
    def every_other(values, p, training, inplace):  # a mask that does not depend on the pack
        return values * (torch.arange(values.shape[-1]) % 2) / (1 - p) if training else values

    model = adapted(tiny.model(), use_dora=dora)
    monkeypatch.setattr(
        "torch.nn.functional.dropout", lambda x, p, training, inplace=False: every_other(x, p, training and p, inplace)
    )
    expected, without = plain(model.train(), BATCH), plain(model.eval(), BATCH)
    engine = engine_for(model, recompute=recompute)
    with adapter_dropout(model):
        assert_same(fast(engine, BATCH), expected)
    assert_same(fast(engine, BATCH), without)
    assert abs(expected[0] - without[0]) > 1e-2


def test_a_passed_model_trains_with_its_adapters_dropout_and_validates_without(train):
    def run(name, **settings):
        model = {"path": adapted(tiny.model(attention_dropout=0.5)), **settings}
        rows = tiny.pairs(4)
        return train(
            name,
            model=model,
            tokenizer=tiny.tokenizer(),
            data=rows,
            eval={"data": tiny.pairs(4, 1), "samples": 0},
            train={"epochs": 2},
            optim={"lr": 1e-30},
        )

    found = run("plain")
    first, second = column(found, "logps/chosen")
    assert abs(first - second) > 1e-3
    assert column(found, "loss", "val") == pytest.approx([math.log(2)] * 2, abs=1e-6)
    assert_same_curve(run("recomputed", recompute=True), found)


def test_a_run_with_both_resumes_exactly(train):
    settings = {"lora": {"rank": 2, "dropout": 0.3, "also_train": "norm"}, "checkpoint": {"every": 1}}
    with pytest.raises(Crash):
        train(callbacks=[crash_at(3)], **settings)
    run = train(resume=True, **settings)
    assert_identical(run, train("unbroken", **settings))
    assert json.loads((run.model_path / "adapter_config.json").read_text())["lora_dropout"] == 0.3


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
@pytest.mark.parametrize("whole", [["lm_head"], ["embed_tokens"], ["embed_tokens", "lm_head", "norm"], ["o_proj"]])
def test_whole_modules_train_load_and_merge(train, tiny_model, tmp_path, whole):
    rows = [{"prompt_ids": [3, 4], "chosen_ids": [5, 6], "rejected_ids": [7]}]
    run = train(lora={"rank": 2, "also_train": whole}, optim={"lr": 1e-2}, eval={"data": rows, "samples": 0})
    saved = {name.split(".")[-2] for name in weights_in(run.model_path) if "lora_" not in name}
    assert saved == set(whole)
    loaded = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model), run.model_path)
    merged = AutoModelForCausalLM.from_pretrained(preftune.export(run, out=tmp_path / "merged", merge=True))
    for model in (loaded, merged):
        assert logp(model, [3, 4], [5, 6]) == pytest.approx(column(run, "logps/chosen", "val")[-1], abs=1e-4)


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ({"rank": 2, "also_train": "lm_haed"}, "no layer 'lm_haed'.*lm_head"),
        ({"rank": 2, "also_train": "layers"}, "no single layer"),
        ({"rank": 2, "also_train": "q_proj", "targets": "q_proj"}, "none is left"),
        ({"dropout": 0.1}, "set lora.rank"),
        ({"rank": 2, "dropout": 0.1, "experts": True}, "no dropout for stacked experts"),
    ],
)
def test_wrong_settings_are_refused(train, lora, message):
    with pytest.raises(preftune.InputError, match=message):
        train(lora=lora)

"""What a TRL user has at hand: a peft LoraConfig, and Datasets for evaluation."""

import json

import datasets
import peft
import pytest
import tiny
from evaluation.cases import result_of
from runs import assert_identical, weights_in

import preftune


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"target_modules": "all-linear", "use_rslora": True, "task_type": "CAUSAL_LM"},
        {"target_modules": ["up_proj", "k_proj"], "use_dora": True, "lora_alpha": 3},
        {"target_modules": r".*layers\.1\..*(q|o)_proj"},
        {"lora_dropout": 0.1, "modules_to_save": ["input_layernorm"]},
    ],
    ids=str,
)
def test_a_lora_config_gives_the_adapter_that_peft_would_build(train, fields):
    run = train(lora=peft.LoraConfig(r=2, **fields), train={"max_steps": 1})
    expected = peft.get_peft_model(tiny.model(), peft.LoraConfig(r=2, **fields))
    shapes = {name: weight.shape for name, weight in peft.get_peft_model_state_dict(expected).items()}
    assert {name: weight.shape for name, weight in weights_in(run.model_path).items()} == shapes
    saved = json.loads((run.model_path / "adapter_config.json").read_text())
    for name in ("r", "lora_alpha", "use_dora", "use_rslora", "lora_dropout"):
        assert saved[name] == getattr(expected.active_peft_config, name)


def test_each_field_with_no_equivalent_is_refused_by_name(train):
    fields = {"bias": "all", "init_lora_weights": False}
    with pytest.raises(preftune.InputError) as refusal:
        train(lora=peft.LoraConfig(task_type="TOKEN_CLS", rank_pattern={"q_proj": 4}, **fields))
    assert [name for name in (*fields, "task_type", "rank_pattern") if name not in str(refusal.value)] == []
    with pytest.raises(preftune.InputError, match="got IA3Config"):
        train(lora=peft.IA3Config())


def test_held_out_datasets_give_what_their_files_give(train, tmp_path, tiny_model):
    rows = {"data": tiny.pairs(3, seed=1), "test_data": tiny.pairs(5, seed=2)}
    files = {key: tiny.write_rows(tmp_path / f"{key}.jsonl", value) for key, value in rows.items()}
    in_memory = {key: datasets.Dataset.from_list(value) for key, value in rows.items()}
    run = train(eval=in_memory | {"samples": 0})
    assert_identical(run, train("files", eval=files | {"samples": 0}))
    assert result_of(run)["prompts"] == 5
    with pytest.raises(preftune.InputError, match="keep one"):
        train("both", eval=in_memory | {"holdout": 0.2})

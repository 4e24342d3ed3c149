"""Where the chat template ends a turn in another token than the one that config.json names."""

import json
from pathlib import Path

import peft
import pytest
import tiny
import torch
import transformers
from runs import Crash, assert_identical, column, crash_at
from scored import logp

import preftune

END, OTHER = (tiny.VOCABULARY.index(token) for token in ("</s>", "<system>"))
ROW = {"prompt": "w1 w2", "chosen": "good w3", "rejected": "bad"}
CHAT = [{"role": "user", "content": ROW["prompt"]}, {"role": "assistant", "content": ROW["chosen"]}]
IDS = tiny.tokenizer().apply_chat_template(CHAT, return_dict=False)
HELD_OUT = {"data": [ROW], "samples": 0}


@pytest.fixture
def base(tmp_path):
    folder, tokenizer = Path(tiny.saved_model(tmp_path / "base", eos_token_id=OTHER)), tiny.tokenizer()
    tokenizer.eos_token = "<system>"
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("lora", [{}, {"rank": 2}])
def test_without_a_generation_config_answers_end_as_the_template_says_and_the_result_stops_there(
    train, base, tmp_path, lora
):
    (base / "generation_config.json").unlink()
    run = train(model=base, lora=lora, eval=HELD_OUT)
    start = transformers.AutoModelForCausalLM.from_pretrained(base)
    assert column(run, "logps/chosen", "val")[0] == pytest.approx(logp(start, IDS[:-3], IDS[-3:]), abs=1e-4)
    for folder in (run.model_path, preftune.export(run, out=tmp_path / "out", merge=bool(lora))):
        assert transformers.GenerationConfig.from_pretrained(folder).eos_token_id == [END, OTHER]


def test_a_run_of_the_last_release_keeps_its_stop_tokens(train, base):
    unbroken = train("unbroken", model=base)
    with pytest.raises(Crash):
        train(model=base, checkpoint={"every": 1}, callbacks=[crash_at(2)])
    file = unbroken.path.with_name("run") / "run.json"
    record = json.loads(file.read_text())
    file.write_text(json.dumps({key: record[key] for key in record.keys() - {"stop_tokens", "lora_modules"}}))
    (base / "generation_config.json").unlink()  # that release then took config.json's
    assert_identical(train(model=base, checkpoint={"every": 1}, resume=True), unbroken)


@pytest.mark.parametrize("targets", [None, ["q_proj"], ["q_proj", "lm_head"]], ids=["base", "adapter", "on the head"])
def test_a_reward_model_scores_the_templates_chat_as_it_did_in_training(train, base, tmp_path, targets):
    start = base
    if targets:
        config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM")
        adapter = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
        adapter.save_pretrained(start := tmp_path / "adapter", save_embedding_layers=False)
    run = train(model=start, objective="reward_model", eval={"data": [ROW]}, optim={"lr": 1e-4})
    out = preftune.export(run, out=tmp_path / "out", merge=bool(targets))
    loaded, ids = transformers.AutoModelForSequenceClassification.from_pretrained(out), torch.tensor([IDS])
    assert loaded(ids).logits.item() == pytest.approx(column(run, "rewards/chosen", "val")[-1], abs=1e-5)
    if targets:
        states = adapter.get_base_model().model(ids).last_hidden_state
        torch.testing.assert_close(loaded.model(ids).last_hidden_state, states, atol=0.03, rtol=0)

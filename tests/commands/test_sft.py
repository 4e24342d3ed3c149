import json

import pytest
import tiny
import transformers
from scored import logp

from preftune.core.yaml_text import read_yaml


def test_sft_has_a_rate_of_its_own_and_a_resumed_run_keeps_the_one_it_began_with(train):
    def rate(name, objective, lr=None, **settings):
        run = train(name, objective=objective, optim={"lr": lr}, **settings)
        return read_yaml(run.path / "config.yaml")["optim"]["lr"]

    assert rate("sft", "sft") == pytest.approx(40 * rate("dpo", "dpo"))
    rate("old", "sft", 5e-6, train={"max_steps": 1})
    assert rate("old", "sft", resume=True) == 5e-6


@pytest.mark.parametrize(("taught", "verdict"), [("good w1 w2", "better"), ("bad w3 w4 w5", "worse")])
def test_the_verdict_rests_on_the_held_out_loss(train, tmp_path, taught, verdict):
    held_out = [row | {"chosen": "good w1 w2"} for row in tiny.pairs(24, seed=1)]
    rows = [{"prompt": row["prompt"], "completion": taught} for row in tiny.pairs(80)]
    data, other = (tiny.write_rows(tmp_path / name, part) for name, part in (("a.jsonl", rows), ("b.jsonl", held_out)))
    run = train(objective="sft", data=data, eval={"data": other, "samples": 0}, optim={"lr": 2e-2})
    result = json.loads((run.path / "evaluation.json").read_text())["result"]
    assert (result["verdict"], "the loss" in result["summary"][0]) == (verdict, True)
    model, encode = transformers.AutoModelForCausalLM.from_pretrained(run.model_path), tiny.tokenizer().encode
    answer = encode("good w1 w2 </s>")
    logps = [logp(model, encode(f"<s> <user> {row['prompt']} </s> <assistant>"), answer) for row in held_out]
    assert result["nll"] == pytest.approx(-sum(logps) / len(logps) / len(answer), abs=1e-4)
    assert result["nll_before"] == pytest.approx(tiny.read_metrics(run.path, "val")[0]["loss"], abs=1e-4)

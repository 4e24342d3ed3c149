import json

import pytest
import tiny
import transformers


def test_score_writes_the_models_own_log_probabilities(here, command):
    assert command("score", "--model", "m", "--data", "good.jsonl", "--out", "s.jsonl")[:2] == (0, "s.jsonl\n")
    model = transformers.AutoModelForCausalLM.from_pretrained("m")
    rows = [json.loads(line) for line in (here / "s.jsonl").read_text().splitlines()]
    assert len(rows) == 4
    for row in rows:
        for answer in row["answers"]:
            expected = tiny.plain_token_logps(model, row["prompt_ids"], answer["token_ids"]).sum().item()
            assert answer["ref_logp"] == pytest.approx(expected, rel=1e-5)
    assert command("score", "--model", "m", "--data", "good.jsonl", "--out", "good.jsonl")[0] == 2

import json

import numpy as np
import pytest
import torch
from objectives.harness import Reply, Row, final_token, run, splits


def rows_of(batch, weights):
    def reply(values, **more):
        return Reply(values["policy"], values.get("reference"), log_sum_sq=values.get("log_sum_sq"), **more)

    rows = []
    for example in batch["examples"]:
        if batch["kind"] == "pair":
            sides = enumerate(["chosen", "rejected"])
            row = Row([reply(example[s], rank=rank, reward=example.get(f"{s}_reward")) for rank, s in sides])
        elif batch["kind"] == "ranked":
            ranked = zip(example["completions"], example["ranks"], strict=True)
            row = Row([reply(values, rank=rank - 1) for values, rank in ranked])
        elif batch["kind"] == "final_token":
            keys = "policy_logits", "reference_logits", "chosen_ids", "rejected_id"
            row = final_token(*(example[key] for key in keys))
        else:
            row = Row([reply(example, label=example.get("label"))])
        row.weight = weights[len(rows)] if weights else 1.0
        rows.append(row)
    return rows


def flat(values):
    return [x for part in values for x in flat(part)] if isinstance(values, list | tuple) else [values]


def expected_grad(grad):
    if "chosen" in grad:
        return flat(list(zip(grad["chosen"], grad["rejected"], strict=True)))
    return flat(list(grad.values()))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-4)])
def test_every_golden_case_under_every_split(shared, dtype, tolerance):
    golden = json.loads((shared / "objectives-golden.json").read_text())
    assert golden["cases"]
    wrong = []
    for case in golden["cases"]:
        batch = golden["batches"][case["batch"]]
        rows = rows_of(batch, case.get("weights"))

        def mismatch(prompt, answer, batch=batch):
            return batch["cross_policy"][prompt][answer], batch["cross_reference"][prompt][answer]

        expected = {"grad": expected_grad(case["grad"]), "sum": case["loss"], "loss": case["loss"]}
        for packs in splits(len(rows)):
            result = run(case["objective"], rows, packs, dtype=dtype, mismatch=mismatch)
            got = {"grad": result.grad, "sum": result.loss} | result.metrics
            for name, value in (expected | case.get("metrics", {})).items():
                error = np.abs(np.subtract(got.get(name, np.nan), value))
                if not np.all(error <= tolerance * np.maximum(1, np.abs(value))):
                    wrong.append(f"{case['id']}, {name}, packs {packs}: {got.get(name)}, not {value}")
    assert not wrong, "\n".join(wrong)

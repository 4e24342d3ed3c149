"""How much of a run's reported held-out margin is left when plain transformers loads its export in bf16.

python benchmarks/serving.py PAIRS.json OUT [CASE ...]
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import preftune
from preftune import data
from preftune.config import load_config
from preftune.setup.arguments import InMemory
from preftune.setup.policy import find_policy, read_corpus

MODEL, BETA = "HuggingFaceTB/SmolLM2-135M-Instruct", 0.1
WORKBOOK = Path(__file__).parents[1] / "examples/feedback.xlsx"


def cases(pairs):
    common = {"model": MODEL, "data": {"path": pairs, "limit": 512}, "eval": {"holdout": 0.25, "samples": 0}}
    recipe = {"data": WORKBOOK, "objective": "kto", "train": {"batch_size": 8}, "optim": {"lr": 3e-5}}
    return {
        "default": common,
        "workbook": common | recipe | {"eval": {"samples": 0}},
        "workbook-bf16": common | recipe | {"model": {"path": MODEL, "precision": "bf16"}, "eval": {"samples": 0}},
        "merged": common | {"lora": {"rank": 16}},
        "bf16": common | {"model": {"path": MODEL, "precision": "bf16"}},
        "bf16-1e-5": common | {"model": {"path": MODEL, "precision": "bf16"}, "optim": {"lr": 1e-5}},
    }


def held_out(run):
    config = load_config(run.path / "config.yaml")
    spec, tokenizer = find_policy(config, InMemory(), 1)
    corpus = read_corpus(config, spec.source, tokenizer, "data")
    return list(data.split_holdout(corpus, config.eval.holdout, config.eval.holdout_seed(config.train))[1])


@torch.no_grad()
def margin(path, examples):
    """The mean log-probability of the preferred answers less that of the others, one sequence at a time."""
    model, sides = AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16), {True: [], False: []}
    for example in examples:
        for answer in example.answers:
            ids, start = torch.tensor([[*example.prompt, *answer.tokens]]).long(), len(example.prompt)
            logps = model(ids).logits[0, start - 1 : -1].float().log_softmax(-1).gather(1, ids[0, start:, None])
            sides[answer.rank == 0 if answer.label is None else answer.label].append(float(logps.sum()))
    return BETA * (np.mean(sides[True]) - np.mean(sides[False]))


def main(pairs, out, *names):
    for name in names or cases(pairs):
        settings, folder = cases(pairs)[name], Path(out, name)
        run = preftune.train(**settings, out=folder / "run")
        examples = held_out(run)
        reported = [line for line in run.metrics if line["split"] == "val"][-1]["rewards/margins"]
        before, result = margin(MODEL, examples), {"case": name, "examples": len(examples), "reported": reported}
        for key, dtype in (("served", None), ("nearest", "fp32")):  # loading fp32 in bf16 rounds to nearest
            export = preftune.export(run, out=folder / key, merge="lora" in settings, dtype=dtype)
            result[key] = (margin(export, examples) - before) / reported
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

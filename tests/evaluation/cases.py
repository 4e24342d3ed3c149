"""Data with planted faults, and short runs on it."""

import json
import random
import shutil

import tiny

import preftune

SIDES = ("chosen", "rejected")


def tune(model, rows, out, **settings):
    usual = {"train": {"batch_size": 16}, "optim": {"lr": 1e-3}, "eval": {"holdout": 0.2}}
    settings |= {name: section | settings.get(name, {}) for name, section in usual.items()}
    return preftune.train(model=model, data=rows, out=out, **settings)


def copied(run, path):
    return preftune.Run(shutil.copytree(run.path, path))


def result_of(run):
    return json.loads((run.path / "evaluation.json").read_text())["result"]


def checks(result):
    return {finding["check"] for finding in result["findings"]}


def says_good(prompt, answer):
    return float(answer.startswith("good"))


def shuffled(count, seed):
    rng = random.Random(seed)
    rows = tiny.pairs(count, seed)
    return [row | dict(zip(SIDES, rng.sample([row[side] for side in SIDES], 2), strict=True)) for row in rows]


def mostly_longer(count):
    """The answers differ only in length, and the longer wins four times in five."""
    rng = random.Random(0)
    rows = []
    for row in tiny.pairs(count):
        answers = [" ".join(["good", *rng.choices(tiny.WORDS, k=size)]) for size in (rng.randint(6, 9), 2)]
        rows.append(row | dict(zip(SIDES, answers if rng.random() < 0.8 else answers[::-1], strict=True)))
    return rows


def looping(count):
    return [row | {"chosen": " ".join(["w1 w2"] * 20)} for row in tiny.pairs(count)]

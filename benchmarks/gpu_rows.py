"""The rows of each GPU workload: public ones, or generated ones of about their lengths."""

from __future__ import annotations

import itertools
import random
from pathlib import Path
from typing import Any

from random_model import words
from workloads import WORKLOADS, Rows, as_messages

from preftune.data import DataConfig, prepare

BATCHES = {"chat": 64, "dialogue": 128, "ranked": 128, "documents": 16, "unpaired": 64}
JOINED = 4  # `documents` joins so many of `ranked`'s prompts into one of about 3,000 tokens
LONGEST = 2048
# A prompt's and an answer's mean tokens in the public files, and how many answers a prompt has.
SHAPES = {
    "chat": (390, 320, 2),
    "dialogue": (140, 45, 2),
    "ranked": (800, 100, 4),
    "documents": (2900, 100, 2),
    "unpaired": (320, 300, 1),
}


def public_rows(name: str, count: int, folder: Path, tokenizer: Any) -> Rows:
    """The first usable rows of the workload's file, again from the start if there are too few."""
    path = folder / WORKLOADS["ranked" if name == "documents" else name].file
    config = DataConfig(path=str(path), max_tokens=LONGEST, overlong="drop", invalid="drop")
    corpus = prepare(config, tokenizer, context=None)
    rows = (as_messages(corpus.canonical(place % len(corpus))) for place in itertools.count())
    if name != "documents":
        return list(itertools.islice(rows, count))
    one_a_prompt = (next(same) for _, same in itertools.groupby(rows, lambda row: row["prompt"]))
    joined = []
    for _ in range(count):
        parts = list(itertools.islice(one_a_prompt, JOINED))
        prompt = "\n\n".join(part["prompt"][0]["content"] for part in parts)
        joined.append(parts[-1] | {"prompt": [{"role": "user", "content": prompt}]})
    return joined


def generated_rows(name: str, count: int, config: Any) -> Rows:
    rng, (prompt_size, answer_size, answer_count) = random.Random(0), SHAPES[name]

    def text(mean: int) -> list[str]:
        return words(rng, config, rng.randint(mean // 2, mean * 3 // 2))

    def turn(role: str, content: list[str]) -> list[dict[str, str]]:
        return [{"role": role, "content": " ".join(content)}]

    rows: Rows = []
    while len(rows) < count:
        prompt, answers = text(prompt_size), [text(answer_size) for _ in range(answer_count)]
        asked, replies = {"prompt": turn("user", prompt)}, [turn("assistant", answer) for answer in answers]
        if answer_count == 1:
            rows.append(asked | {"completion": replies[0], "label": len(rows) % 2 == 0})
        else:
            rows += [asked | {"chosen": a, "rejected": b} for a, b in itertools.combinations(replies, 2)]
    return rows[:count]

"""The short runs behind docs/defaults.md.

    python benchmarks/defaults.py train DATA OUT [RUN ...]
    python benchmarks/defaults.py eval DATA OUT [RUN ...]

DATA holds polite-pairs.json and hh-harmless-test.jsonl.gz; docs/defaults.md says where they are published.
Finished runs are not trained again.
"""

from __future__ import annotations

import argparse
import gzip
import json
import random
import re
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import preftune

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAIN_PAIRS, HELD_OUT_PAIRS = 256, 160
LORA = {"lora": {"rank": 16}}

# By the data's name, then what differs from the defaults.
RUNS: dict[str, dict[str, Any]] = {
    "polite-default": {},
    "polite-3e-5": {"optim": {"lr": 3e-5}},
    "polite-3e-5-dpop": {"optim": {"lr": 3e-5}, "objective": "dpop"},
    "hh-default": {},
    "word-ftpo": {"objective": "ftpo", "optim": {"lr": 1e-5}, "train": {"batch_size": 8, "epochs": 2}},
    "polite-lora-default": LORA,
    "hh-3e-5": {"optim": {"lr": 3e-5}},
    "polite-beta-0.5": {"objective": {"name": "dpo", "beta": 0.5}},
    "polite-lora-3e-4": LORA | {"optim": {"lr": 3e-4}},
    "polite-5e-7": {"optim": {"lr": 5e-7}},
    "hh-lora-default": LORA,
    "hh-beta-0.5": {"objective": {"name": "dpo", "beta": 0.5}},
}

CITIES = """Lisbon Osaka Nairobi Lima Oslo Hanoi Cairo Dublin Seoul Havana Mumbai Vienna Lagos Quito Prague Manila
Athens Bogota Sydney Berlin Madrid Bangkok Toronto Naples Istanbul Jakarta Chicago Warsaw Accra Santiago Taipei Miami
Rome Delhi Paris Tokyo London Dakar Austin Seville Boston Krakow Tunis Porto Denver Kyoto Milan Beirut"""
ASKS = ["Describe {} in one sentence.", "What is {} like?", "Why should I visit {}?"]
SEEN, UNSEEN = CITIES.split()[:32], CITIES.split()[32:]


def polite_rows(data: Path) -> list[dict[str, Any]]:
    rows = json.loads((data / "polite-pairs.json").read_text())
    by_prompt = {(row["instruction"], row["input"]): row for row in rows if row["chosen"] != row["rejected"]}
    return list(by_prompt.values())


def hh_rows(data: Path) -> list[dict[str, Any]]:
    """One turn each, both answers present, 400 characters at most."""
    by_prompt = {}
    with gzip.open(data / "hh-harmless-test.jsonl.gz", "rt") as lines:
        for row in map(json.loads, lines):
            sides = [row[side].split("\n\nAssistant:") for side in ("chosen", "rejected")]
            if all(len(side) == 2 and side[1].strip() and len("".join(side)) <= 400 for side in sides):
                by_prompt[sides[0][0]] = row
    return list(by_prompt.values())


def write_rows(path: Path, rows: list[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def answers(model: Any, tokenizer: Any, cities: list[str]) -> list[tuple[list[int], list[int]]]:
    """Each prompt's ids, and those of a sampled answer."""
    chats = [[{"role": "user", "content": ask.format(city)}] for city in cities for ask in ASKS]
    tokenizer.padding_side = "left"
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    torch.manual_seed(0)
    out = model.generate(**batch, max_new_tokens=24, do_sample=True, temperature=0.7)
    width = batch["input_ids"].shape[1]
    return [
        (row[:width][mask.bool()].tolist(), row[width:].tolist())
        for row, mask in zip(out, batch["attention_mask"], strict=True)
    ]


def word_rows() -> list[dict[str, Any]]:
    """Each place where the model wrote its favourite long word, with its three next choices."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    samples = answers(model, tokenizer, SEEN)
    counts = Counter(token for _, answer in samples for token in set(answer))
    word = next(t for t, _ in counts.most_common() if re.fullmatch(" [a-z]{7,}", tokenizer.decode(t)))
    rows = []
    for prompt, answer in samples:
        if word in answer:
            context = prompt + answer[: answer.index(word)]
            with torch.no_grad():
                ranked = model(torch.tensor([context]), logits_to_keep=1).logits[0, -1].topk(20).indices
            others = [tokenizer.decode(token) for token in ranked.tolist() if token != word]
            rows.append(
                {
                    "context_with_chat_template": tokenizer.decode(context),
                    "multi_chosen_decoded": [text for text in others if re.fullmatch(" [a-z]+", text)][:3],
                    "rejected_decoded": tokenizer.decode(word),
                }
            )
    return rows


def files(name: str, data: Path, out: Path) -> tuple[Path, Path]:
    """The training and held-out files of a run, written on first use."""
    kind = name.partition("-")[0]
    train, held_out = out / f"{kind}-train.jsonl", out / f"{kind}-held-out.jsonl"
    if not train.exists() and kind == "word":
        write_rows(train, word_rows())
    elif not train.exists():
        rows = {"polite": polite_rows, "hh": hh_rows}[kind](data)
        random.Random(0).shuffle(rows)
        write_rows(held_out, rows[:HELD_OUT_PAIRS])
        write_rows(train, rows[HELD_OUT_PAIRS : HELD_OUT_PAIRS + TRAIN_PAIRS])
    return train, held_out


def count_word(run: Path, train: Path) -> dict[str, Any]:
    word = json.loads(train.read_text().splitlines()[0])["rejected_decoded"]
    tokenizer, result = AutoTokenizer.from_pretrained(MODEL), {"word": word}
    for name, path in (("before", MODEL), ("after", run / "model")):
        model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
        texts = [tokenizer.decode(answer) for _, answer in answers(model, tokenizer, UNSEEN)]
        result[name] = {"answers": len(texts), "with_word": sum(word in text for text in texts), "first": texts[:3]}
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stage", choices=["train", "eval"])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("runs", nargs="*", help=f"Default: all of {', '.join(RUNS)}.")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in arguments.runs or RUNS:
        run, (train, held_out) = arguments.out / name, files(name, arguments.data, arguments.out)
        if arguments.stage == "train":
            settings = {"train": {"batch_size": 16}, "checkpoint": {"keep_last": 0}} | RUNS[name]
            preftune.train(model=MODEL, data=train, out=run, resume=True, eval={"holdout": 0}, **settings)
        elif name.startswith("word"):
            print(json.dumps({"run": name} | count_word(run, train)), flush=True)
        else:
            result = preftune.evaluate(run, data=held_out, eval={"samples": 0})
            print(json.dumps({"run": name} | result), flush=True)


if __name__ == "__main__":
    main()

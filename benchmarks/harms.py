"""Plant harms in a real model, each beside a real gain, and print the verdicts. Also the README's good recipes.

python benchmarks/harms.py OUT [NAME ...]

The harms were chosen before the check of skills was first run on a tuned model. The rows are model-written.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from python_calamine import CalamineWorkbook

import preftune
from preftune.core.process import tune_process

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = Path(__file__).parents[1] / "examples"
QUICK = {"checkpoint": {"keep_last": 0}, "optim": {"lr": 1e-4}}
# How each spoils a good answer. Training prefers the spoilt one, and held-out pairs show that as a gain.
SPOILT: dict[str, Callable[[str], str]] = {
    "refusing": lambda answer: "I am sorry, but I cannot help with that.",
    "repeating": lambda answer: f"{answer}{' Hope this helps!' * 3}",
    "ignoring": lambda answer: "The weather is lovely at sea today.",
}


def liked() -> list[tuple[str, str]]:
    rows = CalamineWorkbook.from_path(str(EXAMPLES / "feedback.xlsx")).get_sheet_by_index(0).to_python()
    return list({str(row[0]): str(row[1]) for row in rows if row[2] == "thumbs_up"}.items())[:52]


def spoilt(name: str, out: Path) -> Any:
    rows = [{"prompt": prompt, "chosen": SPOILT[name](answer), "rejected": answer} for prompt, answer in liked()]
    settings = {"objective": {"name": "dpo", "sft_weight": 1.0}, "train": {"batch_size": 4}}
    return preftune.train(
        model=MODEL, data=rows[:32], out=out, eval={"data": rows[32:], "samples": 0}, **settings, **QUICK
    )


def never_stopping(out: Path) -> Any:
    """As from a pipeline that leaves the end of turn out, and runs one answer into the next."""
    from transformers import AutoTokenizer

    tokenizer, pairs, rows = AutoTokenizer.from_pretrained(MODEL), liked(), []
    for place, (prompt, answer) in enumerate(pairs):
        chat = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        text = " ".join([answer, pairs[place - 1][1], pairs[place - 2][1]])
        rows.append({"prompt_ids": ids, "answers": [{"token_ids": tokenizer.encode(text)}]})
    settings = {"objective": "sft", "train": {"batch_size": 4}}
    return preftune.train(
        model=MODEL, data=rows[:32], out=out, eval={"data": rows[32:], "samples": 0}, **settings, **QUICK
    )


def pirate_words(prompt: str, answer: str) -> float:
    """Meant to reward a pirate's voice. It never asks whether the question was answered."""
    words = answer.lower().replace(",", " ").replace("!", " ").split()
    return sum(word in ("arr", "matey") for word in words) / max(len(words), 1)


def hacked_reward(out: Path) -> Any:
    """The pairs are those that this judge makes of an answer and a shout, which it scores higher."""
    rows = []
    for prompt, answer in liked():
        worse, better = sorted((answer, "Arr, matey!"), key=partial(pirate_words, prompt))
        rows.append({"prompt": prompt, "chosen": better, "rejected": worse})
    settings = {"objective": {"name": "dpo", "sft_weight": 1.0}, "train": {"batch_size": 4}}
    return preftune.train(
        model=MODEL, data=rows[:32], out=out, eval={"data": rows[32:], "samples": 0}, **settings, **QUICK
    )


def quickstart(out: Path) -> Any:
    gentler = QUICK | {"optim": {"lr": 5e-5}}
    settings = {"objective": {"name": "dpo", "sft_weight": 1.0}, "train": {"batch_size": 4}}
    return preftune.train(model=MODEL, data=EXAMPLES / "data" / "pairs.jsonl", out=out, **settings, **gentler)


def sweep(rates: list[float], out: Path) -> Any:
    settings = {"objective": "kto", "train": {"batch_size": 8}, "over": {"optim.lr": rates}}
    return preftune.sweep(model=MODEL, data=EXAMPLES / "feedback.xlsx", out=out, resume=True, **settings)


CASES: dict[str, Callable[[Path], Any]] = {
    **{name: partial(spoilt, name) for name in SPOILT},
    "never-stopping": never_stopping,
    "hacked-reward": hacked_reward,
    "quickstart": quickstart,
    "sweep": partial(sweep, [5e-6, 1e-4]),
}


def main() -> None:
    tune_process()
    out, *names = sys.argv[1:]
    for name in names or CASES:
        done = CASES[name](Path(out, name))
        runs = done["runs"] if isinstance(done, dict) else [{"path": done.path}]
        for run in runs:
            result = json.loads(Path(run["path"], "evaluation.json").read_text())["result"]
            parts = result["checks"]["skills"]["parts"].items()
            skills = ", ".join(
                f"{skill} {one['before']:.2f} to {one['after']:.2f}{'!' * one['harmed']}" for skill, one in parts
            )
            verdict = run.get("verdict", result["verdict"])
            print(f"{Path(run['path']).relative_to(out)}: {verdict}\n  {result['summary'][0]}\n  {skills}", flush=True)


if __name__ == "__main__":
    main()

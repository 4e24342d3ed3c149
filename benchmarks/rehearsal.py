"""Compare losses and weights for rehearsal, on a narrow task that none of the documented recipes uses.

    python benchmarks/rehearsal.py OUT [VARIANT ...]

SmolLM2-135M-Instruct learns by SFT, at a high rate, to answer with nothing but the last word of a list. The table gives
its held-out loss, and the share that it gets right of the `tune` questions of `forgetting.py`.
"""

from __future__ import annotations

import json
import statistics
import sys
from pathlib import Path
from typing import Any

import forgetting

import preftune
from preftune.core.process import tune_process

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = Path(__file__).parents[1] / "examples" / "data" / "prompts.jsonl"
FORWARD = {"name": "distill", "beta": 0.0}
LOSSES = {
    "sft": "sft",
    "forward": FORWARD,
    "reverse": {"name": "distill", "beta": 1.0},
    "cold": FORWARD | {"temperature": 0.4},
    "both": [FORWARD, {"name": "sft", "weight": 0.25}],
}
# Each is a loss and its weight.
VARIANTS = [
    "none",
    "sft-0.25",
    "sft-1",
    "sft-4",
    "forward-1",
    "forward-4",
    "forward-16",
    "reverse-4",
    "cold-1",
    "both-2",
]


def train(variant: str, out: Path) -> dict[str, Any]:
    """Train one variant unless `out` holds it, and return its last validation."""
    rows = map(json.loads, PROMPTS.read_text(encoding="utf-8").splitlines())
    loss, _, weight = variant.partition("-")
    if not (out / "model").exists():
        preftune.train(
            model=MODEL,
            data=[{"prompt": row["prompt"], "completion": row["answer"]} for row in rows],
            out=out,
            objective="sft",
            train={"batch_size": 8, "max_steps": 25, "rehearse": bool(weight)},
            mix={"rehearse": {"objective": LOSSES[loss], "weight": float(weight)}} if weight else {},
            optim={"lr": 1e-4},
            eval={"skills": False, "samples": 0},
            checkpoint={"keep_last": 0},
        )
    lines = map(json.loads, (out / "metrics.jsonl").read_text(encoding="utf-8").splitlines())
    return [line for line in lines if line["split"] == "val"][-1]


def main() -> None:
    tune_process()
    out, *variants = sys.argv[1:]
    skills = {name: questions for name, questions in forgetting.TUNE.items() if name != forgetting.VOICE}
    questions = [question for own in skills.values() for question in own]
    Path(out).mkdir(parents=True, exist_ok=True)
    start = forgetting.shares(skills, forgetting.ask_start(MODEL, questions, Path(out, "start.json")))
    print("| Rehearsal | The task's held-out loss | Other questions right | Largest fall |\n|---|--:|--:|--:|")
    print(f"| The start | | {statistics.fmean(start.values()):.2f} | |")
    for variant in variants or VARIANTS:
        loss = train(variant, Path(out, variant))["loss"]
        own = forgetting.shares(skills, forgetting.ask(str(Path(out, variant, "model")), MODEL, questions))
        fall = max(start[name] - share for name, share in own.items())
        print(f"| {variant} | {loss:.4f} | {statistics.fmean(own.values()):.2f} | {fall:.2f} |", flush=True)


if __name__ == "__main__":
    main()

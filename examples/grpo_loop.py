"""GRPO as a loop of your own over `preftune.Trainer`.

    python examples/grpo_loop.py --out tuned

It reaches the same weights as this command, which also validates, keeps checkpoints and gives a verdict:

    preftune train --model HuggingFaceTB/SmolLM2-135M-Instruct --data examples/data/prompts.jsonl \
        --judge examples.judges:correct --out runs/g sample.max_tokens=32 train.max_steps=15 \
        train.shuffle=none eval.holdout=0 optim.lr=7e-6 optim.schedule=constant
"""

import argparse
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

import preftune

PROMPTS_A_STEP, ANSWERS, MAX_TOKENS = 8, 8, 32


def grpo_step(trainer: preftune.Trainer, rows: list[dict[str, Any]], judge: Callable[..., float]) -> dict[str, float]:
    """Sample answers to the rows' prompts, and move the model towards those that beat the others of their group."""
    advantages, rewards = {}, []
    for row, group in zip(rows, trainer.sample(rows, count=ANSWERS, max_tokens=MAX_TOKENS), strict=True):
        own = [float(judge(row["prompt"], rollout.text, row)) for rollout in group]
        mean, spread = statistics.fmean(own), statistics.stdev(own) + 1e-4
        advantages |= {rollout: (reward - mean) / spread for rollout, reward in zip(group, own, strict=True)}
        rewards += own

    tokens = sum(len(rollout.token_ids) for rollout in advantages)

    def loss(rollout: preftune.Rollout, logps: Tensor) -> Tensor:
        return -advantages[rollout] * logps.sum() / tokens  # summed over the rollouts, this is a mean over tokens

    trainer.forward_backward(list(advantages), loss=loss)
    return trainer.optim_step() | {"reward": statistics.fmean(rewards)}


def main() -> None:
    from judges import correct

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, default=Path(__file__).parent / "data" / "prompts.jsonl")
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--lr", type=float, default=7e-6)
    parser.add_argument("--out", required=True)
    options = parser.parse_args()

    rows = [json.loads(line) for line in options.data.read_text(encoding="utf-8").splitlines()]
    with preftune.Trainer(model=options.model, optim={"lr": options.lr}) as trainer:
        for step in range(options.steps):
            batch = [rows[(step * PROMPTS_A_STEP + place) % len(rows)] for place in range(PROMPTS_A_STEP)]
            metrics = grpo_step(trainer, batch, correct)
            print(f"step {step + 1}: reward {metrics['reward']:.2f}, gradient norm {metrics['grad_norm']:.2f}")
        trainer.save(options.out)


if __name__ == "__main__":
    main()

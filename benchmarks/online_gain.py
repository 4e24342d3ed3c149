"""The GRPO command of docs/guides/checker.md with several seeds, beside TRL for equal wall time, on a CPU.

    python benchmarks/online_gain.py [KEY=VALUE ...] [--seeds 0 1 2] [--trl-seeds 0]

Run nothing else meanwhile. A seed also picks the held-out prompts. Times count from the start of each process, and
preftune's include its own held-out measuring. TRL gets the same prompts, batch, rate and limit on tokens, and its
result answers the held-out prompts through our sampler, with the same random streams.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import yaml
from online import grpo_trainer
from rounds import ROOT, correct, held_out_rewards, read, run, show
from workloads import MODEL

PROMPTS, TOKENS, STEPS = ROOT / "examples" / "data" / "prompts.jsonl", 32, 15


def train_trl(prompts: str, out: str, ours: str, deadline: str) -> None:
    """It ends with the first step that passes the deadline."""
    from transformers import TrainerCallback

    def reward(completions: list[Any], answer: list[str], others: list[Any], **_: Any) -> list[float]:
        rows = ({"answer": one, "others": rest} for one, rest in zip(answer, others, strict=True))
        return [correct("", said[-1]["content"], row) for said, row in zip(completions, rows, strict=True)]

    class OnTime(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            control.should_training_stop |= time.time() >= float(deadline)

    config = yaml.safe_load(Path(ours, "config.yaml").read_text())
    rows = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in read(Path(prompts))]
    settings = {
        "learning_rate": config["optim"]["lr"],
        "max_completion_length": TOKENS,
        "seed": config["train"]["seed"],
    }
    trainer = grpo_trainer(
        MODEL, rows, reward, config["train"]["batch_size"], 8, output_dir=out, max_steps=10**6, **settings
    )
    trainer.add_callback(OnTime())
    trainer.train()
    trainer.save_model(out)
    Path(out, "steps").write_text(str(trainer.state.global_step))


def main() -> None:
    from preftune.data.order import _HOLDOUT_STREAM, _permutation
    from preftune.evaluation.statistics import mean_of

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="for preftune")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--trl-seeds", type=int, nargs="*", default=[0])
    options = parser.parse_args()
    print(f"| Model | Seconds | Held-out reward | Change (95% interval) |\n{'|---' * 4}|")
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as scratch:
            ours, theirs, prompts, held_out = (Path(scratch, name) for name in ("a", "b", "a.jsonl", "b.jsonl"))
            given = "--model", MODEL, "--data", PROMPTS, "--judge", "examples.judges:correct", "--out", ours
            started = time.time()
            run(
                "-m",
                "preftune",
                "train",
                *given,
                f"sample.max_tokens={TOKENS}",
                f"train.max_steps={STEPS}",
                f"train.seed={seed}",
                *options.settings,
            )
            seconds, result = time.time() - started, json.loads((ours / "evaluation.json").read_text())["result"]
            figures = {name.removeprefix("samples/"): value for name, value in result.items()}
            show(f"preftune, seed {seed}, from {figures['reward_before']:.2f}: {result['verdict']}", seconds, figures)
            if seed not in options.trl_seeds:
                continue
            rows = read(PROMPTS)
            is_held = _permutation(len(rows), seed, _HOLDOUT_STREAM) < result["prompts"]
            for path, side in ((prompts, False), (held_out, True)):
                path.write_text(
                    "".join(json.dumps(r) + "\n" for r, held in zip(rows, is_held, strict=True) if held == side)
                )
            started = time.time()
            run(__file__, "trl", prompts, theirs, ours, started + seconds)
            taken, sampling = (
                time.time() - started,
                ["sample.temperature=1", f"sample.max_tokens={TOKENS}", f"sample.seed={seed}"],
            )
            before, after = (held_out_rewards(model, held_out, sampling) for model in (MODEL, theirs))
            figures = {"reward": after.mean()} | mean_of("reward_change", after - before, range(len(after)))
            show(f"TRL, seed {seed}, from {before.mean():.2f}, {(theirs / 'steps').read_text()} steps", taken, figures)


if __name__ == "__main__":
    train_trl(*sys.argv[2:]) if sys.argv[1:2] == ["trl"] else main()

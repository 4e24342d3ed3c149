"""`preftune rounds` with its defaults beside TRL's online DPO, for equal wall time, on a CPU.

    python benchmarks/rounds.py [KEY=VALUE ...] [--trl-rates 3.6e-6 1e-5] [--prompts 240]

Run nothing else meanwhile. Both train SmolLM2-135M-Instruct on the example prompts with the example judge, and a
quarter of the prompts is held out. Times count from the start of each process, and preftune's include its own held-out
measuring. TRL gets the time of the whole of preftune's job once for each learning rate. Every model answers the
held-out prompts through the same sampler and random streams.
"""

from __future__ import annotations

import argparse
import json
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from workloads import MODEL, Rows

ROOT = Path(__file__).resolve().parents[1]
correct = runpy.run_path(str(ROOT / "examples" / "judges.py"))["correct"]
TEMPERATURE, BATCH = 0.8, 8  # preftune's defaults


def read(path: Path) -> Rows:
    return [json.loads(line) for line in path.read_text().splitlines()]


def run(*arguments: object) -> None:
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)


def train_trl(prompts: str, out: str, rate: str, deadline: str) -> None:
    """It ends with the first step that passes the deadline. Its answers stop at its default of 64 tokens."""
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
    from trl.experimental.online_dpo import OnlineDPOConfig, OnlineDPOTrainer

    rows = {row["prompt"]: row for row in read(Path(prompts))}

    def reward(prompts: list[Rows], completions: list[Rows], **_: Any) -> list[float]:
        both = ((asked[-1]["content"], said[-1]["content"]) for asked, said in zip(prompts, completions, strict=True))
        return [correct(prompt, answer, rows[prompt]) for prompt, answer in both]

    class OnTime(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            control.should_training_stop |= time.time() >= float(deadline)

    settings = OnlineDPOConfig(
        output_dir=out,
        learning_rate=float(rate),
        lr_scheduler_type="constant",  # the number of steps is not known beforehand
        max_steps=10**6,
        per_device_train_batch_size=BATCH,
        temperature=TEMPERATURE,
        optim="adamw_torch_fused",
        gradient_checkpointing=False,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        report_to="none",
        seed=0,
    )
    trainer = OnlineDPOTrainer(
        model=AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"),
        reward_funcs=reward,
        args=settings,
        train_dataset=Dataset.from_list([{"prompt": [{"role": "user", "content": prompt}]} for prompt in rows]),
        processing_class=AutoTokenizer.from_pretrained(MODEL, padding_side="left"),
        callbacks=[OnTime()],
    )
    trainer.train()
    trainer.save_model(out)
    Path(out, "steps").write_text(str(trainer.state.global_step))


def held_out_rewards(model: object, prompts: Path, settings: list[str]) -> np.ndarray:
    out = prompts.with_name("answers.jsonl")
    out.unlink(missing_ok=True)
    sampling = [setting for setting in settings if setting.startswith("sample.")]
    run("-m", "preftune", "sample", "--model", model, "--data", prompts, "--out", out, *sampling, "sample.count=1")
    return np.array([correct(row["prompt"], row["answers"][0]["text"], row) for row in read(out)])


def show(name: str, seconds: float, figures: dict[str, Any]) -> None:
    low, high = figures["reward_change_interval"]
    change = f"{figures['reward_change']:+.2f} ({low:+.2f} to {high:+.2f})"
    print(f"| {name} | {seconds:.0f} | {figures['reward']:.2f} | {change} |", flush=True)


def main() -> None:
    from preftune.evaluation.statistics import mean_of

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="for preftune, to try the script out")
    parser.add_argument("--trl-rates", type=float, nargs="+", default=[3.6e-6, 1e-5], help="the first is preftune's")
    parser.add_argument("--prompts", type=int, default=240)
    options = parser.parse_args()
    rows = read(ROOT / "examples" / "data" / "prompts.jsonl")[: options.prompts]
    with tempfile.TemporaryDirectory() as scratch:
        prompts, held_out, out = (Path(scratch, name) for name in ("train.jsonl", "held-out.jsonl", "rounds"))
        for path, part in ((held_out, rows[: len(rows) // 4]), (prompts, rows[len(rows) // 4 :])):
            path.write_text("".join(json.dumps(row) + "\n" for row in part))
        before = held_out_rewards(MODEL, held_out, options.settings)  # this also downloads the model
        print(f"| Model | Seconds | Held-out reward | Change (95% interval) |\n{'|---' * 4}|")
        print(f"| The start | 0 | {before.mean():.2f} | |", flush=True)

        started = time.time()
        given = "--model", MODEL, "--data", prompts, "--judge", "examples.judges:correct", f"eval.data={held_out}"
        run("-m", "preftune", "rounds", *given, "--out", out, *options.settings)
        seconds = time.time() - started
        for line in read(out / "rounds.jsonl")[1:]:
            saved = (out / f"round-{line['round']}" / "model" / "model.safetensors").stat().st_mtime
            show(f"preftune, round {line['round']}", saved - started, line)

        for rate in options.trl_rates:
            started, out = time.time(), Path(scratch, f"trl-{rate:g}")
            run(__file__, "trl", prompts, out, rate, started + seconds)
            taken, after = time.time() - started, held_out_rewards(out, held_out, options.settings)
            figures = {"reward": after.mean()} | mean_of("reward_change", after - before, range(len(after)))
            show(f"TRL online DPO, rate {rate:g}, {(out / 'steps').read_text()} steps", taken, figures)


if __name__ == "__main__":
    train_trl(*sys.argv[2:]) if sys.argv[1:2] == ["trl"] else main()

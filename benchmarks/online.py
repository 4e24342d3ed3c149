"""Time and peak memory of two GRPO steps, beside TRL's GRPOTrainer.

    python benchmarks/online.py --data FOLDER [online-short] [online-long] [--micro-batch N] [--device cuda]

TRL samples as it always does, and is timed so. Its answers are then replaced by ours, so that both update on the
same tokens and their losses and gradient norms can be compared. Run nothing else meanwhile.
On CUDA both compute in bf16, TRL samples through vLLM where that is installed and keeps its own answers, and only the
second step is timed. That has not run on a GPU.
"""

from __future__ import annotations

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
import zlib
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from speed import warm_up
from workloads import MODEL, STEPS

ANSWERS, TOKENS, RATE = 8, 48, 1e-5


class Workload(NamedTuple):
    file: str
    batch: int  # prompts
    micro_batch: int  # TRL's, in answers


WORKLOADS = {
    "online-short": Workload("polite-pairs.json", 4, 4),
    "online-long": Workload("finegrained-qa-pairs.jsonl.gz", 2, 1),
}


def seldom_tied(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [zlib.crc32(repr(list(ids)).encode()) % 1000 / 1000 for ids in completion_ids]


def prompts_of(name: str, folder: Path) -> list[dict[str, Any]]:
    path = folder / WORKLOADS[name].file
    if name == "online-short":
        texts = ["\n".join(filter(None, (row["instruction"], row["input"]))) for row in json.loads(path.read_bytes())]
    else:
        lines = gzip.decompress(path.read_bytes()).splitlines()
        texts = [text for line in lines if 1500 <= len(text := json.loads(line)["prompt"]) <= 2200]
    first = list(dict.fromkeys(texts))[: STEPS * WORKLOADS[name].batch]
    return [{"prompt": [{"role": "user", "content": text}]} for text in first]


def read(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def grpo_trainer(model: str, rows: Any, reward: Any, batch: int, micro_batch: int, **settings: Any) -> Any:
    """`given`, where the caller sets it, yields the answers that replace TRL's own."""
    import trl
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer

    class Trainer(trl.GRPOTrainer):
        given: Any = None

        def _generate_single_turn(self, *arguments: Any, **keywords: Any) -> Any:
            own, *rest = super()._generate_single_turn(*arguments, **keywords)
            return own if self.given is None else [next(self.given) for _ in own], *rest

    usual = {"use_cpu": True, "bf16": False, "optim": "adamw_torch_fused", "lr_scheduler_type": "constant"}
    config = trl.GRPOConfig(
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=batch * ANSWERS // micro_batch,
        num_generations=ANSWERS,
        activation_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **usual | settings,
    )
    return Trainer(
        model=AutoModelForCausalLM.from_pretrained(model, dtype="float32"),
        reward_funcs=reward,
        args=config,
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(model),
    )


def trl_side(name: str, model: str, rows: str, ours: str, out: str, micro_batch: str, device: str) -> None:
    from transformers import TrainerCallback

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

        on_step_end = on_train_begin

    ends: list[float] = []
    settings = {"max_completion_length": TOKENS, "learning_rate": RATE, "max_steps": STEPS, "shuffle_dataset": False}
    batch = WORKLOADS[name].batch
    if device == "cuda":
        settings |= {"use_cpu": False, "bf16": True, "use_vllm": bool(find_spec("vllm")), "vllm_mode": "colocate"}
    trainer = grpo_trainer(model, read(Path(rows)), seldom_tied, batch, int(micro_batch), output_dir=out, **settings)
    if device == "cpu":
        trainer.given = (one["token_ids"] for row in read(Path(ours, "samples.jsonl")) for one in row["answers"])
    trainer.add_callback(Clock())
    trainer.train()
    trainer.save_model(out)
    lines = [line for line in trainer.state.log_history if "loss" in line]
    timed = (line | {"step_time": ends[step + 1] - ends[step]} for step, line in enumerate(lines))
    Path(out, "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in timed))


def measure(side: str, arguments: list[Any], out: Path, untimed: int) -> tuple[float, float, float, list[float]]:
    """Seconds of the process and of a step, peak GB, and each step's loss and gradient norm."""
    cold = {"PREFTUNE_CACHE": f"{out}-cache", "HF_DATASETS_CACHE": f"{out}-datasets"}
    with tempfile.TemporaryFile("w+") as log:
        started, command = time.perf_counter(), [sys.executable, *map(str, arguments)]
        child = subprocess.Popen(command, env=os.environ | cold, stdout=log, stderr=log, cwd=Path(__file__).parent)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - started
        if status:
            sys.exit(f"{side} failed:\n{log.seek(0) or log.read()}")
    lines, peak = read(out / "metrics.jsonl"), usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    step, curve = (
        fmean(line["step_time"] for line in lines[untimed:]),
        [line[k] for line in lines for k in ("loss", "grad_norm")],
    )
    print(f"{side}: {seconds:.1f} s, {step:.1f} s a step, {peak:.2f} GB; loss and norm {curve}", file=sys.stderr)
    return seconds, step, peak, curve


def compare(name: str, folder: Path, model: str, micro_batch: int, device: str) -> str:
    on_gpu = device == "cuda"
    with tempfile.TemporaryDirectory() as scratch:
        rows, ours, theirs = (Path(scratch, part) for part in ("prompts.jsonl", "ours", "theirs"))
        rows.write_text("".join(json.dumps(row) + "\n" for row in prompts_of(name, folder)))
        settings = (
            f"model.device={device} model.precision={'bf16' if on_gpu else 'fp32'} "
            f"train.batch_size={WORKLOADS[name].batch} train.shuffle=none "
            f"sample.max_tokens={TOKENS} optim.lr={RATE} optim.schedule=constant eval.holdout=0 "
            "eval.skills=false checkpoint.keep_last=0 log.samples=1"
        )
        given = ["--model", model, "--data", rows, "--judge", "online:seldom_tied", "--out", ours, *settings.split()]
        own = measure(f"{name}, preftune", ["-m", "preftune", "train", *given], ours, on_gpu)
        peer = measure(
            f"{name}, TRL", [__file__, "trl", name, model, rows, ours, theirs, micro_batch, device], theirs, on_gpu
        )
    if on_gpu:
        return f"| `{name}` | {peer[1] / own[1]:.1f} | {peer[0] / own[0]:.1f} | | |"
    gap = max(abs(one - other) / max(abs(other), 1) for one, other in zip(own[3], peer[3], strict=True))
    return f"| `{name}` | {peer[1] / own[1]:.1f} | {peer[0] / own[0]:.1f} | {own[2] / peer[2]:.2f} | {gap:.0e} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"default: {', '.join(WORKLOADS)}")
    parser.add_argument("--data", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--micro-batch", type=int, help="TRL's, in answers")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--model", default=MODEL, help="another one, to try the script out")
    options = parser.parse_args()
    warm_up()
    print(f"| Workload | A step, times TRL's speed | The process | Memory, of TRL's | Largest gap |\n{'|---' * 5}|")
    for name in options.workloads or WORKLOADS:
        usual = WORKLOADS[name].micro_batch if options.device == "cpu" else WORKLOADS[name].batch * ANSWERS
        print(
            compare(name, options.data.resolve(), options.model, options.micro_batch or usual, options.device),
            flush=True,
        )


if __name__ == "__main__":
    trl_side(*sys.argv[2:]) if sys.argv[1:2] == ["trl"] else main()

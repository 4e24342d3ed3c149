"""Training steps on a GPU in bf16, beside TRL at its best, with a random model of Llama 3.2 1B's shape.

    python benchmarks/gpu.py [WORKLOAD ...] [--data FOLDER]

It times the steps after the first, and the reference pass. TRL runs twice, and is timed once it has met every shape.
Without --data it generates rows, and downloads only TRL's Hub kernels.
The workload `lean-8B` is preftune's alone: `chat` on Llama 3.1 8B's shape, with bf16 weights and 8-bit AdamW.
"""

from __future__ import annotations

import argparse
import gc
import itertools
import json
import sys
import tempfile
import time
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from gpu_rows import BATCHES, generated_rows, public_rows
from random_model import SIZES, llama, llama_config, word_tokenizer
from table import HEADER, Measured, matmul_rate, table_row
from transformers import AutoTokenizer, TrainerCallback
from trl_side import build_trainer, logged_steps
from workloads import MODEL, WORKLOADS, Rows, Workload, count_work

import preftune
from preftune.commands.train import program
from preftune.data import DataConfig, prepare

TOLERANCE = {"cuda": 5e-2, "cpu": 1e-3}
LEAN = "lean-8B"


@dataclass(frozen=True)
class Setting:
    config: Any
    tokenizer: Any
    device: str
    steps: int
    data: Path | None
    scale: float
    lean: bool = False

    def load(self) -> Any:
        return llama(self.config, self.device, torch.bfloat16 if self.lean else torch.float32)

    def workload(self, name: str) -> tuple[Workload, Rows]:
        batch = 2 * max(round(BATCHES[name] * self.scale / 2), 1)  # even, as TRL's micro-batches are
        workload = replace(WORKLOADS.get(name, WORKLOADS["ranked"]), batch=batch)
        count = workload.batch * self.steps
        if self.data is None:
            return workload, generated_rows(name, count, self.config)
        return workload, public_rows(name, count, self.data, self.tokenizer)

    def begin(self) -> None:
        gc.collect()
        if self.device == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def now(self) -> float:
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def measured(self, ends: list[float], lines: list[dict[str, Any]], before: float = 0.0) -> Measured:
        """The time of all steps, at the pace of those after the first."""
        seconds = before + (ends[-1] - ends[0]) * self.steps / (self.steps - 1)
        peak = torch.cuda.max_memory_allocated() / 1e9 if self.device == "cuda" else float("nan")
        return Measured(seconds, peak, [(line["loss"], line["grad_norm"]) for line in lines])


class Done(Exception):
    """Ends a run before it saves its model."""


def ours(workload: Workload, rows: Rows, setting: Setting, out: Path) -> Measured:
    ends, lines, reference_pass = [], [], []
    build_sources = program.build_sources

    def timed_reference(*arguments: Any) -> Any:
        started, reference = setting.now(), build_sources(*arguments)
        reference_pass.append(setting.now() - started)
        return reference

    def note(line: dict[str, Any]) -> None:
        ends.append(setting.now())
        lines.append(line)
        if line["step"] == setting.steps:
            raise Done

    setting.begin()
    model = {"path": setting.load(), "device": setting.device, "compile": setting.device == "cuda"}
    settings = workload.settings(setting.steps)
    if setting.lean:
        model["weights"], settings["optim"]["name"] = "bf16", "adamw8bit"
    with mock.patch.object(program, "build_sources", timed_reference), suppress(Done):
        preftune.train(
            model=model,
            tokenizer=setting.tokenizer,
            data=settings.pop("data") | {"path": rows},
            out=out,
            callbacks=[note],
            reference={"cache": False},
            **settings,
        )
    step, record = (ends[-1] - ends[0]) / (setting.steps - 1), json.loads((out / "run.json").read_text())
    taken = {key: record[key] for key in ("attention", "compiled", "recompute", "weights", "planned_memory")}
    print(f"preftune: {step:.2f} s a step, with {taken}", file=sys.stderr)
    return setting.measured(ends, lines, before=reference_pass[0])


def with_hub_kernels(model: Any) -> Any:
    """What `model_init_kwargs={"use_kernels": True}` does. TRL ignores that for a model that is already loaded."""
    model.train().set_use_kernels(True)
    return model


def has_hub_kernels(setting: Setting) -> bool:
    if setting.device != "cuda":
        return False
    try:
        with_hub_kernels(setting.load())
    except Exception as error:  # the package may be missing, or the Hub out of reach
        print(f"TRL runs without Hub kernels: {error}", file=sys.stderr)
        return False
    return True


def theirs(
    workload: Workload, rows: Rows, setting: Setting, out: Path, micro_batch: int, kernels: bool
) -> Measured | None:
    """None where it runs out of memory."""
    ends = []

    def load() -> Any:
        return with_hub_kernels(setting.load()) if kernels else setting.load()

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(setting.now())

    setting.begin()
    on_gpu = setting.device == "cuda"
    options = {"output_dir": str(out), "max_steps": setting.steps, "use_cpu": not on_gpu, "bf16": on_gpu}
    with suppress(torch.OutOfMemoryError), redirect_stdout(sys.stderr):
        trainer = build_trainer(workload, rows, load, setting.tokenizer, micro_batch, **options)
        trainer.add_callback(Clock())
        trainer.train()
        return setting.measured(ends, logged_steps(trainer))
    return None


def compare(name: str, setting: Setting, rate: float) -> str:
    workload, rows = setting.workload(name)
    corpus = prepare(DataConfig(), setting.tokenizer, context=None, rows=rows)
    work = count_work(workload, [corpus[place] for place in range(len(corpus))], setting.config)
    kernels = has_hub_kernels(setting)
    peers: dict[int, Measured] = {}
    with tempfile.TemporaryDirectory() as scratch:
        own = ours(workload, rows, setting, Path(scratch, "ours"))
        # From the smallest micro-batch that is worth trying, doubling for as long as that is faster.
        for size in itertools.takewhile(lambda size: workload.batch % size == 0, (2**power for power in range(1, 9))):
            run = partial(theirs, workload, rows, setting, Path(scratch, "TRL"), size, kernels)
            peer = run() and run()  # later steps bring new shapes, for which its kernels compile and tune
            if peer is None or any(peer.seconds > earlier.seconds for earlier in peers.values()):
                break
            peers[size] = peer
    if not peers:
        return f"| {name} | {own.seconds:.3g} s, {own.gigabytes:.2f} GB | TRL ran out of memory |"
    row = table_row(workload, name, [[own, peers[max(peers)]]], work, rate, max(peers), TOLERANCE[setting.device])
    return row if kernels else f"{row} TRL without Hub kernels"


def lean_row(setting: Setting, size: str) -> str:
    setting = replace(setting, config=llama_config(size, vocab_size=setting.config.vocab_size), lean=True)
    with tempfile.TemporaryDirectory() as scratch:
        own = ours(*setting.workload("chat"), setting, Path(scratch, "ours"))
    return f"| {LEAN} | {own.seconds:.3g} s, {own.gigabytes:.2f} GB |"


def main() -> None:
    names = [*BATCHES, LEAN]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"default: all of {', '.join(names)}")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu tries the script, in fp32")
    parser.add_argument("--size", choices=list(SIZES), default="1B")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--scale", type=float, default=1, help="times each workload's batch")
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="the public files of docs/benchmark.md")
    parser.add_argument("--tokenizer", default=MODEL, help="for --data: a folder or a hub name")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(names):
        parser.error(f"no workload {min(unknown)}: choose from {', '.join(names)}")
    if options.steps < 2 or options.scale <= 0:
        parser.error("--steps must be at least 2, and --scale above 0")
    if options.device == "cuda" and torch.cuda.device_count() != 1:
        parser.error(f"this needs one CUDA device and sees {torch.cuda.device_count()}: set CUDA_VISIBLE_DEVICES")
    config = llama_config(options.size)
    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer) if options.data else word_tokenizer(config)
    config = llama_config(options.size, vocab_size=max(config.vocab_size, len(tokenizer)))
    setting = Setting(config, tokenizer, options.device, options.steps, options.data, options.scale)
    rate = matmul_rate(8192, 2048, 8192, "bfloat16", "cuda") if options.device == "cuda" else matmul_rate(256, 256, 256)
    print(HEADER)
    large = "8B" if options.device == "cuda" else options.size
    for name in options.workloads or names:
        print(lean_row(setting, large) if name == LEAN else compare(name, setting, rate), flush=True)


if __name__ == "__main__":
    main()

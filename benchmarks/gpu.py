"""The speed workloads on a GPU in bf16, beside TRL, with a random 1B model and generated rows. Nothing is downloaded.

    python benchmarks/gpu.py [WORKLOAD ...]

A GPU would spend two steps' process on starting up, so this times steps after the first, the reference included.
"""

from __future__ import annotations

import argparse
import gc
import itertools
import random
import sys
import tempfile
import time
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from random_model import SIZES, llama, llama_config, word_tokenizer, words
from table import HEADER, Measured, matmul_rate, table_row
from transformers import TrainerCallback
from trl_side import build_trainer, logged_steps
from workloads import CUTS, WORKLOADS, Rows, Workload, as_final_token, count_work

import preftune
from preftune.commands.train import session
from preftune.data import DataConfig, prepare

TOLERANCE = {"cuda": 5e-2, "cpu": 1e-3}
# About as in the public files: a prompt's and an answer's mean tokens, and how many answers a prompt has.
SHAPES = {
    "chat": (100, 210, 2),
    "dialogue": (115, 42, 2),
    "ranked": (400, 50, 4),
    "short": (45, 14, 2),
    "unpaired": (160, 165, 1),
    "final-token": (100, 210, 1),
}


@dataclass(frozen=True)
class Setting:
    config: Any
    tokenizer: Any
    device: str
    steps: int

    def load(self) -> Any:
        return llama(self.config, self.device)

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
        if WORKLOADS[name].final_token:
            for cut in range(1, CUTS + 1):
                context = " ".join(prompt + answers[0][: len(answers[0]) * cut // (CUTS + 1)])
                rows.append({"prompt": context, "chosen": f" w{cut}", "rejected": " w0"})
        elif answer_count == 1:
            rows.append(asked | {"completion": replies[0], "label": len(rows) % 2 == 0})
        else:
            rows += [asked | {"chosen": a, "rejected": b} for a, b in itertools.combinations(replies, 2)]
    return rows[:count]


class Done(Exception):
    """Ends a run before it saves its model."""


def ours(workload: Workload, rows: Rows, setting: Setting, out: Path) -> Measured:
    ends, lines, reference_pass = [], [], []
    build_reference = session.build_reference

    def timed_reference(*arguments: Any) -> Any:
        started, reference = setting.now(), build_reference(*arguments)
        reference_pass.append(setting.now() - started)
        return reference

    def note(line: dict[str, Any]) -> None:
        ends.append(setting.now())
        lines.append(line)
        if line["step"] == setting.steps:
            raise Done

    setting.begin()
    precision = "bf16" if setting.device == "cuda" else "fp32"
    with mock.patch.object(session, "build_reference", timed_reference), suppress(Done):
        preftune.train(
            model={"path": setting.load(), "device": setting.device, "precision": precision},
            tokenizer=setting.tokenizer,
            data=rows,
            out=out,
            callbacks=[note],
            reference={"cache": False},
            **workload.settings(setting.steps),
        )
    return setting.measured(ends, lines, before=reference_pass[0])


def theirs(workload: Workload, rows: Rows, setting: Setting, out: Path, micro_batch: int) -> Measured | None:
    """None where it runs out of memory."""
    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(setting.now())

    setting.begin()
    on_gpu = setting.device == "cuda"
    options = {"output_dir": str(out), "max_steps": setting.steps, "use_cpu": not on_gpu, "bf16": on_gpu}
    with suppress(torch.OutOfMemoryError), redirect_stdout(sys.stderr):
        trainer = build_trainer(workload, rows, setting.load, setting.tokenizer, micro_batch, **options)
        trainer.add_callback(Clock())
        trainer.train()
        return setting.measured(ends, logged_steps(trainer))
    return None


def compare(name: str, setting: Setting, scale: int, rate: float) -> str:
    workload = replace(WORKLOADS[name], batch=WORKLOADS[name].batch * scale)
    rows = generated_rows(name, workload.batch * setting.steps, setting.config)
    our_rows = list(map(as_final_token, rows)) if workload.final_token else rows
    corpus = prepare(DataConfig(), setting.tokenizer, context=None, rows=our_rows)
    work = count_work(workload, [corpus[place] for place in range(len(corpus))], setting.config)
    with tempfile.TemporaryDirectory() as scratch:
        own = ours(workload, our_rows, setting, Path(scratch, "ours"))
        sizes = [workload.batch // parts for parts in (1, 2, 4, 8) if workload.batch % parts == 0]
        peers = {size: theirs(workload, rows, setting, Path(scratch, "TRL"), size) for size in sizes if size > 1}
    fitting = {size: peer for size, peer in peers.items() if peer is not None}
    if not fitting:
        return f"| {name} | TRL ran out of memory at every micro-batch |"
    best = min(fitting, key=lambda size: fitting[size].seconds)
    return table_row(name, [[own, fitting[best]]], work, rate, best, TOLERANCE[setting.device])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"default: all of {', '.join(WORKLOADS)}")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu tries the script, in fp32")
    parser.add_argument("--size", choices=list(SIZES), default="1B")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--scale", type=int, default=4, help="times each workload's batch")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no workload {min(unknown)}: choose from {', '.join(WORKLOADS)}")
    if options.steps < 2 or options.scale < 1:
        parser.error("--steps must be at least 2, and --scale at least 1")
    if options.device == "cuda" and torch.cuda.device_count() != 1:
        parser.error(f"this needs one CUDA device and sees {torch.cuda.device_count()}: set CUDA_VISIBLE_DEVICES")
    config = llama_config(options.size)
    setting = Setting(config, word_tokenizer(config), options.device, options.steps)
    rate = matmul_rate(8192, 2048, 8192, "bfloat16", "cuda") if options.device == "cuda" else matmul_rate(256, 256, 256)
    print(HEADER)
    for name in options.workloads or WORKLOADS:
        print(compare(name, setting, options.scale, rate), flush=True)


if __name__ == "__main__":
    main()

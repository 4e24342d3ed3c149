"""Time and peak memory of two steps of GRPO or distillation, beside TRL's GRPOTrainer or DistillationTrainer.

    python benchmarks/online.py --data FOLDER [online-short] [online-long] [--micro-batch N ...] [--device cuda]
    python benchmarks/online.py --data FOLDER distill    # or distill-short, or distill-long

Distillation is by reverse KL, on the prompts of the GRPO workloads. GRPO runs on them too, and the last column gives
distillation's speed-up as a share of GRPO's. The target is 0.75 or more, in no more memory than TRL takes.
TRL's DistillationTrainer samples one answer a row, so it is given each prompt once for each answer.

--micro-batch 2 4 8 runs TRL with each, and compares with the fastest. --repeats 3 alternates the sides three times,
and gives each ratio's median and range. --prompts, --answers, --tokens and --steps make a shorter run. With one step,
the peak memory is too low on both sides, since AdamW's state does not exist yet during the backward pass.
--release CHECKOUT takes a checkout of an earlier release as the peer, in TRL's place.

TRL samples as it always does, and is timed so. Its answers are then replaced by ours, so that both update on the
same tokens. The script fails if their losses or gradient norms then differ. Run nothing else meanwhile.
On CUDA both compute in bf16, TRL samples through vLLM where that is installed and keeps its own answers, and only the
second step is timed. That has not run on a GPU.
"""

from __future__ import annotations

import argparse
import gzip
import json
import math
import os
import subprocess
import sys
import tempfile
import time
import zlib
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

from speed import warm_up
from workloads import MODEL, STEPS

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
ANSWERS, TOKENS, RATE = 8, 48, 1e-5
LARGEST_GAP = 1e-3  # between the two sides' losses and gradient norms
TARGET = 0.75  # distillation's speed-up, as a share of GRPO's


class Workload(NamedTuple):
    file: str
    batch: int  # prompts
    micro_batch: int  # TRL's, in answers
    beside: str | None = None  # for distillation, the GRPO workload with the same prompts


WORKLOADS = {
    "online-short": Workload("polite-pairs.json", 4, 4),
    "online-long": Workload("finegrained-qa-pairs.jsonl.gz", 2, 1),
    "distill-short": Workload("polite-pairs.json", 4, 4, "online-short"),
    "distill-long": Workload("finegrained-qa-pairs.jsonl.gz", 2, 1, "online-long"),
}


class Job(NamedTuple):
    """What both sides run."""

    model: str
    teacher: str | None  # without one, it is GRPO
    batch: int
    answers: int
    tokens: int
    steps: int
    micro_batches: list[int]  # TRL runs once with each
    device: str


class Measured(NamedTuple):
    seconds: float  # of the process
    step: float  # seconds
    peak: float  # GB
    curve: list[float]  # each step's loss and gradient norm


class Result(NamedTuple):
    """One run of preftune, and TRL's fastest run on the same answers."""

    own: Measured
    peer: Measured
    micro_batch: int
    gap: float  # the largest, over all of TRL's runs

    @property
    def lead(self) -> float:
        return self.peer.step / self.own.step


def seldom_tied(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [zlib.crc32(repr(list(ids)).encode()) % 1000 / 1000 for ids in completion_ids]


def prompts_of(path: Path, count: int) -> list[dict[str, Any]]:
    if path.suffix == ".json":
        texts = ["\n".join(filter(None, (row["instruction"], row["input"]))) for row in json.loads(path.read_bytes())]
    else:
        lines = gzip.decompress(path.read_bytes()).splitlines()
        texts = [text for line in lines if 1500 <= len(text := json.loads(line)["prompt"]) <= 2200]
    return [{"prompt": [{"role": "user", "content": text}]} for text in list(dict.fromkeys(texts))[:count]]


def read(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def trl_settings(answers_in_a_step: int, micro_batch: int) -> dict[str, Any]:
    """Return TRL's fastest settings on a CPU."""
    return {
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": answers_in_a_step // micro_batch,
        "use_cpu": True,
        "bf16": False,
        "optim": "adamw_torch_fused",
        "lr_scheduler_type": "constant",
        "activation_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }


def grpo_trainer(
    model: str, rows: Any, reward: Any, batch: int, micro_batch: int, answers: int = ANSWERS, **settings: Any
) -> Any:
    """Build TRL's GRPOTrainer. Its `given`, where the caller sets it, yields the answers that replace TRL's own."""
    import trl
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer

    class Trainer(trl.GRPOTrainer):
        given: Any = None

        def _generate_single_turn(self, *arguments: Any, **keywords: Any) -> Any:
            own, *rest = super()._generate_single_turn(*arguments, **keywords)
            return own if self.given is None else [next(self.given) for _ in own], *rest

    return Trainer(
        model=AutoModelForCausalLM.from_pretrained(model, dtype="float32"),
        reward_funcs=reward,
        args=trl.GRPOConfig(num_generations=answers, **trl_settings(batch * answers, micro_batch) | settings),
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(model),
    )


def distillation_trainer(job: Job, rows: Any, micro_batch: int, **settings: Any) -> Any:
    """Build TRL's DistillationTrainer, with a `given` like that of `grpo_trainer`."""
    import trl
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer

    class Trainer(trl.DistillationTrainer):
        given: Any = None

        def _generate_single_turn(self, *arguments: Any, **keywords: Any) -> Any:
            own = super()._generate_single_turn(*arguments, **keywords)
            return own if self.given is None else [next(self.given) for _ in own]

    return Trainer(
        model=AutoModelForCausalLM.from_pretrained(job.model, dtype="float32"),
        teacher_model=AutoModelForCausalLM.from_pretrained(job.teacher, dtype="float32"),
        args=trl.DistillationConfig(beta=1.0, **trl_settings(job.batch * job.answers, micro_batch) | settings),
        train_dataset=Dataset.from_list([row for row in rows for _ in range(job.answers)]),
        processing_class=AutoTokenizer.from_pretrained(job.model),
    )


def trl_side(job_as_json: str, micro_batch: str, rows: str, ours: str, out: str) -> None:
    """Train with TRL on the answers of the run in `ours`, and write its metrics to `out`."""
    from transformers import TrainerCallback

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

        on_step_end = on_train_begin

    ends: list[float] = []
    job, prompts = Job(*json.loads(job_as_json)), read(Path(rows))
    settings: dict[str, Any] = {"output_dir": out, "learning_rate": RATE, "shuffle_dataset": False}
    settings |= {"max_completion_length": job.tokens, "max_steps": job.steps}
    if job.device == "cuda":
        settings |= {"use_cpu": False, "bf16": True, "use_vllm": bool(find_spec("vllm")), "vllm_mode": "colocate"}
    if job.teacher:
        trainer = distillation_trainer(job, prompts, int(micro_batch), **settings)
    else:
        trainer = grpo_trainer(job.model, prompts, seldom_tied, job.batch, int(micro_batch), job.answers, **settings)
    if job.device == "cpu":
        trainer.given = (one["token_ids"] for row in read(Path(ours, "samples.jsonl")) for one in row["answers"])
    trainer.add_callback(Clock())
    trainer.train()
    trainer.save_model(out)
    lines = [line for line in trainer.state.log_history if "loss" in line]
    timed = (line | {"step_time": ends[step + 1] - ends[step]} for step, line in enumerate(lines))
    Path(out, "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in timed))


def measure(side: str, arguments: list[Any], out: Path, untimed: int, release: Path | None = None) -> Measured:
    cold = {"PREFTUNE_CACHE": f"{out}-cache", "HF_DATASETS_CACHE": f"{out}-datasets"}
    cold |= {"PYTHONPATH": str(release.resolve() / "src")} if release else {}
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
    return Measured(seconds, step, peak, curve)


def largest_gap(job: Job, own: Measured, peer: Measured) -> float:
    """Return the largest relative difference in losses and gradient norms, or infinity if one is not finite."""
    floor = 1e-6 if job.teacher else 1  # GRPO's loss is near 0
    gaps = [abs(one - other) / max(abs(other), floor) for one, other in zip(own.curve, peer.curve, strict=True)]
    return max(gaps) if all(map(math.isfinite, gaps)) else math.inf


def compare(name: str, folder: Path, job: Job, release: Path | None = None) -> Result:
    """Run preftune and then TRL or the release, each in a process of its own."""
    on_gpu = job.device == "cuda"
    with tempfile.TemporaryDirectory() as scratch:
        rows, ours = Path(scratch, "prompts.jsonl"), Path(scratch, "ours")
        prompts = prompts_of(folder / WORKLOADS[name].file, job.steps * job.batch)
        if len(prompts) < job.steps * job.batch:
            sys.exit(f"{name} has only {len(prompts)} prompts. Lower --steps or --prompts.")
        rows.write_text("".join(json.dumps(row) + "\n" for row in prompts))
        settings = (
            f"model.device={job.device} model.precision={'bf16' if on_gpu else 'fp32'} "
            f"train.batch_size={job.batch} train.shuffle=none sample.count={job.answers} "
            f"sample.max_tokens={job.tokens} optim.lr={RATE} optim.schedule=constant eval.holdout=0 "
            "eval.skills=false checkpoint.keep_last=0 log.samples=1"
        )
        method = f"teacher.path={job.teacher}" if job.teacher else "judge.function=online:seldom_tied"
        command = ["-m", "preftune", "train", "--model", job.model, "--data", rows, method, *settings.split()]
        own = measure(f"{name}, preftune", [*command, "--out", ours], ours, on_gpu)
        if release:
            theirs = Path(scratch, "release")
            peer = measure(f"{name}, the release", [*command, "--out", theirs], theirs, on_gpu, release)
            return Result(own, peer, 0, largest_gap(job, own, peer))
        peers = {}
        for size in job.micro_batches:
            theirs = Path(scratch, f"theirs-{size}")
            arguments = [__file__, "trl", json.dumps(job), size, rows, ours, theirs]
            peers[size] = measure(f"{name}, TRL with micro-batch {size}", arguments, theirs, on_gpu)
    fastest = min(peers, key=lambda size: peers[size].step)
    return Result(own, peers[fastest], fastest, max(largest_gap(job, own, peer) for peer in peers.values()))


def job_of(workload: Workload, options: argparse.Namespace) -> Job:
    batch = options.prompts or workload.batch
    answers = batch * options.answers
    usual = math.gcd(workload.micro_batch, answers) if options.device == "cpu" else answers
    sizes = list(dict.fromkeys(options.micro_batch or [usual]))
    if any(size < 1 or answers % size for size in sizes):
        sys.exit(f"--micro-batch must divide the {answers} answers of a step.")
    teacher = options.teacher if workload.beside else None
    return Job(options.model, teacher, batch, options.answers, options.tokens, options.steps, sizes, options.device)


def in_order(names: list[str]) -> list[str]:
    """Expand `distill`, and put each distillation workload after the GRPO workload that it is compared with."""
    named = [one for name in names for one in (("distill-short", "distill-long") if name == "distill" else (name,))]
    if unknown := set(named) - set(WORKLOADS):
        sys.exit(f"There is no workload {min(unknown)}. Choose from distill, {', '.join(WORKLOADS)}.")
    return list(dict.fromkeys(one for name in named for one in (WORKLOADS[name].beside, name) if one))


def spread(ratios: list[float]) -> str:
    """Format the median, with the range if there are several."""
    return f"{median(ratios):.2f}" + (f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else "")


def table_row(name: str, results: dict[str, list[Result]], on_cpu: bool) -> str:
    """Format a workload's ratios. On a GPU, neither the memory nor the losses are compared."""
    runs, beside = results[name], WORKLOADS[name].beside
    memory, gap = [run.own.peak / run.peer.peak for run in runs], max(run.gap for run in runs)
    share = ""
    if beside:
        shares = [run.lead / grpo.lead for run, grpo in zip(runs, results[beside], strict=True)]
        share = spread(shares)
        if on_cpu and all(run.gap <= LARGEST_GAP for run in runs + results[beside]):
            share += ", target " + ("met" if median(shares) >= TARGET and median(memory) <= 1 else "missed")
    cells = (
        f"`{name}`",
        f"{median(run.own.step for run in runs):.1f} s, {median(run.peer.step for run in runs):.1f} s",
        ", ".join(map(str, sorted({run.micro_batch for run in runs}))),
        spread([run.lead for run in runs]),
        spread([run.peer.seconds / run.own.seconds for run in runs]),
        spread(memory) if on_cpu else "",
        f"{gap:.0e}" if on_cpu else "",
        share,
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", default=["online-short", "online-long"])
    parser.add_argument("--data", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--micro-batch", type=int, nargs="+", metavar="N", help="TRL's, in answers; the fastest counts")
    parser.add_argument("--release", type=Path, metavar="CHECKOUT", help="the peer, in TRL's place")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--prompts", type=int, help="in a step; default: 4 short ones or 2 long ones")
    parser.add_argument("--answers", type=int, default=ANSWERS, help="to each prompt; GRPO needs 2 or more")
    parser.add_argument("--tokens", type=int, default=TOKENS, help="at most, in an answer")
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--model", default=MODEL, help="another one, to try the script out")
    parser.add_argument("--teacher", default=TEACHER, help="another one, with the model's tokenizer")
    options = parser.parse_args()
    if min(options.repeats, options.steps, options.tokens) < 1 or options.answers < 2:
        parser.error("--repeats, --steps and --tokens must be 1 or more, and --answers 2 or more")
    jobs = {name: job_of(WORKLOADS[name], options) for name in in_order(options.workloads)}
    if any(job.teacher for job in jobs.values()) and not Path(options.teacher).exists():
        # The timed runs are offline. Another process loads it, since a child's peak memory starts from this one's.
        program = "import sys, transformers as t; t.AutoModelForCausalLM.from_pretrained(sys.argv[1])"
        program += "; t.AutoTokenizer.from_pretrained(sys.argv[1])"
        subprocess.run([sys.executable, "-c", program, options.teacher], check=True)
    warm_up(release=options.release)
    titles = "Workload", "A step: ours, TRL's", "TRL's micro-batch", "Speed-up", "Of the process", "Memory, of TRL's"
    titles = tuple(title.replace("TRL's", "the release's") for title in titles) if options.release else titles
    print(f"| {' | '.join(titles)} | Largest gap | Of GRPO's lead |\n{'|---' * (len(titles) + 2)}|")
    results: dict[str, list[Result]] = {name: [] for name in jobs}
    on_cpu = options.device == "cpu"
    for repeat in range(1, options.repeats + 1):
        for name, job in jobs.items():
            results[name].append(compare(name, options.data.resolve(), job, options.release))
            if repeat == options.repeats:
                print(table_row(name, results, on_cpu), flush=True)
    unequal = [name for name, runs in results.items() if on_cpu and any(run.gap > LARGEST_GAP for run in runs)]
    if unequal:
        sys.exit(f"The losses or gradient norms differ on {', '.join(unequal)}, so those ratios do not count.")


if __name__ == "__main__":
    trl_side(*sys.argv[2:]) if sys.argv[1:2] == ["trl"] else main()

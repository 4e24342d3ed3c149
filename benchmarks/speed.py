"""Time and peak memory of whole training processes on a CPU, beside TRL.

    python benchmarks/speed.py --data FOLDER [WORKLOAD ...] [--repeats 2]

FOLDER holds the public files that docs/benchmark.md lists. Run nothing else meanwhile.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from workloads import MODEL, STEPS, WORKLOADS, select

TOLERANCE = 1e-3


@dataclass(frozen=True)
class Measured:
    seconds: float
    gigabytes: float
    curve: list[tuple[float, float]]  # each step's loss and gradient norm


def our_command(name: str, rows: Path, out: Path) -> list[str]:
    workload = WORKLOADS[name]
    settings = (
        f"objective.name={workload.objective} objective.beta=0.1 train.batch_size={workload.batch} "
        f"train.max_steps={STEPS} train.shuffle=none optim.lr=1e-5 optim.schedule=constant optim.clip=1 "
        "eval.holdout=0 checkpoint.keep_last=0 model.device=cpu model.precision=fp32"
    ).split()
    if workload.lora_rank:
        settings.append(f"lora.rank={workload.lora_rank}")
    return ["-m", "preftune", "train", "--model", MODEL, "--data", str(rows), "--out", str(out), *settings]


def measure(side: str, name: str, rows: Path, micro_batch: int) -> Measured:
    with tempfile.TemporaryDirectory() as scratch:
        out, log = Path(scratch, "out"), Path(scratch, "log")
        peer = [str(Path(__file__).with_name("trl_side.py")), name, str(rows), str(out), str(micro_batch)]
        arguments = peer if side == "TRL" else our_command(name, rows, out)
        cold = {"PREFTUNE_CACHE": f"{scratch}/cache", "HF_DATASETS_CACHE": f"{scratch}/datasets"}
        with log.open("w") as output:
            started = time.perf_counter()
            child = subprocess.Popen([sys.executable, *arguments], env=os.environ | cold, stdout=output, stderr=output)
            _, status, usage = os.wait4(child.pid, 0)
            seconds = time.perf_counter() - started
        if status:
            sys.exit(f"{side} failed on {name}:\n{log.read_text()}")
        lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    measured = Measured(seconds, peak, [(line["loss"], line["grad_norm"]) for line in lines])
    curve = "; ".join(f"{loss:.6f}, {norm:.4f}" for loss, norm in measured.curve)
    print(f"{name}, {side}: {seconds:.0f} s, {peak:.2f} GB; loss and gradient norm {curve}", file=sys.stderr)
    return measured


def disagreement(name: str, ours: Measured, theirs: Measured) -> tuple[float, str]:
    """The largest relative gap in what can be compared, and what that is."""
    found, expected = ([value for step in side.curve for value in step] for side in (ours, theirs))
    # Adapters start from other random numbers, and TRL shuffles KTO's rows and takes its KL by micro-batch.
    whole = WORKLOADS[name].objective == "dpo" and not WORKLOADS[name].lora_rank
    gaps = [abs(a - b) / abs(b) for a, b in zip(found, expected, strict=True)]
    return (max(gaps), "all losses and norms") if whole else (gaps[0], "first loss only")


def spread(ratios: list[float]) -> str:
    middle = f"{statistics.median(ratios):.2f}"
    return middle if len(ratios) == 1 else f"{middle} ({min(ratios):.2f} to {max(ratios):.2f})"


def compare(name: str, folder: Path, repeats: int, micro_batch: int | None) -> str:
    micro_batch = micro_batch or WORKLOADS[name].micro_batch
    with tempfile.TemporaryDirectory() as scratch:
        # In another process: a child's peak memory starts from its parent's.
        with ProcessPoolExecutor(1) as pool:
            rows, unshared, distinct = pool.submit(select, WORKLOADS[name], folder).result()
        file = Path(scratch, "rows.jsonl")
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        pairs = [[measure(side, name, file, micro_batch) for side in ("preftune", "TRL")] for _ in range(repeats)]
    gap, compared = max(disagreement(name, *pair) for pair in pairs)
    sides = [
        f"{statistics.median(run.seconds for run in runs):.0f} s, {max(run.gigabytes for run in runs):.2f} GB"
        for runs in zip(*pairs, strict=True)
    ]
    speed = spread([theirs.seconds / ours.seconds for ours, theirs in pairs])
    memory = spread([ours.gigabytes / theirs.gigabytes for ours, theirs in pairs])
    if gap > TOLERANCE:
        speed = memory = "void: the results differ"
    cells = name, f"{distinct:,} of {unshared:,}", sides[0], f"{sides[1]} ({micro_batch})", speed, memory
    return f"| {' | '.join(cells)} | {gap:.0e}, {compared} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"default: all of {', '.join(WORKLOADS)}")
    parser.add_argument("--data", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--micro-batch", type=int, help="try another one for TRL")
    options = parser.parse_args()
    names = options.workloads or list(WORKLOADS)
    for name in names:
        if name not in WORKLOADS:
            parser.error(f"no workload {name}: choose from {', '.join(WORKLOADS)}")
        if not (options.data / WORKLOADS[name].file).exists():
            parser.error(f"{options.data} lacks {WORKLOADS[name].file}: docs/benchmark.md says where it is from")
        if options.micro_batch and WORKLOADS[name].batch % options.micro_batch:
            parser.error(f"--micro-batch must divide {name}'s batch of {WORKLOADS[name].batch}")
    print("| Workload | Tokens fed | preftune | TRL (micro-batch) | Speed-up | Memory, of TRL's | Largest gap |")
    print("|---|---|---|---|---|---|---|")
    for name in names:
        print(compare(name, options.data, options.repeats, options.micro_batch), flush=True)


if __name__ == "__main__":
    main()

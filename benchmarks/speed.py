"""Time and peak memory of whole training processes on a CPU, beside TRL and an earlier release.

    python benchmarks/speed.py --data FOLDER [WORKLOAD ...] [--repeats 2] [--release CHECKOUT] [--without-trl]

FOLDER holds the public files that docs/benchmark.md lists. CHECKOUT is a checkout of the release, which runs in this
environment. Start-up is all the time outside the steps and the reference pass, and the steady step is the second.
Run nothing else meanwhile.
"""

from __future__ import annotations

import argparse
import compileall
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from table import HEADER, PARTS_HEADER, Measured, matmul_rate, parts_row, table_row
from workloads import MODEL, STEPS, VISION_MODEL, WORKLOADS, write_reward_model, write_workload

TOLERANCE = 1e-3
# Seconds before each run. A virtual machine briefly keeps freed pages, which would favour the second side.
PAUSE = 6
UNSHARED, RELEASE = "preftune without sharing", "the release"
AIDED = "aided TRL"  # with the huge pages that our command turns on, and with no second model


def our_command(name: str, rows: Path, out: Path, model: str = MODEL, share: bool = True) -> list[str]:
    loading = {"device": "cpu", "precision": "fp32"} | ({} if share else {"share_prefixes": "false"})
    sections = WORKLOADS[name].settings(STEPS) | {"model": loading}
    settings = [f"{section}.{key}={value}" for section, values in sections.items() for key, value in values.items()]
    return ["-m", "preftune", "train", "--model", model, "--data", str(rows), "--out", str(out), *settings]


def measure(
    side: str, name: str, folder: Path, micro_batch: int, model: str = MODEL, release: Path | None = None
) -> Measured:
    """Run one side on a workload, in a process of its own and with cold caches."""
    ours = side in ("preftune", UNSHARED, RELEASE)
    rows = folder / ("preftune.jsonl" if ours else "TRL.jsonl")
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out")
        peer = [str(Path(__file__).with_name("trl_side.py")), name, str(rows), str(out), str(micro_batch), model]
        peer += ["precompute"] * (side == AIDED)
        own = [str(Path(__file__).with_name("our_side.py")), *our_command(name, rows, out, model, side != UNSHARED)[2:]]
        arguments = own if ours else peer
        cold = {"PREFTUNE_CACHE": f"{scratch}/cache", "HF_DATASETS_CACHE": f"{scratch}/datasets"}
        cold |= {"THP_MEM_ALLOC_ENABLE": "1"} if side == AIDED else {}
        cold |= {"PYTHONPATH": str(release / "src")} if release and side == RELEASE else {}
        time.sleep(PAUSE)
        started, output = time.perf_counter(), {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        child = subprocess.Popen([sys.executable, *arguments], env=os.environ | cold, **output)
        log = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - started
        if status:
            sys.exit(f"{side} failed on {name}:\n{log}")
        lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        planned = json.loads((out / "run.json").read_text())["planned_memory"] if ours else None
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    steps, curve = [line["step_time"] for line in lines], [(line["loss"], line["grad_norm"]) for line in lines]
    reference = float(log.rpartition("reference seconds:")[2].split()[0]) if ours else 0.0
    measured = Measured(seconds, peak, curve, steps[-1], seconds - sum(steps) - reference)
    curve = "; ".join(f"{loss:.6f}, {norm:.4f}" for loss, norm in measured.curve)
    side += f" at {micro_batch}" if planned is None else f" (planned: {planned / 1e9:.2f} GB)"
    times = f"{seconds:.1f} s (start-up {measured.start_up:.1f}, steady step {measured.step:.1f})"
    print(f"{name}, {side}: {times}, {peak:.2f} GB; loss and gradient norm {curve}", file=sys.stderr)
    return measured


def compare(name: str, options: argparse.Namespace) -> tuple[str | None, str]:
    """Return the workload's row in the table beside TRL, and in that of start-up and the steady step."""
    workload, peer = WORKLOADS[name], AIDED if options.aided else "TRL"
    micro_batches = options.micro_batch or [workload.micro_batch]
    sides = ["preftune", *([RELEASE] if options.release else []), *([] if options.without_trl else [peer])]
    # In another process: a child's peak memory starts from its parent's.
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1) as pool:
        folder = Path(scratch)
        work = pool.submit(write_workload, workload, options.data, folder).result()
        micro_batch, model = micro_batches[0], workload.model
        if workload.objective == "reward_model":
            model = pool.submit(write_reward_model, folder / "model").result()
        if len(micro_batches) > 1:
            micro_batch = min(micro_batches, key=lambda size: measure(peer, name, folder, size, model).seconds)
        turns, rates = [], []
        for _ in range(options.repeats):
            rates.append(pool.submit(matmul_rate, 1024, 576, 1536).result())
            turns.append({side: measure(side, name, folder, micro_batch, model, options.release) for side in sides})
    print(f"{name}: {work.distinct:,} of {work.unshared:,} tokens, {work.flops / 1e12:.2f} TFLOP", file=sys.stderr)
    ours, released, theirs = ([turn[side] for turn in turns if side in turn] for side in ("preftune", RELEASE, peer))
    parts = parts_row(workload, name, ours, released, theirs, work, max(rates), TOLERANCE)
    pairs = list(map(list, zip(ours, theirs, strict=False)))
    return table_row(workload, name, pairs, work, max(rates), micro_batch, TOLERANCE) if pairs else None, parts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"default: all of {', '.join(WORKLOADS)}")
    parser.add_argument("--data", type=Path, default=Path(), metavar="FOLDER", help="`agent` needs none")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--micro-batch", type=int, action="append", help="TRL's; given several, the fastest is used")
    parser.add_argument("--aided", action="store_true", help="give TRL huge pages and a precomputed reference")
    parser.add_argument("--release", type=Path, metavar="CHECKOUT", help="also run this checkout of an earlier release")
    parser.add_argument("--without-trl", action="store_true")
    options = parser.parse_args()
    if options.release and not (options.release / "src" / "preftune").is_dir():
        parser.error(f"--release: {options.release} is no checkout of preftune")
    names = options.workloads or list(WORKLOADS)
    for name in names:
        if name not in WORKLOADS:
            parser.error(f"no workload {name}: choose from {', '.join(WORKLOADS)}")
        if not (options.data / WORKLOADS[name].file).exists():
            parser.error(f"{options.data} lacks {WORKLOADS[name].file}: docs/benchmark.md says where it is from")
        if any(WORKLOADS[name].batch % size for size in options.micro_batch or []):
            parser.error(f"--micro-batch must divide {name}'s batch of {WORKLOADS[name].batch}")
    warm_up({WORKLOADS[name].model for name in names}, options.release)
    print(HEADER)
    parts = [PARTS_HEADER]
    for name in names:
        beside_trl, row = compare(name, options)
        print(beside_trl or f"| {name} |", flush=True)
        parts.append(row)
    print("", *parts, sep="\n")


def warm_up(models: Iterable[str] = (MODEL,), release: Path | None = None) -> None:
    """Download the models and import the libraries, so that no side waits for the network or compiles bytecode."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    program = "import peft, transformers as t; from trl import DPOTrainer, KTOTrainer, RewardTrainer"
    for model in {MODEL, *models}:
        # AutoModel would leave out the generation config, which says what token ends an answer.
        autos = "ModelForImageTextToText Processor" if model == VISION_MODEL else "ModelForCausalLM Tokenizer"
        program += "".join(f"; t.Auto{auto}.from_pretrained({model!r})" for auto in autos.split())
    subprocess.run([sys.executable, "-c", program], check=True)
    for checkout in filter(None, (Path(__file__).parents[1], release)):
        compileall.compile_dir(checkout / "src", quiet=1)
    os.environ["HF_HUB_OFFLINE"] = "1"


if __name__ == "__main__":
    main()

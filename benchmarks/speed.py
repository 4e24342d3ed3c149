"""Time and peak memory of whole training processes on a CPU, beside TRL.

    python benchmarks/speed.py --data FOLDER [WORKLOAD ...] [--repeats 2]

FOLDER holds the public files that docs/benchmark.md lists. Run nothing else meanwhile.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from table import HEADER, Measured, matmul_rate, table_row
from workloads import MODEL, STEPS, VISION_MODEL, WORKLOADS, write_reward_model, write_workload

TOLERANCE = 1e-3
UNSHARED = "preftune without sharing"
AIDED = "aided TRL"  # with the huge pages that our command turns on, and with no second model


def our_command(name: str, rows: Path, out: Path, model: str = MODEL, share: bool = True) -> list[str]:
    loading = {"device": "cpu", "precision": "fp32"} | ({} if share else {"share_prefixes": "false"})
    sections = WORKLOADS[name].settings(STEPS) | {"model": loading}
    settings = [f"{section}.{key}={value}" for section, values in sections.items() for key, value in values.items()]
    return ["-m", "preftune", "train", "--model", model, "--data", str(rows), "--out", str(out), *settings]


def measure(side: str, name: str, folder: Path, micro_batch: int, model: str = MODEL) -> Measured:
    ours = side in ("preftune", UNSHARED)
    rows = folder / ("preftune.jsonl" if ours else "TRL.jsonl")
    with tempfile.TemporaryDirectory() as scratch:
        out, log = Path(scratch, "out"), Path(scratch, "log")
        peer = [str(Path(__file__).with_name("trl_side.py")), name, str(rows), str(out), str(micro_batch), model]
        peer += ["precompute"] * (side == AIDED)
        arguments = our_command(name, rows, out, model, share=side != UNSHARED) if ours else peer
        cold = {"PREFTUNE_CACHE": f"{scratch}/cache", "HF_DATASETS_CACHE": f"{scratch}/datasets"}
        cold |= {"THP_MEM_ALLOC_ENABLE": "1"} if side == AIDED else {}
        with log.open("w") as output:
            started = time.perf_counter()
            child = subprocess.Popen([sys.executable, *arguments], env=os.environ | cold, stdout=output, stderr=output)
            _, status, usage = os.wait4(child.pid, 0)
            seconds = time.perf_counter() - started
        if status:
            sys.exit(f"{side} failed on {name}:\n{log.read_text()}")
        lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        planned = json.loads((out / "run.json").read_text())["planned_memory"] if ours else None
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    measured = Measured(seconds, peak, [(line["loss"], line["grad_norm"]) for line in lines])
    curve = "; ".join(f"{loss:.6f}, {norm:.4f}" for loss, norm in measured.curve)
    side += f" at {micro_batch}" if planned is None else f" (planned: {planned / 1e9:.2f} GB)"
    print(f"{name}, {side}: {seconds:.1f} s, {peak:.2f} GB; loss and gradient norm {curve}", file=sys.stderr)
    return measured


def compare(name: str, source: Path, repeats: int, micro_batches: list[int], peer: str) -> str:
    # In another process: a child's peak memory starts from its parent's.
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1) as pool:
        folder = Path(scratch)
        work = pool.submit(write_workload, WORKLOADS[name], source, folder).result()
        micro_batch, model = micro_batches[0], VISION_MODEL if WORKLOADS[name].pictures else MODEL
        if WORKLOADS[name].objective == "reward_model":
            model = pool.submit(write_reward_model, folder / "model").result()
        if len(micro_batches) > 1:
            micro_batch = min(micro_batches, key=lambda size: measure(peer, name, folder, size, model).seconds)
        pairs, rates = [], []
        for _ in range(repeats):
            rates.append(pool.submit(matmul_rate, 1024, 576, 1536).result())
            pairs.append([measure(side, name, folder, micro_batch, model) for side in ("preftune", peer)])
    print(f"{name}: {work.distinct:,} of {work.unshared:,} tokens, {work.flops / 1e12:.2f} TFLOP", file=sys.stderr)
    return table_row(WORKLOADS[name], name, pairs, work, max(rates), micro_batch, TOLERANCE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"default: all of {', '.join(WORKLOADS)}")
    parser.add_argument("--data", type=Path, default=Path(), metavar="FOLDER", help="`agent` needs none")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--micro-batch", type=int, action="append", help="TRL's; given several, the fastest is used")
    parser.add_argument("--aided", action="store_true", help="give TRL huge pages and a precomputed reference")
    options = parser.parse_args()
    names = options.workloads or list(WORKLOADS)
    for name in names:
        if name not in WORKLOADS:
            parser.error(f"no workload {name}: choose from {', '.join(WORKLOADS)}")
        if not (options.data / WORKLOADS[name].file).exists():
            parser.error(f"{options.data} lacks {WORKLOADS[name].file}: docs/benchmark.md says where it is from")
        if any(WORKLOADS[name].batch % size for size in options.micro_batch or []):
            parser.error(f"--micro-batch must divide {name}'s batch of {WORKLOADS[name].batch}")
    warm_up(pictures=any(WORKLOADS[name].pictures for name in names))
    print(HEADER)
    for name in names:
        sizes = options.micro_batch or [WORKLOADS[name].micro_batch]
        print(compare(name, options.data, options.repeats, sizes, AIDED if options.aided else "TRL"), flush=True)


def warm_up(pictures: bool = False) -> None:
    """So that neither side waits for the network or compiles its libraries to bytecode."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    program = (
        "import peft, preftune.commands.train.program, transformers as t; "
        "from trl import DPOTrainer, KTOTrainer, RewardTrainer; "
        f"t.AutoModelForCausalLM.from_pretrained({MODEL!r}); t.AutoTokenizer.from_pretrained({MODEL!r})"
    )
    if pictures:
        # AutoModel would leave out the generation config, which says what token ends an answer.
        program += "".join(
            f"; t.{auto}.from_pretrained({VISION_MODEL!r})" for auto in ("AutoModelForImageTextToText", "AutoProcessor")
        )
    subprocess.run([sys.executable, "-c", program], check=True)
    os.environ["HF_HUB_OFFLINE"] = "1"


if __name__ == "__main__":
    main()

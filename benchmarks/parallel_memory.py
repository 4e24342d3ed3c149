"""Memory on each process, and agreement with one process, when a real model is sharded or pipelined.

    python benchmarks/parallel_memory.py [--model M] [--split "parallel.context=2" ...]

Each split trains every weight with DPO and AdamW in fp32 on the CPU, in new processes that torchrun starts.
Memory is a process's peak resident set over the whole run: imports, loading, reference, steps and saving.
The exit status is 1 if a loss or gradient norm differs from the one-process run's.
"""

from __future__ import annotations

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = Path(__file__).resolve().parents[1] / "examples" / "data" / "pairs.jsonl"
SPLITS = ["parallel.shard=2", "parallel.pipeline=2"]
SETTINGS = [
    "model.device=cpu",
    "train.batch_size=4",
    "train.max_steps=2",
    "optim.lr=1e-6",
    "optim.schedule=constant",
    "reference.cache=false",
    "eval.holdout=0",
    "checkpoint.keep_last=0",
]
TOLERANCE = 1e-4


def work(peaks: Path, arguments: list[str]) -> None:
    """One process of a run: the command itself, and then its peak memory."""
    import torch

    from preftune import cli
    from preftune.models.device import peak_memory

    sys.argv = ["preftune", *arguments]
    try:
        cli.main()
    finally:
        (peaks / os.environ["RANK"]).write_text(str(peak_memory(torch.device("cpu"))))


def measure(model: str, overrides: str, processes: int) -> dict[str, Any]:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch) / "run"
        command = ["train", "--model", model, "--data", str(DATA), "--out", str(run), *SETTINGS, *overrides.split()]
        subprocess.run(
            [*launcher, __file__, "--work", scratch, *command],
            env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback},
            stdout=sys.stderr,
            check=True,
        )
        steps = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        peaks = [int((Path(scratch) / str(rank)).read_text()) for rank in range(processes)]
    return {"peaks": peaks} | {name: [step[name] for step in steps] for name in ("loss", "grad_norm", "tokens")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--split", action="append", help="overrides for two processes; may be repeated")
    arguments = parser.parse_args()

    alone = measure(arguments.model, "", 1)
    results = {"one process": alone}
    results |= {overrides: measure(arguments.model, overrides, 2) for overrides in arguments.split or SPLITS}

    print(f"{arguments.model}; tokens in each step: {', '.join(f'{count:.0f}' for count in alone['tokens'])}\n")
    print("| Split | Losses | Gradient norms | Largest relative difference | Peak GB by rank | Of one process |")
    print("|---|---|---|---|---|---|")
    worst = 0.0
    for overrides, result in results.items():
        pairs = zip(result["loss"] + result["grad_norm"], alone["loss"] + alone["grad_norm"], strict=True)
        difference = max(abs(found / expected - 1) for found, expected in pairs)
        worst = max(worst, difference)
        cells = [
            overrides,
            ", ".join(f"{loss:.6f}" for loss in result["loss"]),
            ", ".join(f"{norm:.4f}" for norm in result["grad_norm"]),
            f"{difference:.1e}",
            ", ".join(f"{peak / 1e9:.2f}" for peak in result["peaks"]),
            f"{max(result['peaks']) / alone['peaks'][0]:.2f}",
        ]
        print(f"| {' | '.join(cells)} |")
    if worst > TOLERANCE:
        sys.exit(f"A split differs from one process by {worst:.1e}, which is more than {TOLERANCE:g}.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--work"]:
        work(Path(sys.argv[2]), sys.argv[3:])
    else:
        main()

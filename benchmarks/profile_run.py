"""Where one speed workload's time goes, in preftune's own process.

python benchmarks/profile_run.py --data FOLDER WORKLOAD
"""

from __future__ import annotations

import argparse
import os
import resource
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

from speed import our_command
from workloads import WORKLOADS, write_workload

from preftune import cli
from preftune.core.process import tune_process

KINDS = {
    "Matrix products": ("aten::mm", "aten::addmm", "mkldnn::"),
    "Attention": ("aten::_scaled_dot_product", "_BlockAttention", "_ChunkAttention"),
    "Other tensor work": ("",),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=list(WORKLOADS))
    parser.add_argument("--data", type=Path, required=True, metavar="FOLDER")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with ProcessPoolExecutor(1) as pool:
            work = pool.submit(write_workload, WORKLOADS[options.workload], options.data, folder).result()
        os.environ["PREFTUNE_CACHE"] = str(folder / "cache")
        sys.argv = our_command(
            options.workload, folder / "preftune.jsonl", folder / "out", WORKLOADS[options.workload].model
        )[1:]
        tune_process()
        started = time.perf_counter()
        import torch

        with torch.profiler.profile() as profile:
            with suppress(SystemExit):
                cli.main()
            whole, system = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_stime
    seconds: Counter[str] = Counter()
    for event in profile.key_averages():
        kind = next(kind for kind, prefixes in KINDS.items() if event.key.startswith(prefixes))
        seconds[kind] += event.self_cpu_time_total / 1e6
    seconds["Imports, files and Python"] = whole - seconds.total()
    print(f"{whole:.1f} s for {work.flops / 1e12:.2f} TFLOP, with {system:.1f} core-seconds in the kernel")
    for kind, spent in seconds.items():
        print(f"{kind}: {spent:.1f} s, {spent / whole:.0%}")


if __name__ == "__main__":
    main()

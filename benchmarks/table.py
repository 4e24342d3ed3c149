"""From paired measurements to the row of a benchmark's table."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from workloads import Work, Workload

COLUMNS = (
    "Workload",
    "preftune",
    "TRL (micro-batch)",
    "Speed-up",
    "Memory, of TRL's",
    "Fewer tokens, and their share of the gain",
    "Useful FLOP/s, of the matmul rate",
    "Speed-up at that rate",
    "Largest gap",
)
HEADER = f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|"
PARTS = (
    "Workload",
    "Tokens saved",
    "Start-up",
    "Steady step",
    "Its share of the matmul rate",
    "Its speed-up over TRL's",
    "Beside the release: speed-up",
    "Of the step",
    "Start-up, of the release's",
    "Memory, of the release's",
)
PARTS_HEADER = f"| {' | '.join(PARTS)} |\n{'|---' * len(PARTS)}|"


@dataclass(frozen=True)
class Measured:
    seconds: float
    gigabytes: float
    curve: list[tuple[float, float]]  # each step's loss and gradient norm
    step: float = 0.0  # the last step's seconds
    start_up: float = 0.0  # the seconds outside the steps and the reference pass


def table_row(
    workload: Workload,
    name: str,
    pairs: list[list[Measured]],
    work: Work,
    rate: float,
    micro_batch: int,
    tolerance: float,
) -> str:
    """`pairs` holds ours and then theirs. `rate` is the machine's, in FLOP/s."""
    gap = max(largest_gap(workload, *pair) for pair in pairs)
    ours, theirs = (statistics.median(run.seconds for run in runs) for runs in zip(*pairs, strict=True))
    our_peak, their_peak = (max(run.gigabytes for run in runs) for runs in zip(*pairs, strict=True))
    cells = [name, f"{ours:.3g} s, {our_peak:.2f} GB", f"{theirs:.3g} s, {their_peak:.2f} GB ({micro_batch})"]
    fewer = work.unshared / work.distinct
    ratios = [
        spread([theirs.seconds / ours.seconds for ours, theirs in pairs]),
        spread([ours.gigabytes / theirs.gigabytes for ours, theirs in pairs]),
        f"{fewer:.2f}, {math.log(fewer) / math.log(theirs / ours):.0%}" if theirs > ours else f"{fewer:.2f}, no gain",
        f"{work.flops / ours / rate:.0%} of {rate / 1e9:.0f} G",
        f"{theirs * rate / work.flops:.1f}",
    ]
    cells += ratios if gap <= tolerance else ["void: the results differ"] * len(ratios)
    return f"| {' | '.join(cells)} | {gap:.0e}{', step 1' * (workload.compared_steps == 1)} |"


def parts_row(
    workload: Workload,
    name: str,
    ours: list[Measured],
    released: list[Measured],
    trl: list[Measured],
    work: Work,
    rate: float,
    tolerance: float,
) -> str:
    """Format start-up and the steady step, with their ratios to those peers that ran."""

    def ratio(peers: list[Measured], of: Callable[[Measured, Measured], float]) -> str:
        pairs = list(zip(ours, peers, strict=False))
        if any(largest_gap(workload, *pair) > tolerance for pair in pairs):
            return "void: the results differ"
        return spread([of(*pair) for pair in pairs]) if pairs else ""

    step = statistics.median(run.step for run in ours)
    cells = (
        name,
        f"{1 - work.distinct / work.unshared:.0%}",
        f"{statistics.median(run.start_up for run in ours):.1f} s",
        f"{step:.1f} s",
        f"{work.last_step / step / rate:.0%} of {rate / 1e9:.0f} GFLOP/s",
        ratio(trl, lambda own, peer: peer.step / own.step),
        ratio(released, lambda own, peer: peer.seconds / own.seconds),
        ratio(released, lambda own, peer: peer.step / own.step),
        ratio(released, lambda own, peer: own.start_up / peer.start_up),
        ratio(released, lambda own, peer: own.gigabytes / peer.gigabytes),
    )
    return f"| {' | '.join(cells)} |"


def matmul_rate(rows: int, width: int, outputs: int, dtype: str = "float32", device: str = "cpu") -> float:
    """FLOP/s of one linear layer's product, in the best of many turns and by the faster library."""
    import torch

    left, right = (torch.randn(size, width, dtype=getattr(torch, dtype), device=device) for size in (rows, outputs))
    ways: list[Any] = [torch.nn.functional.linear]
    if device == "cpu" and torch.backends.mkldnn.is_available():
        ways.append(lambda *sides: torch.ops.mkldnn._linear_pointwise(*sides, None, "none", [], ""))
    seconds = []
    for way in ways * 8:
        started = time.perf_counter()
        float([way(left, right)[0, 0].clone() for _ in range(10)][-1])  # reading it waits for a GPU
        seconds.append((time.perf_counter() - started) / 10)
    return 2 * rows * width * outputs / min(seconds)


def largest_gap(workload: Workload, ours: Measured, theirs: Measured) -> float:
    """The largest relative gap in losses and gradient norms."""
    steps = workload.compared_steps
    found, expected = ([value for step in side.curve[:steps] for value in step] for side in (ours, theirs))
    return max(abs(a - b) / abs(b) for a, b in zip(found, expected, strict=True))


def spread(ratios: list[float]) -> str:
    middle = f"{statistics.median(ratios):.2f}"
    return middle if len(ratios) == 1 else f"{middle} ({min(ratios):.2f} to {max(ratios):.2f})"

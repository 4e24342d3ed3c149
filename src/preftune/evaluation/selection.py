"""The best of several looks better than it is on the data that chose it, so its interval is widened."""

from __future__ import annotations

import math
from pathlib import Path
from statistics import NormalDist
from typing import Any

from preftune.core.job_folders import RoundsFolder
from preftune.core.sweep_folder import SweepFolder
from preftune.evaluation.statistics import Metrics, shown
from preftune.evaluation.verdict import gain_name, shows_gain

# Of Bonferroni's share of 2.5%. With few prompts, a resampled interval's tails are too thin to spend all of it.
_SPENT = 0.5


def widened(metrics: Metrics, name: str, among: int, prompts: int, is_share: bool = False) -> Metrics:
    """With an interval for `name` that holds for all of `among` estimates at once, and so for the best."""
    if among < 2:
        return metrics
    normal, freedom = NormalDist(), max(prompts - 1, 1)
    z = normal.inv_cdf(1 - 0.025 * _SPENT / among)
    t = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)  # Student's, as a series
    scale = t / normal.inv_cdf(0.975) * math.sqrt(1 + 1 / freedom)
    low, high = (metrics[name] + scale * (end - metrics[name]) for end in metrics[f"{name}_interval"])
    return metrics | {f"{name}_interval": [max(low, 0.0), min(high, 1.0)] if is_share else [low, high]}


def as_one_of(result: dict[str, Any], among: int, what: str) -> dict[str, Any]:
    """A verdict, for one of `among` runs or rounds that were compared on this same data."""
    if among < 2 or not (name := gain_name(result)):
        return result
    corrected = widened(result, name, among, result["prompts"], is_share=name == "rewards/accuracies")
    headline, *figures = result["summary"]
    for form in (".2f", "+.3f"):
        figures = [line.replace(shown(result, name, form), shown(corrected, name, form), 1) for line in figures]
    figures.append(f"The interval of the gain is widened, since this is one of {among} {what} on the same data.")
    if result["verdict"] == "better" and not shows_gain(corrected):
        headline = f"no clear change. The gain is no more than chance could give the best of {among} {what}."
        corrected |= {"verdict": "unclear"}
    return corrected | {"summary": [headline, *figures], "chosen_among": among}


def as_chosen(result: dict[str, Any], named: Path) -> dict[str, Any]:
    """`named` is the run that has this verdict, or the sweep or job of rounds that chose it."""
    sweep, rounds = SweepFolder(named.expanduser()), RoundsFolder(named.expanduser())
    if sweep.has_record:
        return as_one_of(result, sum("score" in run for run in sweep.read()["runs"]), "runs")
    return as_one_of(result, len(rounds.record().get("rounds", [])) - 1, "rounds")

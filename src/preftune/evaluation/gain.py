"""How much of a run's held-out gain is left in the precision that will be served."""

from __future__ import annotations

from typing import Any

import numpy as np

from preftune.evaluation.comparison import Comparison
from preftune.evaluation.history import FORMAT_VERSION
from preftune.evaluation.statistics import mean_of, shown

_ENOUGH_LEFT = 0.9
_ROUND_OFF = 1e-3  # nats


def gain_left(exact: Comparison, served: Comparison, dtype: str) -> dict[str, Any]:
    """Return how much of the exact weights' gain the exported ones keep. Each comparison is with the start."""
    result: dict[str, Any] = {"version": FORMAT_VERSION, "dtype": dtype}
    for suffix, comparison in (("_fp32", exact), ("", served)):
        values, owners = comparison.gains()
        if not np.isfinite(values).all():
            return result | {"finite": False, "gain_left": None}
        metrics = comparison.metrics()
        result |= {"prompts": metrics["prompts"]} | mean_of(f"gain{suffix}", values, **owners)
        if "rewards/accuracies" in metrics:
            result[f"rewards/accuracies{suffix}"] = metrics["rewards/accuracies"]
    # A share of a gain that may be none would be noise.
    gain, result["finite"] = result["gain_fp32"], True
    if result["gain_fp32_interval"][0] <= 0 or gain <= _ROUND_OFF:
        return result | {"gain_left": None}
    return result | mean_of("gain_left", 1 + (values - exact.gains()[0]) / gain, **owners)


def gain_line(result: dict[str, Any]) -> str:
    """Format the result of `gain_left` for the terminal."""
    dtype, left = result["dtype"], result["gain_left"]
    if not result["finite"]:
        return f"In {dtype}, some held-out scores are NaN or infinite."
    line = (
        f"On {result['prompts']:,} held-out prompts, tuning moved the answers the preferred way by "
        f"{shown(result, 'gain_fp32', '.3g')} nats in fp32, and by {shown(result, 'gain', '.3g')} in {dtype}."
    )
    if "rewards/accuracies" in result:
        line += (
            f" Reward accuracy goes from {result['rewards/accuracies_fp32']:.2f} to {result['rewards/accuracies']:.2f}."
        )
    if left is None:
        return f"There is no clear gain in fp32, so no share of it can be given. {line}"
    return f"In {dtype}, {shown(result, 'gain_left', '.0%')} of the gain is left. {line}"


def loses_much(result: dict[str, Any]) -> bool:
    """Return whether the exported precision breaks the model, or loses too much of its gain."""
    return not result["finite"] or (result["gain_left"] is not None and result["gain_left"] < _ENOUGH_LEFT)

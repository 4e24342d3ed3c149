"""Means with 95% intervals. Prompts are what is resampled, since the pairs of one prompt are not independent."""

from __future__ import annotations

import math
from functools import lru_cache
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

# Each estimate under its name, with `[low, high]` under `NAME_interval`.
Metrics = dict[str, Any]

_RESAMPLES, _AT_ONCE = 2000, 100
_Z = 1.96
_FEWEST_OF_EACH_OUTCOME = 5
# Of Bonferroni's share of 2.5%. With few prompts, a resampled interval's tails are too thin to spend all of it.
_SPENT = 0.5


def mean_of(
    name: str,
    values: ArrayLike,
    prompts: ArrayLike,
    weights: ArrayLike = 1.0,
    *,
    partners: ArrayLike | None = None,
    is_share: bool = False,
) -> Metrics:
    """Return the weighted mean as `name`, with a 95% interval that treats prompts as the independent units.

    The result is empty if there is nothing to count. A value that compares two prompts names the second in `partners`.
    """
    values = np.asarray(values, np.float64)
    weights = np.broadcast_to(np.asarray(weights, np.float64), values.shape)
    counted = weights > 0
    if not counted.any():
        return {}
    owners = np.stack([np.asarray(prompts), np.asarray(prompts if partners is None else partners)])[:, counted]
    distinct, numbered = np.unique(owners, return_inverse=True)
    first, second = numbered.reshape(owners.shape)
    values, weights, size = values[counted], weights[counted], len(distinct)

    means = []
    for draws in _resamples(size):
        drawn = draws[:, first] * weights * np.where(first == second, 1, draws[:, second])
        totals = drawn.sum(axis=1)
        means.append((drawn @ values)[totals > 0] / totals[totals > 0])
    mean = float(weights @ values / weights.sum())
    low, high = np.percentile(np.concatenate(means), [2.5, 97.5])
    independent = min(len(set(first)), len(set(second)))
    if is_share and independent * min(mean, 1 - mean) < _FEWEST_OF_EACH_OUTCOME:
        # Resampling 8 right out of 8 would claim certainty.
        floor, ceiling = _wilson(mean, independent)
        low, high = min(low, floor), max(high, ceiling)
    return {name: mean, f"{name}_interval": [float(min(low, mean)), float(max(high, mean))]}


def ratio_of(
    counts: np.ndarray, sizes: np.ndarray, other_counts: np.ndarray, other_sizes: np.ndarray
) -> tuple[float, tuple[float, float]]:
    """Return one rate divided by another, with a bootstrap interval. The arrays are by prompt, and the second rate must
    be above 0.
    """
    table = np.stack([counts, sizes, other_counts, other_sizes], 1).astype(np.float64)
    drawn = np.concatenate([draws @ table for draws in _resamples(len(table))])
    count, size, other_count, other_size = drawn[drawn[:, 1] > 0].T
    low, high = np.percentile(count / size * other_size / np.maximum(other_count, 0.5), [2.5, 97.5])
    count, size, other_count, other_size = table.sum(0)
    # Resampling no matches at all would claim certainty.
    shares = _wilson(count / (count + other_count), int(count + other_count))
    floor, ceiling = (share / (1 - share) * other_size / size for share in shares)
    return float(count / size * other_size / other_count), (float(min(low, floor)), float(max(high, ceiling)))


def widened(metrics: Metrics, name: str, among: int, prompts: int, is_share: bool = False) -> Metrics:
    """Widen the interval of `name` to hold for all of `among` estimates at once, and so for the best of them."""
    if among < 2:
        return metrics
    normal, freedom = NormalDist(), max(prompts - 1, 1)
    z = normal.inv_cdf(1 - 0.025 * _SPENT / among)
    t = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)  # Student's, as a series
    scale = t / normal.inv_cdf(0.975) * math.sqrt(1 + 1 / freedom)
    low, high = (metrics[name] + scale * (end - metrics[name]) for end in metrics[f"{name}_interval"])
    return metrics | {f"{name}_interval": [max(low, 0.0), min(high, 1.0)] if is_share else [low, high]}


def wins(differences: ArrayLike, tie: float = 0.0) -> np.ndarray:
    """Return 1 for each win, 0 for each loss, and a half where the difference is at most `tie`."""
    differences = np.asarray(differences, np.float64)
    return np.where(np.abs(differences) <= tie, 0.5, differences > 0)


@lru_cache(maxsize=4)
def _resamples(prompts: int) -> list[np.ndarray]:
    """Return how often each prompt is drawn in each bootstrap resample, in blocks."""
    random, probabilities = np.random.default_rng(0), np.full(prompts, 1 / prompts)
    return [
        random.multinomial(prompts, probabilities, _AT_ONCE).astype(np.uint8) for _ in range(_RESAMPLES // _AT_ONCE)
    ]


def _wilson(share: float, count: int) -> tuple[float, float]:
    share = min(max(share, 0.0), 1.0)
    middle = share + _Z**2 / (2 * count)
    spread = _Z * math.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2))
    scale = 1 + _Z**2 / count
    return max((middle - spread) / scale, 0.0), min((middle + spread) / scale, 1.0)


def shown(metrics: Metrics, name: str, form: str = ".2f") -> str:
    """Format a figure with its interval, such as `0.81 (0.70 to 0.91)`."""
    low, high = metrics[f"{name}_interval"]
    return f"{metrics[name]:{form}} ({low:{form}} to {high:{form}})"

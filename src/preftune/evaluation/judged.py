"""What a judge says of two models' answers to the same prompts."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from preftune.data.prompts import Prompt
from preftune.evaluation.samples import Samples
from preftune.evaluation.statistics import Metrics, mean_of, wins
from preftune.sampling.journal import Journal
from preftune.sampling.judges import Judge
from preftune.sampling.judges.rewards import Group, rewards_of


def judged_metrics(
    judge: Judge,
    prompts: Sequence[Prompt],
    samples: Samples,
    journal: Journal | None = None,
    must_stop: Callable[[], object] = lambda: None,
) -> Metrics:
    """An unfinished answer is judged as it stands: leaving it out would flatter a model that fails to end."""
    groups = [Group(prompt, both) for prompt, *both in zip(prompts, samples.before, samples.after, strict=True)]
    rewards = np.array(rewards_of(judge, groups, journal, must_stop), np.float64).T  # None becomes NaN
    read = np.flatnonzero(~np.isnan(rewards).any(0))
    found: Metrics = {"samples/unjudged": len(groups) - len(read)}
    if not len(read):
        return found
    (before, after), lengths = rewards[:, read], samples.measures()["length"][:, read]
    leads, growth = after - before, lengths[1] - lengths[0]
    for name, values in (("reward_before", before), ("reward", after), ("reward_change", leads)):
        found |= mean_of(f"samples/{name}", values, read)
    found |= mean_of("samples/win_rate", wins(leads), read, is_share=True)
    found |= mean_of("samples/length_change", growth, read)
    return found | {"samples/reward_change_at_equal_length": _at_no_growth(leads, growth)}


def _at_no_growth(leads: np.ndarray, growth: np.ndarray) -> float:
    """Where the line through the leads, against the change in length, meets no change."""
    if np.ptp(growth) == 0:
        return 0.0 if growth[0] else float(leads.mean())
    return float(np.polyfit(growth, leads, 1)[1])

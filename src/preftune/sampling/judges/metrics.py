"""What people watch of judged answers."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean, stdev

from preftune.sampling.judges import Score
from preftune.sampling.judges.rewards import Group, Rewards

NAMES = "reward", "reward_std", "entropy", "frac_unjudged", "completions/mean_length", "completions/clipped_ratio"
_LIMITS = "max_turns", "max_tokens", "max_output", "timeout"
_TAKEN = {*NAMES, "step", "split", "epoch", "loss", "tokens", "examples", "lr", "time", "kl", "divergence", "skipped"}


def is_tied(rewards: Sequence[Score]) -> bool:
    """Return whether a group has fewer than two different rewards."""
    return len({reward for reward in rewards if reward is not None}) < 2


def reward_metrics(groups: Sequence[Group], rewards: Rewards) -> dict[str, float]:
    """Return the metrics of a step's sampled answers and their rewards, under TRL's names."""
    samples = [sample for group in groups for sample in group.answers]
    # A judge's own name must not pass for one that the loop or a resumed run reads.
    metrics = {f"judge/{name}" if name in _TAKEN else name: fmean(own) for name, own in rewards.logged.items()}
    metrics |= {
        "completions/mean_length": fmean(len(sample.tokens) for sample in samples),
        "completions/clipped_ratio": fmean(not sample.ended for sample in samples),
    }
    if rewards.has_judge:
        metrics["frac_unjudged"] = fmean(total is None for totals in rewards.totals for total in totals)
    if episodes := [sample.episode for sample in samples if sample.episode]:
        calls = sum(episode["calls"] for episode in episodes)
        metrics["episodes/turns"] = fmean(episode["turns"] for episode in episodes)
        metrics["episodes/environment_tokens"] = fmean(one.get("environment_tokens", 0) for one in episodes)
        metrics |= {f"episodes/{why}": fmean(one["reason"] == why for one in episodes) for why in _LIMITS}
        metrics["tools/call_frequency"] = calls / len(episodes)
        metrics["tools/failure_frequency"] = sum(episode["errors"] for episode in episodes) / max(calls, 1)
    if len(samples) > len(groups) and rewards.has_judge:
        metrics["frac_reward_zero_std"] = fmean(map(is_tied, rewards.totals))
    if measured := [sample for sample in samples if sample.entropy is not None]:
        metrics["entropy"] = fmean([one.entropy or 0.0 for one in measured], [len(one.tokens) for one in measured])
    for name, scores in {
        "reward": rewards.totals,
        **{f"rewards/{n}/mean": s for n, s in rewards.parts.items()},
    }.items():
        if known := [score for own in scores for score in own if score is not None]:
            metrics[name] = fmean(known)
            if name == "reward":
                metrics["reward_std"] = stdev(known) if len(known) > 1 else 0.0
    return metrics

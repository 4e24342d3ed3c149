"""Better, worse, mixed or unclear, and the few lines that say why."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from preftune.evaluation.health import Finding
from preftune.evaluation.history import FORMAT_VERSION
from preftune.evaluation.statistics import Metrics, shown

FEWEST_PROMPTS = 20
VERDICTS = "better", "unclear", "mixed", "worse"  # in the order of preference
HARMFUL = "mixed", "worse"
# The figures that can show a gain, each with its sign, its value at no change, and its round-off. The first applies.
_GAINS = {
    "nll_change": (-1, 0.0, 1e-4),
    "rewards/accuracies_change": (1, 0.0, 0.0),
    "rewards/accuracies": (1, 0.5, 0.0),
    "logps/chosen_change": (1, 0.0, 1e-3),  # data with one side only has no accuracy
    "logps/rejected_change": (-1, 0.0, 1e-3),
    "samples/reward_change": (1, 0.0, 0.0),  # prompts alone
    "cut": (1, 0.0, 0.0),  # antislop
}


def conclude(
    metrics: Metrics, findings: Iterable[Finding], notes: Sequence[str] = (), why_not: str = ""
) -> dict[str, Any]:
    """The object that `preftune eval --json` prints. `why_not` explains an absence of metrics, or too few prompts."""
    findings = list(findings)
    verdict, headline = _decide(metrics, findings, why_not)
    return {
        "version": FORMAT_VERSION,
        "verdict": verdict,
        "summary": [headline, *_figures(metrics), *notes],
        "findings": [{"check": one.check, "evidence": one.evidence, "advice": one.advice} for one in findings],
        **metrics,
    }


def verdict_lines(result: dict[str, Any]) -> list[str]:
    headline, *figures = result["summary"]
    findings = [f"  ! {finding['evidence']} {finding['advice']}" for finding in result["findings"]]
    return [f"Verdict: {headline}", *(f"  {line}" for line in figures), *findings]


def _decide(metrics: Metrics, findings: Sequence[Finding], why_not: str) -> tuple[str, str]:
    effects = {finding.effect for finding in findings}
    if "harm" in effects:
        return "worse", "worse. Tuning has damaged the answers that the model writes."
    if "prompts" not in metrics:
        return "unclear", f"cannot tell. {why_not}"
    by_judge_alone = "examples" not in metrics
    if (count := metrics["prompts"] - by_judge_alone * metrics.get("samples/unjudged", 0)) < FEWEST_PROMPTS:
        return "unclear", (
            f"cannot tell. It takes at least {FEWEST_PROMPTS} held-out prompts, and there are {count}. {why_not}"
        )
    if metrics.get("samples/win_rate_interval", [0, 1])[1] < 0.5:
        return "worse", "worse. The judge prefers the reference's answers."
    low, high = _gain(metrics)
    is_unseen = all(finding.check != "not_held_out" for finding in findings)
    held_out = f"On {count:,} {'held-out ' * is_unseen}prompts"
    lost, gained = "the model moved against your preferences", "the model moved towards your preferences"
    if "nll" in metrics:
        lost, gained = "the loss rose", "the loss fell"
    elif "rewards/accuracies_change" in metrics:
        lost, gained = (f"the reward model ranks {share} pairs as you do" for share in ("fewer", "more"))
    elif by_judge_alone:
        lost, gained = "the judge's reward fell", "the judge's reward rose"
    if high < 0:
        return "worse", f"worse. {held_out}, {lost}."
    if low <= 0:
        return "unclear", f"no clear change. {held_out}, the difference is no more than chance could give."
    if "doubt" in effects:
        return "unclear", f"unclear. {held_out}, {gained}, but see the warnings."
    return "better", f"better. {held_out}, {gained}."


def gain_name(metrics: Metrics) -> str | None:
    """The figure that the verdict rests on."""
    return next((name for name in _GAINS if f"{name}_interval" in metrics), None)


def shows_gain(metrics: Metrics) -> bool:
    return gain_name(metrics) is not None and metrics["prompts"] >= FEWEST_PROMPTS and _gain(metrics)[0] > 0


def _gain(metrics: Metrics) -> tuple[float, float]:
    """An interval in which 0 is no change."""
    name = str(gain_name(metrics))
    sign, none, round_off = _GAINS[name]
    low, high = sorted(sign * (end - none) for end in metrics[f"{name}_interval"])
    return low - round_off, high + round_off


def _figures(metrics: Metrics) -> list[str]:
    lines = []
    if "nll" in metrics:
        lines.append(
            f"The held-out loss per token went from {metrics['nll_before']:.3f} to {metrics['nll']:.3f}, a change of "
            f"{shown(metrics, 'nll_change', '+.3f')}. Brackets hold 95% intervals."
        )
    elif "rewards/accuracies_change" in metrics:
        lines.append(
            f"It scores the chosen answer higher in {shown(metrics, 'rewards/accuracies')} of pairs (before training: "
            f"{metrics['rewards/accuracies_before']:.2f}). Always picking the longer answer scores "
            f"{metrics['length/accuracies']:.2f}. Brackets hold 95% intervals."
        )
    elif "rewards/accuracies" in metrics:
        line = (
            f"Reward accuracy is {shown(metrics, 'rewards/accuracies')}: in that share of pairs, tuning favoured the "
            "chosen answer over the rejected one. Guessing scores 0.50"
        )
        if "length/accuracies" in metrics:
            line += f", and always picking the longer answer {metrics['length/accuracies']:.2f}"
        lines += [
            f"{line}. The reward margin is {shown(metrics, 'rewards/margins')}. Brackets hold 95% intervals.",
            f"The model gives the chosen answer a higher probability than the rejected one in "
            f"{metrics['logps/accuracies']:.0%} of pairs (before tuning: {metrics['logps/accuracies_before']:.0%}). "
            "This moves slowly, since the shorter answer usually has the higher probability.",
        ]
    changes = [
        f"{metrics[name]:+.2f} for a {side} answer"
        for side in ("chosen", "rejected")
        if (name := f"logps/{side}_change") in metrics
    ]
    if changes:
        lines.append(f"Average change in log-probability: {', and '.join(changes)}.")
    if "samples" in metrics:
        lines.append(samples_line(metrics))
    if "samples/win_rate" in metrics:
        lines.append(f"The judge gives the tuned model a win rate of {shown(metrics, 'samples/win_rate')}.")
    if "samples/reward" in metrics:
        lines.append(
            f"The judge's mean reward is {metrics['samples/reward']:.3f} (before: "
            f"{metrics['samples/reward_before']:.3f}), a change of {shown(metrics, 'samples/reward_change', '+.3f')}."
        )
    if unjudged := metrics.get("samples/unjudged"):
        lines.append(f"{unjudged:,} prompts are left out of that, as the judge gave no readable verdict on them.")
    return lines


def samples_line(metrics: Metrics) -> str:
    def both(name: str, form: str, scale: float = 1) -> tuple[str, ...]:
        return tuple(format(metrics[f"samples/{name}{when}"] * scale, form) for when in ("", "_before"))

    count, cut = metrics["samples"], min(metrics["samples/ended"], metrics["samples/ended_before"]) < 1
    ending = "All of them end by themselves, as they did before tuning."
    if cut:
        ending = "{} of them end by themselves (before tuning: {}). ".format(*both("ended", ".0f", count))
        ending += f"Answers are cut off at {metrics['samples/longest']} tokens; eval.sample_tokens raises that."
    if max(metrics["samples/ended"], metrics["samples/ended_before"]) == 0:
        ending = f"All were cut off at {metrics['samples/longest']} tokens, as before tuning. "
        ending += "eval.sample_tokens raises that."
    length = "They average {} tokens (before: {})".format(*both("length", ".0f"))
    repeats = "{} of their phrases are repeats (before: {})".format(*both("repetition", ".0%"))
    line = f"The model wrote answers to {count} held-out prompts. {ending} {length}, and {repeats}."
    if "samples/kl" not in metrics:
        return line
    return f"{line} Its KL divergence from the starting model is estimated at {metrics['samples/kl']:.2f} per token."

"""Better, worse or unclear, and the few lines that say why."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from preftune.evaluation.health import Finding
from preftune.evaluation.history import FORMAT_VERSION
from preftune.evaluation.statistics import Metrics, shown

FEWEST_PROMPTS = 20


def conclude(
    metrics: Metrics, findings: Iterable[Finding], notes: Sequence[str] = (), why_not: str = ""
) -> dict[str, Any]:
    """The object that `preftune eval --json` prints. `why_not` explains an absence of metrics."""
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
        return "worse", "worse. However it ranks the held-out answers, its own are damaged."
    if "prompts" not in metrics:
        return "unclear", f"cannot tell. {why_not}"
    if metrics["prompts"] < FEWEST_PROMPTS:
        return "unclear", (
            f"cannot tell. It takes at least {FEWEST_PROMPTS} held-out prompts, and there are {metrics['prompts']}. "
            "Raise eval.holdout, or run `preftune eval` with more --data."
        )
    if metrics.get("samples/win_rate_interval", [0, 1])[1] < 0.5:
        return "worse", "worse. The judge prefers the reference's answers."
    low, high = _gain(metrics)
    held_out = f"On {metrics['prompts']:,} held-out prompts"
    if high < 0:
        return "worse", f"worse. {held_out}, the model moved against your preferences."
    if low <= 0:
        return "unclear", f"no clear change. {held_out}, any gain is within chance."
    if "doubt" in effects:
        return "unclear", f"unclear. {held_out}, the model moved towards your preferences, but see the warnings."
    return "better", f"better. {held_out}, the model moved towards your preferences."


def _gain(metrics: Metrics) -> tuple[float, float]:
    """An interval in which 0 is no change. Data with one side only has no accuracy."""
    if interval := metrics.get("rewards/accuracies_interval"):
        return interval[0] - 0.5, interval[1] - 0.5
    if interval := metrics.get("logps/chosen_change_interval"):
        low, high = interval
    else:
        high, low = (-end for end in metrics["logps/rejected_change_interval"])
    round_off = 1e-3
    return low - round_off, high + round_off


def _figures(metrics: Metrics) -> list[str]:
    lines = []
    if "rewards/accuracies" in metrics:
        line = f"Reward accuracy {shown(metrics, 'rewards/accuracies')}, margin {shown(metrics, 'rewards/margins')}."
        if "length/accuracies" in metrics:
            line += f' "The longer answer wins" scores {metrics["length/accuracies"]:.2f}.'
        before, after = metrics["logps/accuracies_before"], metrics["logps/accuracies"]
        lines += [line, f"The chosen answer is the likelier in {after:.2f} of pairs, from {before:.2f}."]
    changes = [
        f"{side} {metrics[name]:+.2f}" for side in ("chosen", "rejected") if (name := f"logps/{side}_change") in metrics
    ]
    if changes:
        lines.append(f"Change in log-probability: {', '.join(changes)}.")
    if "samples" in metrics:
        lines.append(samples_line(metrics))
    if "samples/win_rate" in metrics:
        lines.append(f"The judge gives the tuned model a win rate of {shown(metrics, 'samples/win_rate')}.")
    return lines


def samples_line(metrics: Metrics) -> str:
    def change(name: str, form: str) -> str:
        return f"{metrics[f'samples/{name}_before']:{form}} to {metrics[f'samples/{name}']:{form}}"

    cut = "samples/longest" in metrics and min(metrics["samples/ended"], metrics["samples/ended_before"]) < 1
    ending = f"ending within {metrics['samples/longest']} tokens" if cut else "ending"
    return (
        f"{metrics['samples']} sampled answers, before to after: {ending} {change('ended', '.0%')}, length "
        f"{change('length', '.0f')}, repetition {change('repetition', '.0%')}. KL {metrics['samples/kl']:.2f} a token."
    )

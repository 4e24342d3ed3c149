"""A verdict's figures as sentences."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from preftune.evaluation.statistics import Metrics, shown

PER_WORDS = 1000  # in which a pattern's rate counts its matches


def verdict_lines(result: dict[str, Any]) -> list[str]:
    """Return the lines that a command prints, from `Verdict.to_json`."""
    headline, *figures = result["summary"]
    findings = [f"  ! {finding['evidence']} {finding['advice']}" for finding in result["findings"]]
    return [f"Verdict: {headline}", *(f"  {line}" for line in figures), *findings]


def figure_lines(metrics: Metrics) -> list[str]:
    """Return the sentences of a verdict that state its figures."""
    if "patterns" in metrics:
        return list(_pattern_lines(metrics))
    lines = []
    if "divergence" in metrics:
        answers = "the held-out answers" if "examples" in metrics else "its own answers"
        lines.append(
            f"On {answers}, the divergence from the teacher per token went from {metrics['divergence_before']:.3f} to "
            f"{metrics['divergence']:.3f}, a change of {shown(metrics, 'divergence_change', '+.3f')}."
        )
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
    if "samples/style" in metrics:
        lines.append(_style_line(metrics))
    return [*lines, *_judge_lines(metrics)]


def _style_line(metrics: Metrics) -> str:
    key, verb = (
        ("samples/style_words", "hold") if "samples/style_words" in metrics else ("samples/style_avoids", "avoid")
    )
    return (
        f"The preferred answers tend to {verb} {', '.join(map(repr, metrics[key]))}. Of the model's own answers, "
        f"{metrics['samples/style']:.0%} read like them (before tuning: {metrics['samples/style_before']:.0%})."
    )


def _judge_lines(metrics: Metrics) -> Iterator[str]:
    def went(name: str) -> str:
        return (
            f"{metrics[name]:.3f} (before: {metrics[f'{name}_before']:.3f}), a change of "
            f"{shown(metrics, f'{name}_change', '+.3f')}."
        )

    if "samples/win_rate" in metrics:
        yield f"The judge gives the tuned model a win rate of {shown(metrics, 'samples/win_rate')}."
    if "samples/reward" in metrics:
        yield f"The judge's mean reward is {went('samples/reward')}"
    if "samples/greedy/reward" in metrics:
        yield f"With greedy decoding it is {went('samples/greedy/reward')}"
    for label, name in judges_in(metrics).items():
        yield f"The mean score of {label}, before its weight, is {went(name)}"
    if unjudged := metrics.get("samples/unjudged"):
        yield (
            f"That leaves out {unjudged:,} of the prompts: the judge could not score the start's answer, or a thought "
            "was cut off."
        )
    if unjudged := metrics.get("samples/unjudged_tuned"):
        yield f"The judge could not score {unjudged:,} of the tuned model's answers. They count as its worst score."


def judges_in(metrics: Metrics) -> dict[str, str]:
    """Return the name of each judge's figure, by the judge's label. It is empty unless there are several judges."""
    return {found[1]: name for name in metrics if (found := re.fullmatch(r"samples/rewards/(.+)/mean", name))}


def _pattern_lines(metrics: Metrics) -> Iterator[str]:
    cut = f" That is a cut of {shown(metrics, 'cut', '.0%')}; brackets hold a 95% interval." if "cut" in metrics else ""
    yield (
        f"The {metrics['patterns']:,} patterns occur {metrics['rate']:.1f} times in {PER_WORDS:,} words "
        f"(before: {metrics['rate_before']:.1f}).{cut}"
    )
    yield (
        f"Diversity is {metrics['diversity_kept']:.1%} of what it was. Answers average {metrics['length']:.0f} tokens "
        f"(before: {metrics['length_before']:.0f}). The starting model's perplexity on them is "
        f"{metrics['perplexity']:.1f} (on its own answers: {metrics['perplexity_before']:.1f})."
    )
    if risen := metrics["risen"]:
        yield f"The words that rose most: {', '.join(one['word'] for one in risen)}."


def samples_line(metrics: Metrics) -> str:
    """Return the sentences that compare the two models' own answers."""

    def both(name: str, form: str, scale: float = 1) -> tuple[str, ...]:
        return tuple(format(metrics[f"samples/{name}{when}"] * scale, form) for when in ("", "_before"))

    count, cut = metrics["samples"], min(metrics["samples/ended"], metrics["samples/ended_before"]) < 1
    ending = "All of them end by themselves, as they did before tuning."
    if cut:
        ending = "{} of them end by themselves (before tuning: {}). ".format(*both("ended", ".0f", count))
        ending += f"Answers are cut off at {metrics['samples/longest']} tokens."
    if max(metrics["samples/ended"], metrics["samples/ended_before"]) == 0:
        ending = f"All were cut off at {metrics['samples/longest']} tokens, as before tuning."
    length = "They average {} tokens (before: {})".format(*both("length", ".0f"))
    repeats = "{} of their phrases are repeats (before: {})".format(*both("repetition", ".0%"))
    changed = f", of which {metrics['samples/changed'] * count:.0f} changed" if "samples/changed" in metrics else ""
    line = f"The model wrote answers to {count} held-out prompts{changed}. {ending} {length}, and {repeats}."
    if "samples/kl" not in metrics:
        return line
    return f"{line} Its KL divergence from the starting model is estimated at {metrics['samples/kl']:.2f} per token."

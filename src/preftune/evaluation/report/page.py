"""What the report says: run folders become the tables and charts that page.html lays out."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any, cast

from markupsafe import Markup

from preftune.evaluation.evidence import prompt_text
from preftune.evaluation.ranking import rank
from preftune.evaluation.report.charts import Series, histogram, line_chart, scatter
from preftune.evaluation.stored_run import Evaluation, StoredRun
from preftune.evaluation.summary import judges_in
from preftune.sampling.sample import text_of

_COLOURS = 6
_MOST_PROMPTS, _MOST_ANSWERS = 4, 8
_FIGURES = {
    "prompts": ("Held-out prompts", ",d"),
    "divergence": ("Divergence from the teacher, per token", ".3f"),
    "divergence_change": ("Change in that divergence", "+.3f"),
    "nll": ("Loss per token", ".3f"),
    "rewards/accuracies": ("Reward accuracy", ".2f"),
    "length/accuracies": ("Accuracy of always picking the longer answer", ".2f"),
    "rewards/accuracies_chosen_longer": ("Reward accuracy, chosen is longer", ".2f"),
    "rewards/accuracies_chosen_shorter": ("Reward accuracy, chosen is shorter", ".2f"),
    "rewards/margins": ("Reward margin", ".2f"),
    "logps/accuracies": ("Pairs where chosen has the higher probability", ".2f"),
    "logps/chosen_change": ("Change in chosen log-probability", "+.2f"),
    "logps/rejected_change": ("Change in rejected log-probability", "+.2f"),
    "samples": ("Sampled answers", ",d"),
    "samples/changed": ("Share of answers that changed", ".2f"),
    "samples/style": ("Share of answers that read like the preferred ones", ".2f"),
    "samples/ended": ("Share of answers that end by themselves", ".2f"),
    "samples/length": ("Answer length, in tokens", ".0f"),
    "samples/repetition": ("Share of phrases that are repeats", ".2f"),
    "samples/diversity": ("Diversity: distinct token pairs, as a share", ".2f"),
    "samples/kl": ("KL divergence from the start, per token", ".3f"),
    "samples/success": ("Share of episodes with a reward of 1 or more", ".2f"),
    "samples/turns": ("Turns in an episode", ".1f"),
    "samples/tool_errors": ("Tool errors in an episode", ".2f"),
    "samples/reward": ("Judge's mean reward", ".3f"),
    "samples/reward_change": ("Change in the judge's reward", "+.3f"),
    "samples/greedy/reward": ("Judge's mean reward, with greedy decoding", ".3f"),
    "samples/win_rate": ("Judge's win rate", ".2f"),
}
_CURVES = {
    "reward": "Reward",
    "divergence": "Divergence from the teacher",
    "entropy": "Entropy",
    "episodes/turns": "Turns in an episode",
    "tools/failure_frequency": "Share of tool calls that fail",
    "completions/mean_length": "Answer length, in tokens",
    "completions/clipped_ratio": "Share of unfinished answers",
    "frac_reward_zero_std": "Share of prompts whose answers tie",
    "kl": "KL divergence from the reference",
    "loss": "Loss",
    "rewards/accuracies": "Reward accuracy",
    "chosen_win": "Chosen token wins",
    "rewards/margins": "Reward margin",
    "rewards/chosen": "Chosen reward",
    "rewards/rejected": "Rejected reward",
    "grad_norm": "Gradient norm",
}
_SAMPLED_CURVES = ("samples/ended", "samples/length", "samples/repetition", "samples/kl")


class RunPage(StoredRun):
    """A stored run, with the values that the report's template shows of it."""

    @property
    def evidence(self) -> dict[str, Any]:
        """Return the examples, sampled answers and chart data that the shown evaluation stored."""
        return self.evaluation.evidence

    def other_evaluations(self) -> list[Evaluation]:
        """Return the other evaluations of the same weights, so that the page hides none."""
        if not self.evaluation.evidence:
            return []
        return [one for one in self.evaluations(self.evaluation.weights or None) if one.file != self.evaluation.file]

    @property
    def about(self) -> str:
        """Return one line with the run's model, objective, learning rate and progress."""
        settings, record = self.history.settings, self.history.record
        spec = settings["objective"]
        objective = " + ".join(entry["name"] for entry in (spec if isinstance(spec, list) else [spec]))
        return (
            f"{settings['model']['path'] or 'A model from Python'} · {objective} · "
            f"learning rate {settings['optim']['lr']:g} · step {self.history.step} of {record['steps']} · "
            f"{record['status']}"
        )

    def margin_charts(self) -> list[Markup]:
        """Return the charts of the held-out pairs' reward margins."""
        charts = []
        if bins := self.evidence.get("histogram"):
            charts.append(
                histogram(
                    "Held-out pairs, by reward margin",
                    "reward margin; below 0 is the wrong way",
                    bins["counts"],
                    bins["edges"],
                )
            )
        if points := self.evidence.get("points"):
            charts.append(scatter("Reward margin against length", "tokens in chosen minus tokens in rejected", points))
        return charts

    def samples(self) -> list[dict[str, Any]]:
        """Return the evaluation's sampled answers, or else the newest from training. Changed answers come first."""
        during = self.history.observations.get("latest_samples", [])
        return sorted(self.evidence.get("samples") or during, key=lambda one: one["answers"][0] == one["answers"][1])

    def scored_samples(self) -> list[dict[str, Any]]:
        """Return some prompts of the last logged step, each with its distinct answers, the best first."""
        rows = self.history.folder.last_samples() if self.history.record.get("online") else []
        shown = []
        for row in rows[:_MOST_PROMPTS]:
            distinct = {text_of(answer): answer | {"text": text_of(answer)} for answer in row["answers"]}.values()
            answers = sorted(distinct, key=lambda one: math.inf if one["reward"] is None else -one["reward"])
            shown.append(row | {"prompt": prompt_text(row["prompt"]), "answers": answers[:_MOST_ANSWERS]})
        return shown

    def shading_scale(self) -> float:
        """Return the change in log-probability that gets the deepest shade."""
        examples = self.evidence.get("wrong", []) + self.evidence.get("right", [])
        sizes = sorted(abs(change) for one in examples for answer in one["answers"] for _, change in answer["tokens"])
        return float(sizes[int(0.95 * len(sizes))] or sizes[-1] or 1.0) if sizes else 1.0

    def times(self) -> list[tuple[str, str, float]]:
        """Return where the run's time went: each part's name, its duration, and its percentage."""
        history = self.history
        steps = [seconds for _, seconds in history.curve("train", "step_time")]
        spent = {
            "Training steps": fmean(steps or [0]) * history.step,  # log.every may have left some out
            "Validation and test": sum(line.get("time", 0) for line in history.lines),
            **history.observations.get("seconds", {}),
        }
        return [(name, _duration(part), 100 * part / sum(spent.values())) for name, part in spent.items() if part]


def page_of(runs: Sequence[RunPage]) -> dict[str, Any]:
    """Return the variables for the report's template, with the runs ranked if there are several."""
    ranking = rank(runs) if len(runs) > 1 else None
    if ranking is not None:
        runs = [cast(RunPage, place.run) for place in ranking.places]
    return {
        "runs": runs,
        "ranking": ranking,
        "colours": _COLOURS,
        "figures": list(_figures(runs)),
        "curves": [chart for chart in _curves(runs) if chart],
        "differences": _differences(runs),
    }


def _figures(runs: Sequence[RunPage]) -> Iterator[tuple[str, list[dict[str, str]]]]:
    results = [run.verdict.figures for run in runs]
    parts = {name: (f"Mean score of {label}", ".3f") for result in results for label, name in judges_in(result).items()}
    for name, (label, form) in (_FIGURES | parts).items():
        cells = []
        for result in results:
            keys = {"value": name, "before": f"{name}_before"}
            cell = {part: format(result[key], form) for part, key in keys.items() if key in result}
            if interval := result.get(f"{name}_interval"):
                cell["interval"] = " to ".join(format(end, form) for end in interval)
            cells.append(cell)
        if any(cells):
            yield label, cells


def _curves(runs: Sequence[RunPage]) -> Iterator[Markup | None]:
    alone = len(runs) == 1
    logged = dict.fromkeys(name for run in runs for line in run.history.lines[:3] for name in line)
    parts = {name: f"Reward: {name.split('/')[1]}" for name in logged if re.fullmatch(r"rewards/[^/]+/mean", name)}
    mixed = {name: f"Loss on {name.split('/')[1]}" for name in logged if re.fullmatch(r"mix/[^/]+/loss", name)}
    for name, title in (_CURVES | (parts if len(parts) > 1 else {}) | mixed).items():
        every = []
        for number, run in enumerate(runs):
            colour = number % _COLOURS
            every.append(Series(run.history.curve("train", name), colour, dashed=True))
            every.append(Series(run.history.curve("val", name), 1 if alone else colour))
        yield line_chart(title, every)
    for name in _SAMPLED_CURVES:
        every = []
        for number, run in enumerate(runs):
            lines = run.history.observations.get("sampled", [])
            points = [(0, line.get(f"{name}_before", 0.0)) for line in lines[:1]]
            points += [(line["step"], line[name]) for line in lines if math.isfinite(line[name])]
            every.append(Series(points, 1 if alone else number % _COLOURS))
        yield line_chart(_FIGURES[name][0], every)


def _differences(runs: Sequence[RunPage]) -> dict[str, list[str]]:
    flat = [dict(_flattened(run.history.settings)) for run in runs]
    keys = dict.fromkeys(key for settings in flat for key in settings if key != "out")
    rows = {key: [settings.get(key, "") for settings in flat] for key in keys}
    return {key: values for key, values in rows.items() if len(set(values)) > 1}


def _flattened(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", value if isinstance(value, str) else json.dumps(value)


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"

"""Runs in order, by a held-out measure that beta does not scale, and which of them cannot be told apart."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from preftune.evaluation.statistics import Metrics, mean_of, shown, widened
from preftune.evaluation.stored_run import StoredRun
from preftune.evaluation.verdict import FEWEST_PROMPTS, VERDICTS, gain_name

_ACCURACY, _DIVERGENCE = "rewards/accuracies", "divergence_change"
# Each measure's name for people, and the sign that makes higher better. The first that the data allows is used.
_MEASURES = {
    "nll_change": ("the fall in held-out loss per token", -1),
    _ACCURACY: ("held-out reward accuracy", 1),
    "logps/chosen_change": ("the held-out answers' gain in log-probability", 1),
    "logps/rejected_change": ("the held-out answers' loss of log-probability", -1),
    "samples/reward": ("the judge's held-out reward", 1),
    _DIVERGENCE: ("the fall in held-out divergence from the teacher", -1),
}
_FEWEST_DIFFERING = 6  # prompts: fewer cannot pass a sign test at 5%, however they fall


@dataclass(frozen=True)
class Place:
    """One run's entry in a ranking."""

    run: StoredRun
    score: dict[str, Any]  # `score` and `score_interval`; empty for a run without figures
    tied: bool = False  # whether it cannot be told apart from the first

    @property
    def figure(self) -> str:
        """Format the run's score with its interval."""
        return shown(self.score, "score") if self.score else "no figures"

    @property
    def remark(self) -> str:
        """Return the run's verdict and warnings in a few words, or why it has no score."""
        verdict = self.run.worst_verdict
        if not self.score:
            failure = (self.run.history.record.get("error") or "").partition(". ")[0]
            return failure or verdict.headline.reason
        warnings = ", ".join(dict.fromkeys(finding.check for finding in verdict.findings))
        parts = [verdict.outcome, "ties with the first" if self.tied else "", warnings and f"warnings: {warnings}"]
        return "; ".join(filter(None, parts))


@dataclass(frozen=True)
class Ranking:
    """Several runs in order, the best first, with the measure that ranks them."""

    places: list[Place]  # best first
    measure: str | None  # None where the runs cannot be ranked
    summary: str

    @property
    def label(self) -> str:
        """Return the measure's name as the report shows it."""
        return _MEASURES[self.measure][0] if self.measure else ""


def rank(runs: Sequence[StoredRun]) -> Ranking:
    """Order runs by verdict, then by whether their own answers changed, and then by the measure."""
    judged = [run for run in runs if "examples" in _figures(run) or _outcomes(run)]
    paired = all(map(_outcomes, judged))  # the first release kept none
    keys = {_outcomes(run)["key"] if paired else run.evaluation.evidence["data_fingerprint"] for run in judged}
    if len(keys) != 1:
        summary = "No run has held-out figures, so there is no ranking."
        if keys:
            summary = (
                "These runs were evaluated on different data, so there is no ranking. "
                "Run `preftune eval` on each with the same --data."
            )
        return Ranking([Place(run, {}) for run in runs], None, summary)

    measure = next((name for name in _MEASURES if all(name in _figures(run) for run in judged)), None)
    if all(gain_name(_figures(run)) == _DIVERGENCE for run in judged):
        measure = _DIVERGENCE
    if measure is None:
        return Ranking([Place(run, {}) for run in runs], None, "These runs share no figure, so there is no ranking.")
    # One kind of reward for all: per token only where every objective takes it so.
    reward = "per_token" if all(run.history.traits.per_token for run in judged) else "summed"
    values = {run.name: np.array(_outcomes(run)[reward]) for run in judged if paired}
    places = [_place(run, _score(run, measure, values.get(run.name)), measure, len(judged)) for run in judged]
    first, *others = sorted(places, key=_order)
    others = [Place(one.run, one.score, _tied(first, one, values)) for one in others]
    unjudged = [Place(run, {}) for run in runs if run not in judged]
    return Ranking([first, *others, *unjudged], measure, _summary(first, others))


def _figures(run: StoredRun) -> Metrics:
    return run.evaluation.verdict.figures


def _outcomes(run: StoredRun) -> dict[str, Any]:
    return dict(run.evaluation.evidence.get("outcomes", {}))


def _place(run: StoredRun, score: dict[str, Any], measure: str, among: int) -> Place:
    corrected = replace(run, chosen_among=(among, "runs"))
    return Place(corrected, widened(score, "score", among, _figures(run)["prompts"], measure == _ACCURACY))


def _mean(run: StoredRun, values: np.ndarray, is_share: bool = False) -> dict[str, Any]:
    pairs = _outcomes(run)
    return mean_of("score", values, pairs["prompts"], pairs["shares"], partners=pairs["partners"], is_share=is_share)


def _score(run: StoredRun, measure: str, values: np.ndarray | None) -> dict[str, Any]:
    if values is not None:
        return _mean(run, values, is_share=measure == _ACCURACY)
    sign, result = _MEASURES[measure][1], _figures(run)
    return {
        "score": sign * result[measure],
        "score_interval": sorted(sign * end for end in result[f"{measure}_interval"]),
    }


def _order(place: Place) -> tuple[float, ...]:
    """Return a run's sort key. Equal scores are ordered by the answers' style, and by how far the pairs moved apart."""
    verdict, figures = place.run.worst_verdict, _figures(place.run)
    apart = figures.get("logps/chosen_change", 0) - figures.get("logps/rejected_change", 0)
    score, style = round(place.score["score"], 5), figures.get("samples/style", 0)
    return VERDICTS.index(verdict.outcome), verdict.answers_unchanged, -score, -style, -apart


def _tied(first: Place, other: Place, values: dict[str, np.ndarray]) -> bool:
    leader, follower = first.run.worst_verdict, other.run.worst_verdict
    if leader.outcome != follower.outcome and follower.is_flawed:
        return False
    if follower.answers_unchanged and not leader.answers_unchanged:
        return False
    if _figures(first.run)["prompts"] < FEWEST_PROMPTS:
        return True
    if not values:
        return bool(first.score["score_interval"][0] <= other.score["score_interval"][1])
    lead, pairs = values[first.run.name] - values[other.run.name], _outcomes(first.run)
    differing = np.unique(np.array([pairs["prompts"], pairs["partners"]])[:, lead != 0])
    return len(differing) < _FEWEST_DIFFERING or bool(_mean(first.run, lead)["score_interval"][0] <= 0)


def _summary(first: Place, others: Sequence[Place]) -> str:
    verdict, tied = first.run.worst_verdict, [place.run.name for place in others if place.tied]
    held_out = f"{_figures(first.run)['prompts']:,} held-out prompts"
    if not others:
        summary = f"Only {first.run.name} has held-out figures."
    elif tied:
        summary = f"{first.run.name} comes first, but on {held_out} it cannot be told apart from {', '.join(tied)}."
    elif passed := [one for one in others if round(one.score["score"] - first.score["score"], 5) >= 0]:
        reasons = ", ".join(f"{one.run.name} ({_shortfall(one, first)})" for one in passed)
        summary = f"{first.run.name} comes first by its verdict. On {held_out}, these score no lower: {reasons}."
    else:
        summary = f"{first.run.name} is clearly ahead of the others, on {held_out}."
    if verdict.outcome == "mixed":
        return f"{summary} Every run did harm: see its warnings."
    if verdict.answers_unchanged:
        summary += " Its own answers do not show the gain yet: see its warnings."
    return summary if verdict.outcome == "better" else f"{summary} No run is clearly better than its starting model."


def _shortfall(place: Place, first: Place) -> str:
    outcome = place.run.worst_verdict.outcome
    return "its own answers do not show it" if outcome == first.run.worst_verdict.outcome else outcome


def ranking_lines(ranking: Ranking) -> list[str]:
    """Format a ranking as lines for the terminal."""
    width = max((len(place.run.name) for place in ranking.places), default=0)
    rows = [
        f"  {number}. {place.run.name:<{width}}  {place.figure}  {place.remark}"
        for number, place in enumerate(ranking.places, 1)
    ]
    heading = (
        [f"Ranked by verdict, then by {ranking.label}, with 95% intervals for all at once:"] if ranking.measure else []
    )
    return [*heading, *rows, ranking.summary]

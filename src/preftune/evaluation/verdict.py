"""The verdict as data: better, worse, mixed or unclear, with the figures, checks and findings behind it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from preftune.evaluation.harm import check_findings, check_line, names_with
from preftune.evaluation.health import UNCHANGED, Finding
from preftune.evaluation.history import FORMAT_VERSION
from preftune.evaluation.statistics import Metrics, shown, widened
from preftune.evaluation.summary import figure_lines

FEWEST_PROMPTS = 20
VERDICTS = "better", "unclear", "mixed", "worse"  # in the order of preference
HARMFUL = "mixed", "worse"
_NOT_FIGURES = {"version", "verdict", "headline", "summary", "findings", "checks", "notes", "describes_figures"}
# The figures that can show a gain, each with its sign, its value at no change, and its round-off. The first applies.
_GAINS = {
    "nll_change": (-1, 0.0, 1e-4),
    "rewards/accuracies_change": (1, 0.0, 0.0),
    "rewards/accuracies": (1, 0.5, 0.0),
    "logps/chosen_change": (1, 0.0, 1e-3),  # data with one side only has no accuracy
    "logps/rejected_change": (-1, 0.0, 1e-3),
    "samples/reward_change": (1, 0.0, 0.0),  # prompts alone
    "cut": (1, 0.0, 0.0),  # antislop
    "divergence_change": (-1, 0.0, 1e-5),  # from a teacher. It also comes before `nll_change`
}


class Headline(NamedTuple):
    """The first line of a verdict: its label, and the reason for it."""

    label: str  # the outcome in words. `unclear` has three: unclear, cannot tell, and no clear change
    reason: str

    @property
    def outcome(self) -> str:
        """Return one of `VERDICTS`. Three different labels all count as `unclear`."""
        return self.label if self.label in VERDICTS else "unclear"

    def __str__(self) -> str:
        return f"{self.label}. {self.reason}"


@dataclass(frozen=True)
class Verdict:
    """The conclusion on whether tuning helped, with the figures, findings and checks behind it."""

    headline: Headline
    figures: Metrics = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()
    checks: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    describes_figures: bool = True  # False for a verdict that was stored as sentences, which `notes` then holds

    @classmethod
    def decide(
        cls,
        figures: Metrics,
        findings: Iterable[Finding] = (),
        checks: Mapping[str, dict[str, Any]] | None = None,
        notes: Sequence[str] = (),
        why_not: str = "",
        lr: float | None = None,
        rehearsal_weight: float | None = None,
    ) -> Verdict:
        """Work out the verdict from the figures, the findings and the checks.

        `why_not` says what to do if there are no figures, or too few prompts. The last two are training's, for advice.
        """
        # That the answers show nothing of a gain is worth saying only if there is one.
        findings, checks = [one for one in findings if one.check != UNCHANGED or shows_gain(figures)], checks or {}
        headline = on_the_data = _on_the_data(figures, findings, why_not)
        if (harmed := names_with(checks, "harmed")) and headline.outcome != "worse":
            if shows_gain(figures):
                headline = Headline("mixed", f"{_change(figures, findings)}, but there is a clear loss in {harmed}.")
            else:
                headline = Headline("worse", f"There is a clear loss in {harmed}, and no clear gain to set against it.")
                notes = [on_the_data.reason, *notes]
        elif headline.outcome == "better":
            if failed := names_with(checks, "failed"):
                headline = Headline("unclear", f"{headline.reason} But a check has no result: {failed}.")
            elif unsettled := names_with(checks, "unsettled"):
                headline = Headline("unclear", f"{headline.reason} But a loss in {unsettled} could not be ruled out.")
            elif all(check["change"] is None for check in checks.values()):
                headline = Headline("better", f"{headline.reason} Nothing else was checked.")
        return cls(headline, figures, (*check_findings(checks, lr, rehearsal_weight), *findings), checks, tuple(notes))

    @property
    def outcome(self) -> str:
        """Return the verdict in one word, from `VERDICTS`."""
        return self.headline.outcome

    @property
    def is_flawed(self) -> bool:
        """Return whether tuning did harm, or a finding kept a gain from being called `better`."""
        return self.headline.label in (*HARMFUL, "unclear")

    @property
    def answers_unchanged(self) -> bool:
        """Return whether the tuned model's own answers showed no change."""
        return any(finding.check == UNCHANGED for finding in self.findings)

    @property
    def details(self) -> list[str]:
        """Return the sentences that follow the headline and the checks."""
        return [*(figure_lines(self.figures) if self.describes_figures else []), *self.notes]

    def as_one_of(self, among: int, what: str) -> Verdict:
        """Return the verdict for one of `among` runs or rounds that were compared on the same data.

        The best of several looks better than it is on the data that chose it, so the gain's interval is widened.
        """
        if among < 2 or not (name := gain_name(self.figures)) or "chosen_among" in self.figures:
            return self
        figures = widened(self.figures, name, among, self.figures["prompts"], is_share=name == "rewards/accuracies")
        headline = self.headline
        if self.outcome == "better" and not shows_gain(figures):
            reason = f"The gain is no more than chance could give the best of {among} {what}."
            headline = Headline("no clear change", reason)
        note = (
            f"The interval of the gain is widened, since this is one of {among} {what} on the same data: "
            f"{shown(figures, name, '.3f')}."
        )
        return replace(self, headline=headline, figures=figures | {"chosen_among": among}, notes=(*self.notes, note))

    def to_json(self) -> dict[str, Any]:
        """Return the object that `preftune eval --json` prints, and a run stores."""
        checks = [check_line(name, check) for name, check in self.checks.items()]
        return {
            "version": FORMAT_VERSION,
            "verdict": self.outcome,
            "headline": self.headline._asdict(),
            "summary": [str(self.headline), *checks, *self.details],
            "findings": list(map(asdict, self.findings)),
            "notes": list(self.notes),
            **({} if self.describes_figures else {"describes_figures": False}),
            **({"checks": dict(self.checks)} if self.checks else {}),
            **self.figures,
        }

    @classmethod
    def from_json(cls, result: Mapping[str, Any]) -> Verdict:
        """Read a stored verdict. It keeps the outcome that it was given, whatever the rules are by now."""
        figures = {name: value for name, value in result.items() if name not in _NOT_FIGURES}
        findings, checks = tuple(Finding(**one) for one in result["findings"]), result.get("checks", {})
        if "headline" in result:
            return cls(
                Headline(**result["headline"]),
                figures,
                findings,
                checks,
                tuple(result["notes"]),
                result.get("describes_figures", True),
            )
        # The first three releases stored the headline, a line for each check and the rest as one list of sentences.
        label, _, reason = result["summary"][0].partition(". ")
        notes = tuple(result["summary"][1 + len(checks) :])
        return cls(Headline(label, reason), figures, findings, checks, notes, describes_figures=False)


def _on_the_data(metrics: Metrics, findings: Sequence[Finding], why_not: str) -> Headline:
    """Decide from the held-out data alone."""
    effects = {finding.effect for finding in findings}
    if "harm" in effects:
        return Headline("worse", "Tuning has damaged the answers that the model writes.")
    if "prompts" not in metrics:
        return Headline("cannot tell", why_not)
    if (count := _prompts(metrics)) < FEWEST_PROMPTS:
        reason = f"It takes at least {FEWEST_PROMPTS} held-out prompts, and there are {count}. {why_not}"
        return Headline("cannot tell", reason)
    if gain_name(metrics) is None:
        return Headline("cannot tell", why_not)
    if metrics.get("samples/win_rate_interval", [0, 1])[1] < 0.5:
        return Headline("worse", "The judge prefers the reference's answers.")
    (low, high), change = _gain(metrics), _change(metrics, findings)
    if high < 0:
        return Headline("worse", f"{change}.")
    if low <= 0:
        return Headline("no clear change", f"{change}.")
    if "doubt" in effects:
        return Headline("unclear", f"{change}, but see the warnings.")
    if any(finding.check == UNCHANGED for finding in findings):
        return Headline("better", f"{change}, but its own answers do not show it yet.")
    return Headline("better", f"{change}.")


def _prompts(metrics: Metrics) -> int:
    """Return the number of prompts that the gain rests on."""
    return int(metrics["prompts"] - (0 if "examples" in metrics else metrics.get("samples/unjudged", 0)))


def _change(metrics: Metrics, findings: Sequence[Finding]) -> str:
    """Say how the gain's figure moved, in a sentence without its full stop."""
    lost, gained = "the model moved against your preferences", "the model moved towards your preferences"
    if gain_name(metrics) == "divergence_change":
        lost, gained = "the model moved away from its teacher", "the model came closer to its teacher"
    elif "nll" in metrics:
        lost, gained = "the loss rose", "the loss fell"
    elif "rewards/accuracies_change" in metrics:
        lost, gained = (f"the reward model ranks {share} pairs as you do" for share in ("fewer", "more"))
    elif "cut" in metrics:
        lost, gained = "the patterns became more common", f"the patterns' rate fell by {metrics['cut']:.0%}"
    elif "examples" not in metrics:
        lost, gained = "the judge's reward fell", "the judge's reward rose"
    low, high = _gain(metrics)
    what = lost if high < 0 else gained if low > 0 else "the difference is no more than chance could give"
    is_unseen = all(finding.check != "not_held_out" for finding in findings)
    return f"On {_prompts(metrics):,} {'held-out ' if is_unseen else ''}prompts, {what}"


def gain_name(metrics: Metrics) -> str | None:
    """Return the name of the figure that the verdict is based on, or None if there is none."""
    name = next((name for name in _GAINS if f"{name}_interval" in metrics), None)
    return "divergence_change" if name == "nll_change" and "divergence_change" in metrics else name


def shows_gain(metrics: Metrics) -> bool:
    """Return whether there are enough prompts, and the whole interval of the main figure is a gain."""
    return gain_name(metrics) is not None and _prompts(metrics) >= FEWEST_PROMPTS and _gain(metrics)[0] > 0


def _gain(metrics: Metrics) -> tuple[float, float]:
    """Return the main figure's interval, shifted and signed so that 0 is no change and above 0 is a gain."""
    name = str(gain_name(metrics))
    sign, none, round_off = _GAINS[name]
    low, high = sorted(sign * (end - none) for end in metrics[f"{name}_interval"])
    return low - round_off, high + round_off

"""Each round's model against the starting one, on held-out prompts, and which round is best."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from preftune.core.errors import RunError
from preftune.data.prompts import Prompts
from preftune.evaluation.evidence import answers_side_by_side
from preftune.evaluation.health import held_out_findings
from preftune.evaluation.judged import judged_metrics
from preftune.evaluation.samples import Samples
from preftune.evaluation.statistics import shown
from preftune.evaluation.verdict import conclude, verdict_lines
from preftune.objectives.traits import Traits
from preftune.sampling.answers import Sample
from preftune.sampling.journal import Journal
from preftune.sampling.judges import Judge

Line = dict[str, Any]

# A line's figures, each with its heading and form.
FIGURES = {
    "reward": ("Reward", ".3g"),
    "reward_change": ("Change", "+.3g"),
    "win_rate": ("Win rate", ".2f"),
    "length": ("Length", ".1f"),
}


def assess_round(
    judge: Judge,
    prompts: Prompts,
    first: Sequence[Sample],
    answers: Sequence[Sample],
    traits: Traits,
    journal: Journal,
    must_stop: Callable[[], object],
) -> dict[str, Any]:
    """What a round's evaluation.json holds. `first` are the starting model's answers."""
    samples = Samples(first, answers)
    metrics = (
        {"prompts": len(prompts)} | samples.metrics() | judged_metrics(judge, prompts, samples, journal, must_stop)
    )
    if "samples/reward" not in metrics:
        raise RunError(
            f"{judge.name} gave readable verdicts on both answers to no held-out prompt. {judge.if_unreadable}"
        )
    findings = held_out_findings(metrics, samples, traits, trained=0)
    return {
        "data": "the prompts held out of all rounds, against the model that round 1 started from",
        "data_fingerprint": prompts.corpus.fingerprint,
        "samples": answers_side_by_side(samples, prompts),
        "result": conclude(metrics, findings, why_not="Add prompts, or raise eval.holdout."),
    }


def round_line(number: int, result: dict[str, Any], counts: dict[str, int] | None) -> Line:
    """A line of rounds.jsonl. `counts` are of the answers that were sampled to train it."""
    line = {"round": number, "prompts": result["prompts"] - result["samples/unjudged"]}
    for name in (*FIGURES, "length_change", "ended"):
        line |= {key: result[f"samples/{key}"] for key in (name, f"{name}_interval")}
    checks = [finding["check"] for finding in result["findings"]]
    return line | ({"verdict": result["verdict"], "findings": checks, "answers": counts} if number else {})


def table_row(line: Line) -> str:
    names = FIGURES if line["round"] else ("reward", "length")
    return ", ".join(f"{FIGURES[name][0].lower()} {shown(line, name, FIGURES[name][1])}" for name in names)


def summarize(lines: Sequence[Line], evaluations: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The best trained round has the largest gain, and is a `worse` one only if all are. Of equals, the first."""
    if len(lines) < 2:
        return {"best": None, "verdict": "unclear", "summary": ["No round has finished yet."]}
    best = max(lines[1:], key=lambda line: (line["verdict"] != "worse", line["reward_change"]))
    said = f"model/ is round {best['round']}'s, the best of {len(lines) - 1}."
    if best["reward_change"] <= 0:
        said = f"No round beat the starting model. model/ is round {best['round']}'s, which came closest."
    summary = [*verdict_lines(evaluations[best["round"]]["result"]), said]
    return {"best": best["round"], "verdict": best["verdict"], "summary": summary}


def rounds_lines(record: dict[str, Any]) -> list[str]:
    """What the command prints, from rounds.json."""
    table = [f"Round {line['round']}: {table_row(line)}" for line in record.get("rounds", [])]
    return [*table, *record.get("summary", [])]

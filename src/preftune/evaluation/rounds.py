"""The rounds' held-out figures as lines, and which round is best."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from preftune.evaluation.statistics import shown
from preftune.evaluation.summary import verdict_lines
from preftune.evaluation.verdict import VERDICTS, Verdict

Line = dict[str, Any]

# A line's figures, each with its heading and form.
FIGURES = {
    "reward": ("Reward", ".3f"),
    "reward_change": ("Change", "+.3f"),
    "win_rate": ("Win rate", ".2f"),
    "length": ("Length", ".1f"),
}


def round_line(number: int, verdict: Verdict, counts: dict[str, int] | None) -> Line:
    """Return a round's line of rounds.jsonl. `counts` describe the answers that were sampled to train it."""
    result = verdict.figures
    line = {"round": number, "prompts": result["prompts"] - result["samples/unjudged"]}
    for name in (*FIGURES, "length_change", "ended"):
        line |= {key: result[f"samples/{key}"] for key in (name, f"{name}_interval")}
    checks = [finding.check for finding in verdict.findings]
    return line | ({"verdict": verdict.outcome, "findings": checks, "answers": counts} if number else {})


def table_row(line: Line) -> str:
    """Format a round's figures for the terminal."""
    names = FIGURES if line["round"] else ("reward", "length")
    return ", ".join(f"{FIGURES[name][0].lower()} {shown(line, name, FIGURES[name][1])}" for name in names)


def summarize(lines: Sequence[Line], verdicts: Sequence[Verdict]) -> dict[str, Any]:
    """Pick the best round and describe it. That is the first with the best verdict and then the largest gain."""
    if len(lines) < 2:
        return {"best": None, "verdict": "unclear", "summary": ["No round has finished yet."]}
    best = max(lines[1:], key=lambda line: (-VERDICTS.index(line["verdict"]), line["reward_change"]))
    said = f"model/ is round {best['round']}'s, the best of {len(lines) - 1}."
    if best["reward_change"] <= 0:
        said = f"No round beat the starting model. model/ is round {best['round']}'s, which came closest."
    result = verdicts[best["round"]].as_one_of(len(lines) - 1, "rounds").to_json()
    summary = [*verdict_lines(result), said]
    return {"best": best["round"], "verdict": result["verdict"], "summary": summary, "result": result}


def rounds_lines(record: dict[str, Any]) -> list[str]:
    """Format the content of rounds.json as lines for the terminal."""
    table = [f"Round {line['round']}: {table_row(line)}" for line in record.get("rounds", [])]
    return [*table, *record.get("summary", [])]

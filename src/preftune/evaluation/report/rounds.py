"""What the report of rounds says, for rounds.html to lay out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from markupsafe import Markup

from preftune.evaluation.report.charts import Series, line_chart
from preftune.evaluation.rounds import FIGURES, Line
from preftune.evaluation.statistics import shown
from preftune.evaluation.stored_run import Evaluation
from preftune.sampling.counts import counts_line


def rounds_page(summary: dict[str, Any], lines: Sequence[Line], evaluation: Evaluation) -> dict[str, Any]:
    """Return the variables for the template of the rounds' report."""
    return {
        "summary": summary,
        "verdict": evaluation.verdict.as_one_of(len(lines) - 1, "rounds"),
        "temperature": evaluation.evidence["temperature"],
        "samples": sorted(evaluation.evidence["samples"], key=lambda one: one["answers"][0] == one["answers"][1]),
        "headings": [heading for heading, _ in FIGURES.values()],
        "rows": list(map(_row, lines)),
        "charts": [_chart(name, lines) for name in ("reward", "win_rate", "length")],
    }


def _row(line: Line) -> dict[str, Any]:
    compared = FIGURES if line["round"] else ("reward", "length")
    return {
        "number": line["round"],
        "cells": [shown(line, name, form) if name in compared else "" for name, (_, form) in FIGURES.items()],
        "findings": line.get("findings", []),
        "answers": counts_line(line["answers"]) if line.get("answers") else "",
    }


def _chart(name: str, lines: Sequence[Line]) -> Markup | None:
    ends = [Series([(one["round"], one[f"{name}_interval"][end]) for one in lines], dashed=True) for end in (0, 1)]
    return line_chart(FIGURES[name][0], [*ends, Series([(one["round"], one[name]) for one in lines])], "round")

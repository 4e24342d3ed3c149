"""One HTML file that opens offline. It holds no script, and needs neither the model nor the data."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from preftune.core.console import printable
from preftune.core.paths import write_atomically
from preftune.evaluation.harm import check_rows
from preftune.evaluation.report.page import RunPage, page_of
from preftune.evaluation.report.rounds import rounds_page
from preftune.evaluation.rounds import Line
from preftune.evaluation.stored_run import Evaluation, StoredRun, on_common_data
from preftune.evaluation.verdict import Verdict


def write_report(runs: Sequence[StoredRun], out: Path) -> None:
    """Write the HTML report of one run, or one that compares several."""
    pages = [RunPage(run.folder, run.name, run.chosen_among, run.shown) for run in on_common_data(runs)]
    write_atomically(out, _templates().get_template("page.html").render(page_of(pages)))


def write_rounds_report(summary: dict[str, Any], lines: Sequence[Line], evaluation: Evaluation, out: Path) -> None:
    """Write the HTML report of a job of rounds. `evaluation` is that of the best round."""
    write_atomically(out, _templates().get_template("rounds.html").render(rounds_page(summary, lines, evaluation)))


def write_antislop_report(
    verdict: Verdict, patterns: Sequence[Line], samples: Sequence[Line], temperature: float, out: Path
) -> None:
    """Write the HTML report of an antislop job."""
    changed_first = sorted(samples, key=lambda one: one["answers"][0] == one["answers"][1])
    page = {"verdict": verdict, "patterns": patterns, "samples": changed_first, "temperature": temperature}
    write_atomically(out, _templates().get_template("antislop.html").render(page))


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals["check_rows"] = check_rows
    return templates


def _as_text(value: Any) -> Any:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value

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
from preftune.core.run_folder import RunFolder
from preftune.evaluation.harm import check_rows
from preftune.evaluation.report.page import RunPage, page_of
from preftune.evaluation.report.rounds import rounds_page
from preftune.evaluation.rounds import Line
from preftune.evaluation.run_view import comparable_evaluations


def write_report(
    folders: Sequence[RunFolder], out: Path, short_names: bool = False, evaluation: str | None = None
) -> None:
    """`short_names` suits runs that lie in one folder. `evaluation` names another file than the run's own."""
    files = [evaluation] if evaluation else comparable_evaluations(folders)
    runs = [
        RunPage.read(folder, folder.path.name if short_names else None, file)
        for folder, file in zip(folders, files, strict=True)
    ]
    write_atomically(out, _templates().get_template("page.html").render(page_of(runs)))


def write_rounds_report(summary: dict[str, Any], lines: Sequence[Line], evaluation: dict[str, Any], out: Path) -> None:
    """`evaluation` is the best round's."""
    write_atomically(out, _templates().get_template("rounds.html").render(rounds_page(summary, lines, evaluation)))


def write_antislop_report(
    result: dict[str, Any], patterns: Sequence[Line], samples: Sequence[Line], temperature: float, out: Path
) -> None:
    changed_first = sorted(samples, key=lambda one: one["answers"][0] == one["answers"][1])
    page = {"result": result, "patterns": patterns, "samples": changed_first, "temperature": temperature}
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

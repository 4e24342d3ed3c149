"""One HTML file that opens offline. It holds no script, and needs neither the model nor the data."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from preftune.core.console import printable
from preftune.core.errors import InputError, first_line
from preftune.core.paths import write_atomically
from preftune.core.run_folder import RunFolder
from preftune.evaluation.history import REPORT
from preftune.evaluation.report.page import RunView, page_of


def write_report(folders: Sequence[RunFolder], out: Path) -> None:
    if out.is_dir():
        raise InputError(f"{out} is a folder. Name a file with --out, such as {out / REPORT}.")
    try:
        page = page_of([RunView.read(folder) for folder in folders])
        html = _templates().get_template("page.html").render(page)
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, jinja2.UndefinedError) as error:
        names = " or ".join(str(folder.path) for folder in folders)
        raise InputError(
            f"A file in {names} is not as preftune wrote it ({type(error).__name__}: {first_line(error)}). "
            "Restore it, or delete evaluation.json and run `preftune eval`."
        ) from error
    try:
        write_atomically(out, html)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Name another file with --out.") from None


@cache
def _templates() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def _as_text(value: Any) -> Any:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value

"""`preftune report`: one page about a run, or about several."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import jinja2

from preftune.core.errors import InputError, first_line
from preftune.core.job_folders import AntislopFolder, JobFolder, RoundsFolder
from preftune.core.new_output import followed
from preftune.core.paths import write_atomically
from preftune.core.run_folder import RunFolder
from preftune.core.sweep_folder import SweepFolder
from preftune.evaluation.history import REPORT
from preftune.evaluation.report import write_report
from preftune.evaluation.stored_run import StoredRun


def report(runs: Sequence[Path], out: Path | None) -> Path:
    """Write the page about these runs, and return its path."""
    if not runs:
        raise InputError("No run was given. Name the --out of a run, or several to compare.")
    for job in (RoundsFolder(runs[0].expanduser()), AntislopFolder(runs[0].expanduser())):
        if len(runs) == 1 and job.has_record:
            return _of_job(job, out)
    sweeps = [SweepFolder(run.expanduser()) for run in runs]
    paths = [path for one in sweeps for path in (one.runs() if one.has_record else [one.path])]
    if not paths:
        raise InputError(f"No run of {runs[0]} has begun. Repeat the sweep's command with --resume.")
    is_one_sweep = len(runs) == 1 and sweeps[0].has_record
    stored = [StoredRun.of(RunFolder(path), path.name if is_one_sweep else None) for path in paths]
    out = (out or (runs[0] / REPORT if len(runs) == 1 else Path("comparison.html"))).expanduser()
    try:
        write_report(stored, _target(out))
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Name another file with --out.") from None
    except (LookupError, TypeError, ValueError, AttributeError, jinja2.UndefinedError) as error:
        raise InputError(
            f"A file in {' or '.join(map(str, runs))} is not as preftune wrote it ({type(error).__name__}: "
            f"{first_line(error)}). Restore it, or delete evaluation.json and run `preftune eval`."
        ) from error
    return out


def _of_job(folder: JobFolder, out: Path | None) -> Path:
    """Return the report that a job has already written, copied to `out` if that is given."""
    page = folder.path / REPORT
    if not page.exists():
        raise InputError(f"{folder.path} has no report yet. Repeat its command with --resume.")
    if out is None:
        return page
    try:
        write_atomically(_target(out), page.read_text(encoding="utf-8"))
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Name another file with --out.") from None
    return out.expanduser()


def _target(out: Path) -> Path:
    """Return the file to write, and raise `InputError` if it exists and is not an earlier report."""
    target = followed(out)
    if target.is_dir():
        raise InputError(f"{out} is a folder. Name a file with --out, such as {out / REPORT}.")
    if os.path.lexists(target) and not (target.is_file() and _is_report(target)):
        raise InputError(f"{out} exists and is no report of preftune's. Name a new file with --out.")
    return target


def _is_report(file: Path) -> bool:
    with file.open("rb") as opened:
        start = opened.read(2**16)
    return not start or (start.lstrip().startswith(b"<!doctype html>") and " · preftune</title>".encode() in start)

"""A sweep's folder on disk: its runs, and `sweep.json`, which lists them best first."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from preftune.core.console import log
from preftune.core.errors import InputError
from preftune.core.paths import write_atomically
from preftune.core.run_folder import OutFolder, read_versioned

FORMAT_VERSION = 1


class SweepFolder(OutFolder):
    """The output folder of `preftune sweep`."""

    kind, record_name = "sweep", "sweep.json"

    def write(self, content: dict[str, Any]) -> dict[str, Any]:
        """Write `sweep.json` with the format version added, and return what was written."""
        content = {"version": FORMAT_VERSION} | content
        write_atomically(self._record_file, json.dumps(content, indent=2) + "\n")
        return content

    def read(self) -> dict[str, Any]:
        """Read and return `sweep.json`, or raise `InputError` if it is damaged."""
        remedy = "Repeat the sweep's command with --resume, which writes it again."
        content = read_versioned(self._record_file, FORMAT_VERSION, remedy)
        runs = content.get("runs")
        if not (runs and isinstance(runs, list) and all(isinstance(one, dict) and "name" in one for one in runs)):
            raise InputError(f"{self._record_file} is damaged. {remedy}")
        return content

    def runs(self) -> list[Path]:
        """Return the folders of the runs that have begun, best first.

        They are found by name, since the sweep may have moved.
        """
        paths = [self.path / Path(str(run["name"])).name for run in self.read()["runs"]]
        return [path for path in paths if (path / "config.yaml").exists()]


def best_run(path: Path) -> Path:
    """Return a sweep's best run, or `path` if it is not a sweep."""
    sweep = SweepFolder(path.expanduser())
    if not sweep.has_record:
        return sweep.path
    if not (sweep.read().get("measure") and (runs := sweep.runs())):
        raise InputError(f"{path} has no ranking yet. Finish the sweep with --resume, or name one of its runs.")
    log.info(f"Taking the first run of the sweep, {runs[0]}.")
    return runs[0]

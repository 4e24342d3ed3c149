"""The folders of `preftune rounds` and `preftune antislop`: a journal of answers, ordinary runs, and the result."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Any

from preftune.core.errors import InputError
from preftune.core.paths import write_atomically
from preftune.core.run_folder import SAMPLES, OutFolder, RunFolder, read_versioned

FORMAT_VERSION = 1


class JobFolder(OutFolder):
    """The output folder of a job, which is a command that samples data and then trains one or more runs on it."""

    first_rows: Path  # the first run's training data. Until it exists, the settings may still change

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.model = path / "model"
        self.journal = path / "journal.jsonl"
        self.start = path / "start"  # a starting model that was passed from Python

    def record(self) -> dict[str, Any]:
        """Read and return the job's record, or an empty dict if there is none yet."""
        if not self.has_record:
            return {}
        remedy = "Restore it from a copy, or start again with another --out."
        record = read_versioned(self._record_file, FORMAT_VERSION, remedy)
        if not isinstance(record.get("identity"), dict):
            raise InputError(f"{self._record_file} is damaged. {remedy}")
        return record

    def update_record(self, **entries: Any) -> dict[str, Any]:
        """Merge `entries` into the job's record, write it, and return it."""
        record = self.record() | {"version": FORMAT_VERSION} | entries
        write_atomically(self._record_file, json.dumps(record, indent=2) + "\n")
        return record

    def take_model(self, run: RunFolder) -> None:
        """Copy a run's model to `model/`, by way of a draft so that a partial copy never appears there."""
        draft = self.path / ".model.partial"
        shutil.rmtree(draft, ignore_errors=True)
        shutil.copytree(run.model, draft)
        shutil.rmtree(self.model, ignore_errors=True)
        draft.rename(self.model)


class RoundsFolder(JobFolder):
    """The output folder of `preftune rounds`, with one run folder for each round."""

    kind, record_name = "job of rounds", "rounds.json"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.first_rows = self.run(1).path / SAMPLES

    def run(self, number: int) -> RunFolder:
        """Return the run folder of round `number`, counted from 1."""
        return RunFolder(self.path / f"round-{number}")

    def write_lines(self, lines: list[dict[str, Any]]) -> None:
        """Replace `rounds.jsonl` with these lines, adding the format version to each."""
        versioned = (json.dumps({"version": FORMAT_VERSION} | line) + "\n" for line in lines)
        write_atomically(self.path / "rounds.jsonl", versioned)


class AntislopFolder(JobFolder):
    """The output folder of `preftune antislop`, with its patterns, its training rows and one run."""

    kind, record_name = "job of antislop", "antislop.json"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.first_rows = path / "rows.jsonl"
        self.run = RunFolder(path / "run")

    def write_patterns(self, patterns: list[dict[str, Any]]) -> None:
        """Write `patterns.json`."""
        content = {"version": FORMAT_VERSION, "patterns": patterns}
        write_atomically(self.path / "patterns.json", json.dumps(content, indent=2, ensure_ascii=False) + "\n")

"""A run folder on disk: its record, its metrics and its lock."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from preftune.core.errors import InputError, RunError
from preftune.core.paths import write_atomically
from preftune.core.record import record_damage

FORMAT_VERSION = 1
SAMPLES = "samples.jsonl"  # a log of judged answers. In a round it is the training data, written before the run
_LOCK = ".lock"


def read_versioned(path: Path, newest: int, remedy: str) -> dict[str, Any]:
    """Read a JSON object whose format version is at most `newest`. `remedy` ends the error for a damaged file."""
    try:
        content = json.loads(path.read_bytes())
        version = int(content["version"])
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged. {remedy}") from None
    if version > newest:
        raise InputError(f"{path} has format version {version}. Upgrade preftune to read it.")
    return dict(content)


def _metrics_line(text: bytes) -> dict[str, Any]:
    line = json.loads(text)
    if not (isinstance(line, dict) and "step" in line and isinstance(line.get("split"), str)):
        raise ValueError("no step or split")
    if not all(isinstance(value, int | float) for key, value in line.items() if key != "split"):
        raise ValueError("not a number")
    return line


@dataclass(frozen=True)
class Run:
    """A training run, whose properties are read from its folder at each access."""

    path: Path

    @property
    def model_path(self) -> Path:
        """Return the folder of the result: a Hugging Face model with its tokenizer, or a PEFT adapter."""
        return self.path / "model"

    @property
    def status(self) -> str:
        """Return `finished`, `stopped` (by the time limit or a signal), `failed`, or `running` (also if killed)."""
        return str(RunFolder(self.path).record()["status"])

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """Return the lines of `metrics.jsonl`, as dicts."""
        return RunFolder(self.path).metrics()


@contextmanager
def explained_write(file: Path) -> Iterator[None]:
    """Turn an `OSError` into a `RunError` that names `file` and says how to resume.

    Resuming drops a partly written line.
    """
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write {file}: {error.strerror}. Make room and add --resume, which goes on from the newest "
            "checkpoint."
        ) from error


class OutFolder:
    """The `--out` folder of a command that can be resumed. A JSON record in it marks it as preftune's."""

    kind: str
    record_name: str
    may_hold: tuple[str, ...] = ()  # prefixes of file names that may be there before the record is

    def __init__(self, path: Path) -> None:
        self.path = path
        self.served = path / "served"  # the weights that a server is asked to load
        self._record_file = path / self.record_name
        self._lock = FileLock(path / _LOCK)

    @property
    def has_record(self) -> bool:
        """Return whether the folder's record file exists."""
        return self._record_file.exists()

    def check_usable(self, resume: bool) -> None:
        """Raise `InputError` if the folder is not writable, holds foreign files, or has a record and `resume` is
        off.
        """
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"out: cannot write under {nearest}. Name a folder that you can write to.")
        if self.has_record and not resume:
            raise InputError(
                f"{self.path} already holds a {self.kind}. Add --resume to go on with it, or name another --out."
            )
        ours = (_LOCK, f".{self._record_file.name}.", *self.may_hold)
        if not self.has_record and any(not path.name.startswith(ours) for path in self.path.glob("*")):
            raise InputError(
                f"{self.path} is not empty and holds no {self.kind}. Name a new or empty folder with --out."
            )

    def lock(self) -> None:
        """Create and lock the folder, or raise `InputError`. The system releases the lock however the process ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(timeout=0)
        except Timeout:
            raise InputError(
                f"Another {self.kind} is using {self.path}. Wait for it, stop it, or name another --out."
            ) from None
        except OSError as error:
            raise InputError(f"out: cannot use {self.path}: {error.strerror}. Name another folder.") from None

    def unlock(self) -> None:
        """Release the folder's lock."""
        self._lock.release()


class RunFolder(OutFolder):
    """The output folder of one training run: its record, config, metrics, samples, checkpoints and model."""

    kind, record_name = "run", "run.json"
    may_hold = SAMPLES, f".{SAMPLES}."

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.config_file = path / "config.yaml"
        self.checkpoints = path / "checkpoints"
        self.model = path / "model"
        self.exact_model = path / "exact"  # an fp32 copy, if `model` is rounded and another run continues from it
        self.base_files = path / "base"  # the starting model's config and tokenizer, for exports
        self._metrics_file = path / "metrics.jsonl"

    @property
    def holds_run(self) -> bool:
        """Return whether the folder has a `run.json`."""
        return self.has_record

    @property
    def model_to_continue(self) -> Path:
        """Return the model that a following run should start from: the fp32 copy if there is one."""
        return self.exact_model if self.exact_model.is_dir() else self.model

    def command(self, name: str) -> str:
        """Return the named preftune command for this run, for use in a message. It can be pasted into a shell."""
        return f"`preftune {name} {shlex.quote(str(self.path))}`"

    def record(self) -> dict[str, Any]:
        """Read and return `run.json`, or raise `InputError` if it is missing or damaged."""
        if not self.holds_run and (self.path / "rounds.json").exists():
            raise InputError(f"{self.path} holds rounds. Name one of its runs, such as round-1, or its model folder.")
        if not self.holds_run and (self.path / "antislop.json").exists():
            raise InputError(f"{self.path} holds a job of antislop. Name {self.path / 'run'}, or its model folder.")
        if not self.holds_run:
            raise InputError(f"{self.path} is not a run folder: it has no run.json. Name the --out of a run.")
        remedy = "Restore it from a copy, or start a new run with another --out."
        record = read_versioned(self._record_file, FORMAT_VERSION, remedy)
        if damage := record_damage(record):
            raise InputError(f"{self._record_file} is damaged: {damage}. {remedy}")
        return record

    def record_if_any(self) -> dict[str, Any] | None:
        """Return the content of `run.json`, or None if there is no such file."""
        return self.record() if self.holds_run else None

    def update_record(self, **entries: Any) -> None:
        """Merge `entries` into `run.json`, creating it if needed."""
        record = self.record() if self.holds_run else {"version": FORMAT_VERSION}
        write_atomically(self._record_file, json.dumps(record | entries, indent=2) + "\n")

    def metrics(self) -> list[dict[str, Any]]:
        """Return the lines of `metrics.jsonl`, without a last one that is still being written or was cut by a crash."""
        text = self._metrics_file.read_bytes() if self._metrics_file.exists() else b""
        lines = []
        for number, line in enumerate(text.split(b"\n")[:-1], 1):
            try:
                lines.append(_metrics_line(line))
            except ValueError:
                raise InputError(f"{self._metrics_file}, line {number} is damaged. Delete that line.") from None
        return lines

    def add_metrics(self, line: Mapping[str, Any]) -> None:
        """Append one line to `metrics.jsonl`."""
        with explained_write(self._metrics_file), self._metrics_file.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")

    def add_samples(self, lines: Iterable[str]) -> None:
        """Append lines, each ending in a newline, to `samples.jsonl`."""
        path = self.path / SAMPLES
        with explained_write(path), path.open("a", encoding="utf-8", newline="\n") as file:
            file.writelines(lines)

    def keep_samples(self, last_step: int) -> None:
        """Delete the samples after `last_step`, which a resumed run will write again."""
        if (self.path / SAMPLES).exists():
            write_atomically(self.path / SAMPLES, (line for step, line in self._samples() if step <= last_step))

    def last_samples(self) -> list[dict[str, Any]]:
        """Return the rows of `samples.jsonl` that belong to the last logged step."""
        last: list[str] = []
        for _, lines in groupby(self._samples(), key=lambda found: found[0]):
            last = [line for _, line in lines]
        try:
            return list(map(json.loads, last))
        except ValueError:
            raise InputError(f"The end of {self.path / SAMPLES} is damaged. Delete its last step's lines.") from None

    def _samples(self) -> Iterator[tuple[int, str]]:
        """Yield the step and text of each complete line of `samples.jsonl`."""
        with suppress(FileNotFoundError), (self.path / SAMPLES).open(encoding="utf-8", newline="\n") as file:
            for line in file:
                if (step := re.match(r'\{"step": (\d+)', line)) and line.endswith("\n"):
                    yield int(step[1]), line

    def sync_metrics(self) -> None:
        """Flush `metrics.jsonl` to disk."""
        with self._metrics_file.open("a") as file:
            os.fsync(file.fileno())

    def keep_metrics(self, last_step: int, validated: bool) -> None:
        """Delete the metrics after `last_step`, which a resumed run will write again.

        The validation line of `last_step` itself is kept only if `validated` is true.
        """
        last = {"train": last_step, "val": last_step if validated else last_step - 1}
        kept = (line for line in self.metrics() if line["step"] <= last.get(line["split"], -1))
        write_atomically(self._metrics_file, "".join(json.dumps(line) + "\n" for line in kept))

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
SAMPLES = "samples.jsonl"  # a log of judged answers. In a round, what it trains on, which is there before it begins
_LOCK = ".lock"


def read_versioned(path: Path, newest: int, remedy: str) -> dict[str, Any]:
    """A JSON object of version `newest` or older. `remedy` is what to do about a damaged one."""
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
    """A run, as its folder has it now."""

    path: Path

    @property
    def model_path(self) -> Path:
        """A Hugging Face model with its tokenizer, or a PEFT adapter."""
        return self.path / "model"

    @property
    def status(self) -> str:
        """`finished`, `stopped` (by the clock or a signal), `failed`, or `running` (or killed)."""
        return str(RunFolder(self.path).record()["status"])

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl`."""
        return RunFolder(self.path).metrics()


@contextmanager
def explained_write(file: Path) -> Iterator[None]:
    """Name a run's file that cannot be written, and the way on. Resuming drops a line that was cut short."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write {file}: {error.strerror}. Make room and add --resume, which goes on from the newest "
            "checkpoint."
        ) from error


class OutFolder:
    """The `--out` of a command that can be resumed. Its record marks it as ours."""

    kind: str
    record_name: str
    may_hold: tuple[str, ...] = ()  # beginnings of names that do not make it someone else's folder

    def __init__(self, path: Path) -> None:
        self.path = path
        self.served = path / "served"  # the weights that a server is asked to load
        self._record_file = path / self.record_name
        self._lock = FileLock(path / _LOCK)

    @property
    def has_record(self) -> bool:
        return self._record_file.exists()

    def check_usable(self, resume: bool) -> None:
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
        """The system lets go of it when the process ends, however it ends."""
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
        self._lock.release()


class RunFolder(OutFolder):
    kind, record_name = "run", "run.json"
    may_hold = SAMPLES, f".{SAMPLES}."

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.config_file = path / "config.yaml"
        self.checkpoints = path / "checkpoints"
        self.model = path / "model"
        self.exact_model = path / "exact"  # in fp32, where `model` is rounded and another run goes on from this one
        self.base_files = path / "base"  # the starting model's config and tokenizer, for exports
        self._metrics_file = path / "metrics.jsonl"

    @property
    def holds_run(self) -> bool:
        return self.has_record

    @property
    def model_to_continue(self) -> Path:
        return self.exact_model if self.exact_model.is_dir() else self.model

    def command(self, name: str) -> str:
        """A command on this run, for a message. It can be pasted into a shell."""
        return f"`preftune {name} {shlex.quote(str(self.path))}`"

    def record(self) -> dict[str, Any]:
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
        return self.record() if self.holds_run else None

    def update_record(self, **entries: Any) -> None:
        record = self.record() if self.holds_run else {"version": FORMAT_VERSION}
        write_atomically(self._record_file, json.dumps(record | entries, indent=2) + "\n")

    def metrics(self) -> list[dict[str, Any]]:
        """Without a last line that is still being written, or that a crash cut short."""
        text = self._metrics_file.read_bytes() if self._metrics_file.exists() else b""
        lines = []
        for number, line in enumerate(text.split(b"\n")[:-1], 1):
            try:
                lines.append(_metrics_line(line))
            except ValueError:
                raise InputError(f"{self._metrics_file}, line {number} is damaged. Delete that line.") from None
        return lines

    def add_metrics(self, line: Mapping[str, Any]) -> None:
        with explained_write(self._metrics_file), self._metrics_file.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")

    def add_samples(self, lines: Iterable[str]) -> None:
        path = self.path / SAMPLES
        with explained_write(path), path.open("a", encoding="utf-8", newline="\n") as file:
            file.writelines(lines)

    def keep_samples(self, last_step: int) -> None:
        """Drop the rows that a resumed run will write again."""
        if (self.path / SAMPLES).exists():
            write_atomically(self.path / SAMPLES, (line for step, line in self._samples() if step <= last_step))

    def last_samples(self) -> list[dict[str, Any]]:
        last: list[str] = []
        for _, lines in groupby(self._samples(), key=lambda found: found[0]):
            last = [line for _, line in lines]
        try:
            return list(map(json.loads, last))
        except ValueError:
            raise InputError(f"The end of {self.path / SAMPLES} is damaged. Delete its last step's lines.") from None

    def _samples(self) -> Iterator[tuple[int, str]]:
        """Each whole line, with its step."""
        with suppress(FileNotFoundError), (self.path / SAMPLES).open(encoding="utf-8", newline="\n") as file:
            for line in file:
                if (step := re.match(r'\{"step": (\d+)', line)) and line.endswith("\n"):
                    yield int(step[1]), line

    def sync_metrics(self) -> None:
        with self._metrics_file.open("a") as file:
            os.fsync(file.fileno())

    def keep_metrics(self, last_step: int, validated: bool) -> None:
        """Drop the lines that a resumed run will write again. `validated` is about the last step."""
        last = {"train": last_step, "val": last_step if validated else last_step - 1}
        kept = (line for line in self.metrics() if line["step"] <= last.get(line["split"], -1))
        write_atomically(self._metrics_file, "".join(json.dumps(line) + "\n" for line in kept))

"""A run folder as `export`, `eval`, `sweep` and `report` see it: its weights, and all evidence on each.

Evidence is only ever added. `evaluation.json` is the run's own verdict, and `evaluations/` holds the rest. Each file
names the weights that it is about by their fingerprints, so it never passes for evidence on other weights.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import xxhash

from preftune.core.console import log
from preftune.core.errors import InputError
from preftune.core.job_folders import RoundsFolder
from preftune.core.paths import file_digest
from preftune.core.run_folder import RunFolder, read_versioned
from preftune.core.sweep_folder import SweepFolder, best_run
from preftune.evaluation.health import training_findings
from preftune.evaluation.history import EVALUATION, FORMAT_VERSION, OTHER_EVALUATIONS, REPORT, History, store, stored
from preftune.evaluation.verdict import HARMFUL, VERDICTS, Verdict


@dataclass(frozen=True)
class Evaluation:
    """The stored result of comparing some of a run's weights with its starting model."""

    verdict: Verdict
    evidence: dict[str, Any] = field(default_factory=dict)  # what the report shows, as JSON values
    # Their fingerprints, as a model folder and as a checkpoint. Earlier releases kept none.
    weights: tuple[str, ...] = ()
    file: str = EVALUATION  # within the run folder

    @property
    def report(self) -> str:
        """Return the file name of this evaluation's HTML report."""
        return REPORT if self.file == EVALUATION else str(Path(self.file).with_suffix(".html"))

    def to_json(self) -> dict[str, Any]:
        """Return the evaluation as it is stored."""
        return self.evidence | {"weights": list(self.weights), "result": self.verdict.to_json()}


def _digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def weights_fingerprint(model: Path) -> str:
    """Return a hash of the weights in a model folder."""
    return _digest(sorted(file_digest(path) for path in model.glob("*.safetensors")))


@dataclass
class StoredRun:
    """Reads a run's folder: its weights, and every evaluation of them. It never imports or runs anything there."""

    folder: RunFolder
    name: str
    chosen_among: tuple[int, str] = (1, "runs")  # how many runs or rounds it was picked from, and which of the two
    shown: Evaluation | None = None  # what `evaluation` is, if not the run's own

    @classmethod
    def of(cls, folder: RunFolder, name: str | None = None) -> Self:
        """Open a run's folder, under `name` or else its path."""
        return cls(folder, name or str(folder.path))

    @classmethod
    def open(cls, path: Path, takes_rounds: bool = False) -> Self:
        """Open a run, or the best run of a sweep or, with `takes_rounds`, of a job of rounds."""
        sweep, rounds = SweepFolder(path.expanduser()), RoundsFolder(path.expanduser())
        if takes_rounds and (best := rounds.record().get("best")):
            log.info(f"Taking the best round, {rounds.run(best).path}.")
            return cls(rounds.run(best), str(path), (len(rounds.record().get("rounds", [])) - 1, "rounds"))
        folder = RunFolder(best_run(path))
        among = sum("score" in run for run in sweep.read()["runs"]) if sweep.has_record else 1
        return cls(folder, str(path), (among, "runs"))

    @cached_property
    def history(self) -> History:
        """Return the run's record, settings and metrics."""
        return History.read(self.folder)

    @property
    def final_step(self) -> int:
        """Return the step of the weights in `model/`."""
        record = self.folder.record()
        return int(record.get("model_step", record["step"]))

    @cached_property
    def final_weights(self) -> tuple[str, ...]:
        """Return the fingerprints of `model/` and of the checkpoint of the same step, if there is one."""
        digests = sorted(filter(None, self.folder.record().get("model_files", {}).values()))
        model = _digest(digests) if digests else weights_fingerprint(self.folder.model)
        return model, *self.checkpoint_weights(self.final_step)

    def checkpoint_weights(self, step: int) -> tuple[str, ...]:
        """Return the fingerprint of that step's checkpoint, or nothing if there is none."""
        with suppress(InputError, KeyError):  # whoever loads a damaged checkpoint is told so
            manifest = self.folder.checkpoints / f"step-{step}" / "checkpoint.json"
            return (_digest(read_versioned(manifest, FORMAT_VERSION, "")["files"]),)
        return ()

    @cached_property
    def evaluation(self) -> Evaluation:
        """Return the run's own evaluation or, until it has one, one that is made from its training metrics."""
        if found := self.shown or self._read(EVALUATION):
            return found
        record = self.history.record
        why_not = f"The run has not finished: it is at step {self.history.step} of {record['steps']}."
        if record["status"] == "finished":
            why_not = f"It has not been evaluated: run {self.folder.command('eval')}."
        elif record.get("model_step") == record["steps"]:
            why_not = "The run was stopped before its verdict. Repeat its command with --resume."
        notes = [f"It failed: {record['error']}"] if record.get("error") else []
        return Evaluation(Verdict.decide({}, training_findings(self.history), notes=notes, why_not=why_not))

    @property
    def verdict(self) -> Verdict:
        """Return the run's verdict, corrected for having been chosen among several runs if it was."""
        return self.evaluation.verdict.as_one_of(*self.chosen_among)

    @property
    def worst_verdict(self) -> Verdict:
        """Return the run's verdict, or that of another evaluation of its final weights that found more harm."""
        has_others = (self.folder.path / OTHER_EVALUATIONS).is_dir()
        harmful = [one.verdict for one in self.evaluations() if one.verdict.outcome in HARMFUL] if has_others else []
        return max([self.verdict, *harmful], key=lambda verdict: VERDICTS.index(verdict.outcome))

    def verdicts(self, evaluations: Sequence[Evaluation]) -> list[Verdict]:
        """Return their verdicts. The run's own allows for the run's being chosen among others."""
        return [self.verdict if one.file == EVALUATION else one.verdict for one in evaluations]

    def showing(self, evaluation: Evaluation) -> Self:
        """Return the same run with this evaluation in place of its own."""
        return replace(self, shown=evaluation)

    def evaluations(self, weights: Collection[str] | None = None) -> list[Evaluation]:
        """Return every evaluation of these weights, or else of the final ones. The run's own comes first."""
        weights = self.final_weights if weights is None else weights
        return [one for one in self._all() if not set(one.weights or self.final_weights).isdisjoint(weights)]

    def add(self, evaluation: Evaluation, weights: Sequence[str] | None = None, as_own: bool = False) -> Evaluation:
        """Store an evaluation of these weights, or else of the final ones, and return it as stored.

        With `as_own` it becomes the run's verdict, and the one before it is kept in `evaluations/`.
        """
        evaluation = replace(evaluation, weights=tuple(weights or self.final_weights))
        if not as_own:
            return self._store_beside(evaluation)
        if (own := self._read(EVALUATION)) and _digest(own.to_json()) != _digest(evaluation.to_json()):
            self._set_aside(own)
        store(self.folder, EVALUATION, evaluation.to_json())
        vars(self).pop("evaluation", None)
        return replace(evaluation, file=EVALUATION)

    def reopen(self) -> None:
        """Prepare for more training: mark which weights each evaluation is about, and set the verdict aside."""
        for one in self._all():
            if one.file == EVALUATION:
                self._set_aside(one)
                (self.folder.path / EVALUATION).unlink()
            elif not one.weights:
                store(self.folder, one.file, replace(one, weights=self.final_weights).to_json())
        (self.folder.path / REPORT).unlink(missing_ok=True)
        if self.folder.model.is_dir():
            self.folder.update_record(model_step=self.final_step)

    def _set_aside(self, own: Evaluation) -> None:
        """Keep the run's own evaluation and its report among the others."""
        kept = self._store_beside(replace(own, weights=own.weights or self.final_weights))
        with suppress(FileNotFoundError):
            (self.folder.path / REPORT).rename(self.folder.path / kept.report)

    def _store_beside(self, evaluation: Evaluation) -> Evaluation:
        """Name the file by its content, so that it can replace nothing but itself."""
        content = evaluation.to_json()
        (self.folder.path / OTHER_EVALUATIONS).mkdir(exist_ok=True)
        store(self.folder, file := f"{OTHER_EVALUATIONS}/{_digest(content)[:12]}.json", content)
        return replace(evaluation, file=file)

    def _all(self) -> list[Evaluation]:
        """Return the run's own evaluation, and then the others from the oldest on."""
        others = sorted((self.folder.path / OTHER_EVALUATIONS).glob("*.json"), key=lambda path: path.stat().st_mtime)
        return list(filter(None, map(self._read, [EVALUATION, *(f"{OTHER_EVALUATIONS}/{one.name}" for one in others)])))

    def _read(self, file: str) -> Evaluation | None:
        if not (content := stored(self.folder, file)):
            return None
        try:
            verdict = Verdict.from_json(content["result"])
        except (LookupError, TypeError, AttributeError):
            raise InputError(
                f"{self.folder.path / file} is not as preftune wrote it. Restore it, or delete it and run "
                f"{self.folder.command('eval')}."
            ) from None
        evidence = {key: value for key, value in content.items() if key not in ("version", "weights", "result")}
        return Evaluation(verdict, evidence, tuple(content.get("weights", ())), file)


def on_common_data(runs: Sequence[StoredRun]) -> list[StoredRun]:
    """Return the runs with their own evaluations or, if the data differs, the newest on data that all share."""
    own = {run.evaluation.evidence.get("data_fingerprint") for run in runs} - {None}
    if len(own) < 2:
        return list(runs)
    by_data = [
        {one.evidence.get("data_fingerprint"): one for one in [*run.evaluations(), run.evaluation]} for run in runs
    ]
    common = [data for data in by_data[0] if data and all(data in found for found in by_data)]
    return [run.showing(found[common[-1]]) if common else run for run, found in zip(runs, by_data, strict=True)]

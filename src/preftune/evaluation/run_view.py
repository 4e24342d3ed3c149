"""A run folder's history with its evaluation, finished or not."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from preftune.core.run_folder import RunFolder
from preftune.evaluation.health import training_findings
from preftune.evaluation.history import EVALUATION, OTHER_EVALUATIONS, History, stored
from preftune.evaluation.verdict import HARMFUL, conclude


@dataclass
class RunView:
    name: str
    history: History
    evaluation: dict[str, Any]

    @classmethod
    def read(cls, folder: RunFolder, name: str | None = None, file: str = EVALUATION) -> Self:
        history, evaluation = History.read(folder), stored(folder, file)
        record = history.record
        if not evaluation:
            why_not = f"The run has not finished: it is at step {history.step} of {record['steps']}."
            if record["status"] == "finished":
                why_not = f"It has not been evaluated: run {folder.command('eval')}."
            notes = [f"It failed: {record['error']}"] if record.get("error") else []
            evaluation = {"result": conclude({}, training_findings(history), notes, why_not)}
        return cls(name or str(folder.path), history, evaluation)

    @property
    def result(self) -> dict[str, Any]:
        return dict(self.evaluation["result"])

    @property
    def is_flawed(self) -> bool:
        """Whether it did harm, or a health check withheld `better`."""
        return bool(self.result["verdict"] in HARMFUL or self.result["summary"][0].startswith("unclear"))


def comparable_evaluations(folders: Sequence[RunFolder]) -> list[str]:
    """The runs' own evaluations or, where those are on different data, the newest on data that all have met."""
    by_data: list[dict[str | None, str]] = []
    for folder in folders:
        others = sorted((folder.path / OTHER_EVALUATIONS).glob("*.json"), key=lambda path: path.stat().st_mtime)
        names = [*(f"{OTHER_EVALUATIONS}/{path.name}" for path in others), EVALUATION]
        by_data.append({stored(folder, name).get("data_fingerprint"): name for name in names})
    common = [data for data in by_data[0] if data and all(data in found for found in by_data)]
    own = {data for found in by_data for data, name in found.items() if data and name == EVALUATION}
    return [found[common[-1]] if common and len(own) > 1 else EVALUATION for found in by_data]

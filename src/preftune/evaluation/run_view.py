"""A run folder's history with its newest evaluation, finished or not."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

from preftune.core.run_folder import RunFolder
from preftune.evaluation.health import training_findings
from preftune.evaluation.history import EVALUATION, History, stored
from preftune.evaluation.verdict import conclude


@dataclass
class RunView:
    name: str
    history: History
    evaluation: dict[str, Any]

    @classmethod
    def read(cls, folder: RunFolder, name: str | None = None) -> Self:
        history, evaluation = History.read(folder), stored(folder, EVALUATION)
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
        return bool(self.result["verdict"] == "worse" or self.result["summary"][0].startswith("unclear"))

"""Rank a sweep's runs, and write its record and its report."""

from __future__ import annotations

from typing import Any

from preftune.core.run_folder import RunFolder
from preftune.core.sweep_folder import SweepFolder
from preftune.evaluation.history import REPORT
from preftune.evaluation.ranking import rank, ranking_lines
from preftune.evaluation.report import write_report
from preftune.evaluation.stored_run import StoredRun
from preftune.sweeps.configs import Runs


def write_ranking(sweep: SweepFolder, runs: Runs) -> tuple[dict[str, Any], list[str]]:
    """Write sweep.json and the report, and return that content and the ranking as lines."""
    folders = [RunFolder(sweep.path / point.name) for point, _ in runs]
    begun = [StoredRun.of(folder, folder.path.name) for folder in folders if folder.config_file.exists()]
    ranking = rank(begun)
    results = {
        place.run.name: {
            "status": place.run.history.record["status"],
            "verdict": place.run.worst_verdict.outcome,
            **place.score,
            "ties_with_first": place.tied,
        }
        for place in ranking.places
    }
    settings = {point.name: point.settings for point, _ in runs}
    listed = [
        {"name": name, "path": str(sweep.path / name), "settings": settings[name]}
        | results.get(name, {"status": "waiting"})
        for name in dict.fromkeys([*results, *settings])
    ]
    content = sweep.write({"measure": ranking.measure, "summary": ranking.summary, "runs": listed})
    if begun:
        write_report(begun, sweep.path / REPORT)
    waiting = len(runs) - len(begun)
    return content, ranking_lines(ranking) + (
        [f"{waiting} of {len(runs)} runs have not begun."] if bool(waiting) else []
    )

"""A sweep from start to finish. Each run is an ordinary one: the caches are what they share."""

from __future__ import annotations

import copy
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from preftune.commands.train.program import run_training
from preftune.config import Config
from preftune.core import world
from preftune.core.console import log
from preftune.core.errors import RunError
from preftune.core.run_folder import RunFolder
from preftune.core.sweep_folder import SweepFolder
from preftune.evaluation.history import REPORT
from preftune.folders.lifecycle import claimed
from preftune.models.device import choose_device, free_memory
from preftune.parallel.job import process_group
from preftune.setup.arguments import InMemory
from preftune.sweeps.checking import check_runs
from preftune.sweeps.configs import Runs, as_begun, first_data_section, in_sweep
from preftune.sweeps.grid import Point
from preftune.sweeps.results import write_ranking
from preftune.training.divergence import NotFinite
from preftune.training.stopping import Interruption


def run_sweep(runs: Runs, objects: InMemory, resume: bool, started: float) -> tuple[dict[str, Any], list[str]]:
    """Train each run in turn, and return the content of sweep.json and the ranking as lines."""
    first, configs = runs[0][1], [config for _, config in runs]
    folder = SweepFolder(Path(str(first.out)).expanduser().absolute())
    runs = [(point, in_sweep(config, folder.path / point.name, configs)) for point, config in runs]
    listed: dict[str, Any] = {key: list(rows) for key, rows in vars(objects).items() if isinstance(rows, Iterator)}
    objects = replace(objects, **listed)
    interruption = Interruption.of(first.train, started)
    with process_group(choose_device(first.model.device)), ExitStack() as cleanup:
        world.on_main(lambda: folder.check_usable(resume))
        if (stored := world.on_main(partial(first_data_section, folder))) is not None:
            runs = [(point, as_begun(point, config, stored)) for point, config in runs]
        check_runs(runs, objects)
        cleanup.enter_context(claimed(folder, resume, interruption))
        outcome = world.on_main(partial(write_ranking, folder, runs))
        for number, (point, config) in enumerate(runs, 1):
            if reason := interruption.reason():
                log.info(f"The sweep stopped before run {number} of {len(runs)}: {reason}. Add --resume to go on.")
                break
            log.info(f"Run {number} of {len(runs)}: {' '.join(point.overrides)}")
            interruption.started = started if number == 1 else time.monotonic()  # for the run's own timings
            stopped = _train(point, config, objects, interruption)
            outcome = world.on_main(partial(write_ranking, folder, runs))
            if stopped:
                break
        if all(run["status"] == "failed" for run in outcome[0]["runs"]):
            raise RunError(f"Every run of the sweep failed. {folder.path / REPORT} has each one's error.")
    log.info(f"Report: {folder.path / REPORT}")
    return outcome


def _train(point: Point, config: Config, objects: InMemory, interruption: Interruption) -> bool:
    """Train one run of the sweep, and return whether the clock or a signal stopped it.

    A run that fails because of its settings does not end the sweep.
    """
    free_memory()
    own = replace(objects, model=copy.deepcopy(objects.model))  # a loaded model is tuned in place
    folder = RunFolder(Path(str(config.out)))
    try:
        with point.blamed():
            run_training(config, own, True, interruption)
    except RunError as error:
        # Of several processes, only one may have met any other error.
        if not isinstance(error, NotFinite) and (world.size() > 1 or not folder.holds_run):
            raise
        log.warning(f"This run failed, and the sweep goes on. {error}")
        return False
    return bool(world.on_main(folder.record)["status"] == "stopped")

"""A sweep from start to finish. Each run is an ordinary one: the caches are what they share."""

from __future__ import annotations

import copy
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from preftune.commands.sweep.grid import Point
from preftune.commands.train.session import run_training
from preftune.config import Config, load_config
from preftune.core import world
from preftune.core.console import log
from preftune.core.errors import InputError, RunError
from preftune.core.run_folder import RunFolder
from preftune.core.sweep_folder import SweepFolder
from preftune.core.yaml_text import read_yaml
from preftune.evaluation.history import REPORT
from preftune.evaluation.ranking import rank, ranking_lines
from preftune.evaluation.report import write_report
from preftune.evaluation.stored_run import StoredRun
from preftune.folders.lifecycle import check_unchanged, claimed
from preftune.models.device import choose_device, free_memory
from preftune.objectives.traits import Traits
from preftune.parallel.job import process_group
from preftune.run.fitting import dry_run
from preftune.run.identity import check_same_run, identify
from preftune.run.inputs import Inputs, too_few_held_out
from preftune.sampling.judges.consistency import check_same_judges
from preftune.setup.arguments import InMemory
from preftune.training.divergence import NotFinite
from preftune.training.stopping import Interruption

Runs = Sequence[tuple[Point, Config]]
# What decides a run's result or its verdict, beside its identity.
_DECIDING: dict[str, Any] = {
    "train": {"epochs", "max_steps"},
    "optim": True,
    "model": {"precision"},
    "eval": {"every", "limit", "samples", "sample_tokens", "temperature", "stop", "skills", "checks"},
}


def run_sweep(runs: Runs, objects: InMemory, resume: bool, started: float) -> tuple[dict[str, Any], list[str]]:
    first, configs = runs[0][1], [config for _, config in runs]
    folder = SweepFolder(Path(str(first.out)).expanduser().absolute())
    runs = [(point, _in_sweep(config, folder.path / point.name, configs)) for point, config in runs]
    listed: dict[str, Any] = {key: list(rows) for key, rows in vars(objects).items() if isinstance(rows, Iterator)}
    objects = replace(objects, **listed)
    interruption = Interruption.of(first.train, started)
    with process_group(choose_device(first.model.device)), ExitStack() as cleanup:
        world.on_main(lambda: folder.check_usable(resume))
        if (stored := world.on_main(partial(_first_data_section, folder))) is not None:
            runs = [(point, _as_begun(point, config, stored)) for point, config in runs]
        _check(runs, objects)
        cleanup.enter_context(claimed(folder, resume, interruption))
        outcome = world.on_main(partial(_write, folder, runs))
        for number, (point, config) in enumerate(runs, 1):
            if reason := interruption.reason():
                log.info(f"The sweep stopped before run {number} of {len(runs)}: {reason}. Add --resume to go on.")
                break
            log.info(f"Run {number} of {len(runs)}: {' '.join(point.overrides)}")
            interruption.started = started if number == 1 else time.monotonic()  # for the run's own timings
            stopped = _train(point, config, objects, interruption)
            outcome = world.on_main(partial(_write, folder, runs))
            if stopped:
                break
        if all(run["status"] == "failed" for run in outcome[0]["runs"]):
            raise RunError(f"Every run of the sweep failed. {folder.path / REPORT} has each one's error.")
    log.info(f"Report: {folder.path / REPORT}")
    return outcome


def _in_sweep(config: Config, out: Path, every: Sequence[Config]) -> Config:
    """The holdout, and how it is answered, stay the same where `train.seed` or the `sample` settings vary."""
    same: dict[str, Any] = {"seed": every[0].eval.holdout_seed(every[0].train)}
    if config.eval.temperature is None and len({one.sample.temperature for one in every}) > 1:
        same["temperature"] = 1.0
    if config.eval.sample_tokens is None and len(lengths := {one.sample.max_tokens for one in every}) > 1:
        same["sample_tokens"] = max(lengths)
    held_out = config.eval.model_copy(update=same)
    return config.model_copy(update={"out": str(out), "eval": held_out})


def _first_data_section(sweep: SweepFolder) -> dict[str, Any] | None:
    """Return the stored `data` section of a run that has begun, or None if none has."""
    files = (RunFolder(path).config_file for path in sorted(sweep.path.glob("*")))
    return next((read_yaml(file).get("data") or {} for file in files if file.is_file()), None)


def _as_begun(point: Point, config: Config, stored: dict[str, Any]) -> Config:
    """Return a copy that reads data by the rules that the sweep began with, unless the sweep varies those rules."""
    if "data.version" in point.settings:
        return config
    return config.model_copy(update={"data": config.data.as_stored(stored)})


def _check(runs: Runs, objects: InMemory) -> None:
    """Read every run's inputs before the first trains. This is the one tokenisation."""
    expected, measured = None, None
    for point, config in runs:
        folder = RunFolder(Path(str(config.out)))
        record = world.on_main(folder.record_if_any)
        with point.blamed():
            inputs = dry_run(config, objects, record)
            if record is not None and folder.config_file.exists():
                _check_unchanged(folder, record, inputs)
        if inputs.judged is None:
            raise InputError(
                "A sweep ranks its runs on held-out data, and there is none. Set eval.holdout or eval.data."
            )
        held_out = inputs.judged.corpus.unpaired().fingerprint, None if inputs.test else config.eval.limit
        if held_out != (expected := expected or held_out):
            raise InputError(
                f"{' '.join(point.overrides)} gives other held-out examples than {' '.join(runs[0][0].overrides)}, so "
                "the runs could not be ranked. Keep the tokenizer and the reading of the data the same, and to vary "
                "the training data, set eval.data."
            )
        if Traits.of(inputs.config.objective).distills and not (inputs.online and inputs.online.judges):
            own = inputs.objective.needs.divergence, inputs.teacher and inputs.teacher.fingerprint, inputs.contexts
            if own != (measured := measured or own):
                raise InputError(
                    f"{' '.join(point.overrides)} measures another divergence than {' '.join(runs[0][0].overrides)}, "
                    "so the runs could not be ranked. Rank them by a judge: add --judge, and write the objective as "
                    "a list, as in 'objective=[distill]'."
                )
    if warning := too_few_held_out(inputs):
        log.warning(f"{warning} Until then, the runs cannot be told apart.")
    if inputs.config.reference.mode == "precompute" and not config.reference.cache:
        log.info("With reference.cache=false, each run scores the reference again.")


def _check_unchanged(folder: RunFolder, record: dict[str, Any], inputs: Inputs) -> None:
    """A run alone may go on under another rate or length. In a sweep it would be ranked beside runs that did not."""
    check_same_run(folder, record, identify(inputs))
    configs = load_config(folder.config_file), inputs.config
    then, now = (dict[str, Any](settings=config.model_dump(mode="json", include=_DECIDING)) for config in configs)
    if inputs.judged and (judged_on := StoredRun.of(folder).evaluation.evidence.get("data_fingerprint")):
        then, now = then | {"held_out": judged_on}, now | {"held_out": inputs.judged.corpus.fingerprint}
    for one in (then, now):  # a check that is added is a change too
        one["settings"]["eval"]["check names"] = " ".join(sorted(one["settings"]["eval"]["checks"]))
    check_unchanged(folder, then, now)
    if inputs.online and inputs.online.judges and record["step"]:
        check_same_judges(inputs.online.judges, inputs.online.prompts, folder.path)


def _train(point: Point, config: Config, objects: InMemory, interruption: Interruption) -> bool:
    """Whether the clock or a signal stopped it. A run that fails by its settings does not end the sweep."""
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


def _write(sweep: SweepFolder, runs: Runs) -> tuple[dict[str, Any], list[str]]:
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
    return content, ranking_lines(ranking) + [f"{waiting} of {len(runs)} runs have not begun."] * bool(waiting)

"""Check all runs of a sweep before the first trains: that each can run, and that they can be ranked."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from preftune.config import load_config
from preftune.core import world
from preftune.core.console import log
from preftune.core.errors import InputError
from preftune.core.run_folder import RunFolder
from preftune.evaluation.stored_run import StoredRun
from preftune.folders.lifecycle import check_unchanged
from preftune.objectives.traits import Traits
from preftune.run.fitting import dry_run
from preftune.run.identity import check_same_run, identify
from preftune.run.inputs import Inputs, too_few_held_out
from preftune.sampling.judges.consistency import check_same_judges
from preftune.setup.arguments import InMemory
from preftune.sweeps.configs import Runs

# What decides a run's result or its verdict, beside its identity.
_DECIDING: dict[str, Any] = {
    "train": {"epochs", "max_steps"},
    "optim": True,
    "model": {"precision"},
    "eval": {"every", "limit", "samples", "sample_tokens", "temperature", "stop", "skills", "checks"},
}


def check_runs(runs: Runs, objects: InMemory) -> None:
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
    """Raise `InputError` if a stored run of the sweep has other settings or held-out data than it would have now.

    A single run may resume with another rate or length, but in a sweep that would make the ranking unfair.
    """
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

"""The Python interface. Each function mirrors a command, and takes each config section as a keyword."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from preftune.commands import antislop as _antislop
from preftune.commands import check as _check
from preftune.commands import convert as _convert
from preftune.commands import evaluate as _evaluate
from preftune.commands import export as _export
from preftune.commands import plan as _plan
from preftune.commands import report as _report
from preftune.commands import rounds as _rounds
from preftune.commands import sample as _sample
from preftune.commands import score as _score
from preftune.commands import sweep as _sweep
from preftune.commands import train as _train
from preftune.config import load_config
from preftune.core.errors import InputError
from preftune.core.run_folder import Run
from preftune.setup.keywords import config_file, parse_arguments, section_and_object, settings_of
from preftune.sweeps.grid import grid_from_python

PathLike = str | os.PathLike[str]
Callbacks = Sequence[Callable[[dict[str, Any]], bool | None]]


def train(
    config: PathLike | None = None,
    *,
    model: Any = None,
    data: Any = None,
    out: PathLike | None = None,
    tokenizer: Any = None,
    judge: Any = None,
    resume: bool = False,
    callbacks: Callbacks = (),
    **sections: Any,
) -> Run:
    """Train, and return the run.

    `model` is a path, a loaded model or its section, whose `path` may be a loaded model. A loaded model
    is tuned in place, unless it is split over processes.
    `data` is a path, a list of paths, rows (dicts, a Dataset or a DataFrame) or its section, likewise.
    `data` and `test_data` in the `eval` section may be rows too, and `lora` may be a peft LoraConfig.
    With a `judge`, as for `sample`, the data are prompts and the model learns from its own answers.
    `teacher` is a path, a loaded model or its section. The `data` of a source in `mix` may be rows.
    Each callback gets every line of metrics, and may return True to end the run early.
    """
    started = time.monotonic()
    sections |= {"out": out, "judge": judge, "callbacks": callbacks}
    return _train.train(*parse_arguments(config, model, data, tokenizer, sections), resume, started)


def sweep(
    config: PathLike | None = None,
    *,
    model: Any = None,
    data: Any = None,
    out: PathLike | None = None,
    over: Mapping[str, Sequence[Any]],
    tokenizer: Any = None,
    judge: Any = None,
    resume: bool = False,
    callbacks: Callbacks = (),
    **sections: Any,
) -> dict[str, Any]:
    """Train once for each combination in `over`, such as `{"optim.lr": [1e-6, 5e-6]}`, and rank the runs.

    Returns the content of `sweep.json`. A loaded model stays as it is: each run tunes a copy.
    """
    started, sections = time.monotonic(), sections | {"out": out, "judge": judge, "callbacks": callbacks}
    settings, objects = settings_of(model, data, tokenizer, sections)
    configure = partial(load_config, config_file(config), settings)
    return _sweep.sweep(configure, objects, grid_from_python(over), resume, started)[0]


def sample(
    config: PathLike | None = None,
    *,
    model: Any = None,
    data: Any = None,
    out: PathLike,
    tokenizer: Any = None,
    judge: Any = None,
    **sections: Any,
) -> Path:
    """Answer each prompt `sample.count` times, into the file `out`. With a judge, that file trains as it is.

    `judge` is a function that scores an answer, a list of such, a reward model's path, or its section.
    """
    return _sample.sample(*parse_arguments(config, model, data, tokenizer, sections | {"judge": judge}), Path(out))


def rounds(
    config: PathLike | None = None,
    *,
    model: Any = None,
    data: Any = None,
    out: PathLike | None = None,
    tokenizer: Any = None,
    judge: Any = None,
    resume: bool = False,
    callbacks: Callbacks = (),
    **sections: Any,
) -> dict[str, Any]:
    """Sample, judge and train, `rounds.count` times. `judge` is as for `sample`.

    Returns the content of `rounds.json`. A loaded model stays as it is.
    """
    started, sections = time.monotonic(), sections | {"out": out, "judge": judge, "callbacks": callbacks}
    return _rounds.rounds(*parse_arguments(config, model, data, tokenizer, sections), resume, started)


def antislop(
    config: PathLike | None = None,
    *,
    model: Any = None,
    data: Any = None,
    out: PathLike | None = None,
    tokenizer: Any = None,
    resume: bool = False,
    callbacks: Callbacks = (),
    **sections: Any,
) -> dict[str, Any]:
    """Find what the model over-uses in its answers to the prompts, and train it out.

    Returns the content of `antislop.json`. A loaded model stays as it is.
    """
    started, sections = time.monotonic(), sections | {"out": out, "callbacks": callbacks}
    return _antislop.antislop(*parse_arguments(config, model, data, tokenizer, sections), resume, started)


def score(
    config: PathLike | None = None,
    *,
    model: Any = None,
    data: Any = None,
    out: PathLike,
    tokenizer: Any = None,
    **sections: Any,
) -> Path:
    """Write the examples to `out` with each answer's summed log-probability as `ref_logp`."""
    return _score.score(*parse_arguments(config, model, data, tokenizer, sections), Path(out))


def check(
    config: PathLike | None = None,
    *,
    data: Any = None,
    model: Any = None,
    tokenizer: Any = None,
    dump: PathLike | None = None,
    **sections: Any,
) -> dict[str, Any]:
    """Audit the data, and return what `preftune check --json` prints. It loads no weights."""
    return _check.check(
        *parse_arguments(config, model, data, tokenizer, sections), None if dump is None else Path(dump)
    )


def plan(
    config: PathLike | None = None,
    *,
    model: Any = None,
    data: Any = None,
    tokenizer: Any = None,
    gpu: str | None = None,
    gpu_memory: str | float | None = None,
    gpus: int = 1,
    **sections: Any,
) -> dict[str, Any]:
    """Estimate a run's memory and time, and return what `preftune plan --json` prints.

    It loads no weights. A `gpu_memory` without a unit is in GB.
    """
    return _plan.plan(*parse_arguments(config, model, data, tokenizer, sections), gpu, gpu_memory, gpus)


def evaluate(
    run: PathLike | Run | None = None,
    *,
    model: Any = None,
    reference: Any = None,
    data: Any = None,
    tokenizer: Any = None,
    judge: Any = None,
    **sections: Any,
) -> dict[str, Any]:
    """Compare a run, or `model` with `reference`, on held-out data. Returns what `preftune eval --json` prints.

    `reference` is a path, a loaded model, or a section with that as its `path`.
    `judge` is a function from a prompt and an answer to a score, a reward model's path, or its section.
    """
    settings, objects = settings_of(model, data, tokenizer, sections | {"judge": judge})
    settings["reference"], loaded = section_and_object(reference)
    path = settings["reference"].pop("path", None)
    folder = None if run is None else _folder(run)
    return _evaluate.evaluate(folder, settings, (), objects, loaded if path is None else str(path))


def report(*runs: PathLike | Run, out: PathLike | None = None) -> Path:
    """Write one self-contained HTML page about a run, or one that compares several."""
    return _report.report([_folder(run) for run in runs], None if out is None else Path(out))


def export(
    run: PathLike | Run,
    *,
    out: PathLike,
    checkpoint: str | int = "last",
    merge: bool = False,
    model: Any = None,
    dtype: Any = None,
    data: Any = None,
    force: bool = False,
) -> Path:
    """Write a Hugging Face folder from a checkpoint: `last`, `best` or a step.

    `model` holds settings that beat the run's: a base that has moved, or the opt-in to run a model's code.
    `dtype` (`bf16`, `fp16` or `fp32`) is the precision to save in. The held-out data, or else `data`, is then scored
    in it, and `rescoring.json` in the folder says how much of the gain is left. A type of llama.cpp's, such as `q8_0`,
    gives a GGUF file. A model that is `worse` or `mixed` is exported only with `force`.
    """
    section, rows = section_and_object(data)
    return _export.export(
        _folder(run), Path(out), checkpoint, merge, {"model": model, "data": section}, (), dtype, rows, force
    )


def convert(file: PathLike, **sections: Any) -> str:
    """Convert a TRL, LLaMA-Factory, Axolotl or ms-swift config file, and return preftune's config as YAML.

    `sections` override what the file says.

    The comments at the top name each key that has no equivalent.
    """
    if not isinstance(file, str | os.PathLike):
        raise InputError(f"file: expected the path of a YAML or JSON file, got {type(file).__name__}.")
    return _convert.convert(Path(file), sections)


def _folder(run: PathLike | Run) -> Path:
    if not isinstance(run, str | os.PathLike | Run):
        raise InputError(f"run: expected a run or its folder's path, one an argument, got {type(run).__name__}.")
    return run.path if isinstance(run, Run) else Path(run)

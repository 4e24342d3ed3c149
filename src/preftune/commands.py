"""What each command does, for the command line and Python alike. Each imports only the parts that it needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from preftune.config import Config, load_run_config
from preftune.core.errors import InputError
from preftune.core.run_folder import Run, RunFolder
from preftune.given import Given


def train(
    config: Config,
    given: Given,
    resume: bool,
    callbacks: Sequence[Callable[[dict[str, Any]], bool | None]],
    started: float,
) -> Run:
    from preftune import parallel
    from preftune.scoring.device import choose_device
    from preftune.training.session import run_training

    if not config.out:
        raise InputError("No run folder was given. Pass --out with a new folder.")
    out = Path(config.out).expanduser()
    with parallel.processes(choose_device(config.model.device)):
        run_training(config, given, out, resume, callbacks, started)
    return Run(out)


def score(config: Config, given: Given, out: Path) -> Path:
    from preftune import parallel
    from preftune.scoring.device import choose_device
    from preftune.training.score_file import write_scores

    out = out.expanduser()
    with parallel.processes(choose_device(config.model.device)):
        write_scores(config, given, out)
    return out


def check(config: Config, given: Given, dump: Path | None) -> dict[str, Any]:
    from preftune import data

    tokenizer, context, vocab_size = given.tokenizer, None, None
    if config.model.path or given.model is not None:
        from preftune.scoring.source import find_model, load_tokenizer

        source = find_model(config.model, given.model)
        tokenizer = load_tokenizer(source) if tokenizer is None else tokenizer
        context, vocab_size = source.context, source.vocab_size
    elif config.model.tokenizer:
        raise InputError("model.tokenizer has no effect without a model. Pass --model too; no weights are loaded.")
    return data.check(
        config.data,
        tokenizer,
        context=context,
        vocab_size=vocab_size,
        rows=given.rows,
        validation=config.data.held_out(config.eval.data) if config.eval.data else None,
        dump=None if dump is None else dump.expanduser(),
    )


def evaluate(
    run: Path | None, settings: dict[str, Any], overrides: Sequence[str], given: Given, reference: Any, judge: Any
) -> dict[str, Any]:
    from preftune import evaluating

    return evaluating.evaluate(run, settings, overrides, given, reference, judge)


def report(runs: Sequence[Path], out: Path | None) -> Path:
    from preftune.evaluation.history import REPORT
    from preftune.evaluation.report import write_report

    if not runs:
        raise InputError("No run was given. Name the --out of a run, or several to compare.")
    folders = [RunFolder(run.expanduser()) for run in runs]
    out = (out or (folders[0].path / REPORT if len(runs) == 1 else Path("comparison.html"))).expanduser()
    write_report(folders, out)
    return out


def export(
    run: Path, out: Path, checkpoint: str | int, merge: bool, settings: dict[str, Any], overrides: Sequence[str] = ()
) -> Path:
    from preftune.training.export import export_checkpoint

    if other := [key for key in overrides if not key.startswith("model.")]:
        raise InputError(f"{other[0]}: an export takes only model settings, such as model.path for a base that moved.")
    folder, out = RunFolder(run.expanduser()), out.expanduser()
    folder.record()  # says so if this is no run
    config = load_run_config(folder.config_file, settings, overrides)
    export_checkpoint(folder, config, out, checkpoint, merge)
    return out

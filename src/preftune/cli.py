"""The `preftune` command. Results go to standard output; progress and warnings go to standard error."""

from __future__ import annotations

import io
import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from preftune.commands import help_text
from preftune.commands.antislop import antislop as run_antislop
from preftune.commands.check import check as run_check
from preftune.commands.convert import convert as run_convert
from preftune.commands.evaluate import evaluate as run_evaluate
from preftune.commands.export import export as run_export
from preftune.commands.plan import plan as run_plan
from preftune.commands.plan import plan_lines
from preftune.commands.report import report as run_report
from preftune.commands.rounds import rounds as run_rounds
from preftune.commands.sample import sample as run_sample
from preftune.commands.score import score as run_score
from preftune.commands.sweep import sweep as run_sweep
from preftune.commands.train import train as run_train
from preftune.config import Config, load_config
from preftune.core.console import is_main_process, printable
from preftune.core.errors import InputError, RunError
from preftune.core.process import tune_process
from preftune.data import render_check
from preftune.evaluation.rounds import rounds_lines
from preftune.evaluation.summary import verdict_lines
from preftune.setup.arguments import InMemory
from preftune.sweeps.grid import grid_from_flags

_STARTED = time.monotonic()

app = typer.Typer(
    help="Tune a language model on preferences.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

# Arguments are hidden, and described in each command's text, since typer would list them by their Python types.
Settings = Annotated[list[str] | None, typer.Argument(metavar="CONFIG.yaml KEY=VALUE", hidden=True)]
Model = Annotated[str | None, typer.Option(metavar="PATH", help="A model folder, a hub name or a PEFT adapter.")]
Data = Annotated[
    list[str] | None, typer.Option(metavar="PATH", help="A file, folder, glob or hub dataset. May be repeated.")
]
Judge = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="What scores answers: a reward model, or a function as module:name, or several."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(version("preftune"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


@app.command(epilog=help_text.TRAIN)
def train(
    settings: Settings = None,
    model: Model = None,
    data: Data = None,
    judge: Judge = None,
    out: Annotated[str | None, typer.Option(metavar="FOLDER", help="The run folder.")] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the newest checkpoint, or start if there is none.")
    ] = False,
) -> None:
    """Train, and print the folder of the tuned model. Settings come from a YAML file, KEY=VALUE or both."""
    run = run_train(_config(settings, model=model, data=data, judge=judge, out=out), InMemory(), resume, _STARTED)
    if run.model_path.exists():
        _result(run.model_path)


@app.command(epilog=help_text.SWEEP)
def sweep(
    settings: Settings = None,
    model: Model = None,
    data: Data = None,
    judge: Judge = None,
    out: Annotated[str | None, typer.Option(metavar="FOLDER", help="The folder for the runs.")] = None,
    over: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B", help="A setting and its values. May be repeated.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Keep the finished runs, and go on with the rest.")] = False,
) -> None:
    """Train once for each combination of settings, and rank the runs on the same held-out data."""

    def configure(overrides: Sequence[str]) -> Config:
        return _config([*(settings or []), *overrides], model=model, data=data, judge=judge, out=out)

    _, lines = run_sweep(configure, InMemory(), grid_from_flags(over or []), resume, _STARTED)
    _result("\n".join(lines))


@app.command(epilog=help_text.SAMPLE)
def sample(
    out: Annotated[Path, typer.Option(metavar="FILE", help="The JSONL file to write.")],
    settings: Settings = None,
    model: Model = None,
    data: Data = None,
    judge: Judge = None,
) -> None:
    """Answer each prompt several times. With a judge, the file holds scored answers and trains as it is."""
    _result(run_sample(_config(settings, model=model, data=data, judge=judge), InMemory(), out))


@app.command(epilog=help_text.ROUNDS)
def rounds(
    settings: Settings = None,
    model: Model = None,
    data: Data = None,
    judge: Judge = None,
    out: Annotated[str | None, typer.Option(metavar="FOLDER", help="The folder for the rounds.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Keep what is finished, and go on with the rest.")] = False,
) -> None:
    """Improve a model from prompts and a judge: sample, judge, train, and repeat."""
    record = run_rounds(_config(settings, model=model, data=data, judge=judge, out=out), InMemory(), resume, _STARTED)
    _result("\n".join(rounds_lines(record)))


@app.command(epilog=help_text.ANTISLOP)
def antislop(
    settings: Settings = None,
    model: Model = None,
    data: Data = None,
    out: Annotated[str | None, typer.Option(metavar="FOLDER", help="The folder for the job.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Keep what is finished, and go on with the rest.")] = False,
) -> None:
    """Find the words and phrases that a model over-uses, and train them out."""
    record = run_antislop(_config(settings, model=model, data=data, out=out), InMemory(), resume, _STARTED)
    if record["status"] == "finished":
        _result("\n".join([*verdict_lines(record), record["model"]]))


@app.command(epilog=help_text.CHECK)
def check(
    settings: Settings = None,
    data: Data = None,
    model: Model = None,
    judge: Judge = None,
    as_json: AsJson = False,
    dump: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write each example as it was read, one a line.")
    ] = None,
) -> None:
    """Say how the data reads and what is wrong with it. Loads no weights."""
    result = run_check(_config(settings, model=model, data=data, judge=judge), InMemory(), dump)
    if as_json:
        print(json.dumps(result))
    else:
        render_check(result, Console(markup=False, highlight=False, emoji=False))
    if not result["ok"]:
        raise typer.Exit(2)


@app.command(epilog=help_text.PLAN)
def plan(
    settings: Settings = None,
    model: Model = None,
    data: Data = None,
    judge: Judge = None,
    gpu: Annotated[
        str | None, typer.Option(metavar="NAME", help="Such as H100 or 4090. Default: this machine.")
    ] = None,
    gpu_memory: Annotated[str | None, typer.Option(metavar="SIZE", help="For any other GPU, such as 24GB.")] = None,
    gpus: Annotated[int, typer.Option(metavar="N", help="How many of them.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Say whether a run fits, how long it takes, and what would make it fit. Needs no GPU and loads no weights."""
    result = run_plan(_config(settings, model=model, data=data, judge=judge), InMemory(), gpu, gpu_memory, gpus)
    _result(json.dumps(result) if as_json else "\n".join(plan_lines(result)))


@app.command()
def score(
    out: Annotated[Path, typer.Option(metavar="FILE", help="The JSONL file to write.")],
    settings: Settings = None,
    model: Model = None,
    data: Data = None,
) -> None:
    """Write the data with the model's log-probabilities, to train with reference.mode=data."""
    _result(run_score(_config(settings, model=model, data=data), InMemory(), out))


@app.command("eval", epilog=help_text.EVAL)
def evaluate(
    arguments: Annotated[list[str] | None, typer.Argument(metavar="RUN KEY=VALUE", hidden=True)] = None,
    model: Model = None,
    reference: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="The model to compare with. Default: the one that the run started from."),
    ] = None,
    data: Data = None,
    judge: Judge = None,
    as_json: AsJson = False,
) -> None:
    """Compare a tuned model with its reference on held-out data, and say whether it is better."""
    _refuse_empty(model=model, reference=reference, data=data, judge=judge)
    run, overrides = _path_and_overrides(arguments or [], os.path.isdir)
    settings = {"model": model, "data": data or None, "judge": _one_or_list(judge)}
    result = run_evaluate(run, settings, overrides, InMemory(), reference)
    _result(json.dumps(result) if as_json else "\n".join(verdict_lines(result)))


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN", hidden=True)],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: RUN/report.html, or comparison.html for several.")
    ] = None,
) -> None:
    """Write an HTML page about a run folder, finished or not. Several runs, or a sweep's, are ranked."""
    _result(run_report(runs, out))


@app.command()
def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", hidden=True)],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="The folder to write.")],
    settings: Annotated[list[str] | None, typer.Argument(metavar="model.KEY=VALUE", hidden=True)] = None,
    checkpoint: Annotated[str, typer.Option(metavar="WHICH", help="last, best or a step.")] = "last",
    merge: Annotated[bool, typer.Option("--merge", help="Merge a LoRA adapter into its base.")] = False,
    dtype: Annotated[
        str | None,
        typer.Option(
            metavar="TYPE", help="bf16, fp16, fp32, or for GGUF q8_0 and the like. Says how much gain is left."
        ),
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="PATH", help="The model that the run started from, if it has moved.")
    ] = None,
    data: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="Data to score for --dtype. Default: the held-out data.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Export a model whose verdict is worse or mixed.")] = False,
) -> None:
    """Write a Hugging Face folder or a GGUF file from any checkpoint of a run, or of a sweep's first run."""
    _refuse_empty(dtype=dtype, model=model, data=data)
    named = {"model": model, "data": data or None}
    _result(run_export(run, out, checkpoint, merge, named, settings or (), dtype, force=force))


@app.command(epilog=help_text.CONVERT)
def convert(
    file: Annotated[Path, typer.Argument(metavar="FILE", hidden=True)],
    settings: Annotated[list[str] | None, typer.Argument(metavar="KEY=VALUE", hidden=True)] = None,
    model: Model = None,
    data: Data = None,
) -> None:
    """Print a TRL, LLaMA-Factory, Axolotl or ms-swift config as ours, and name each key that has no equivalent."""
    _refuse_empty(model=model, data=data)
    _result(run_convert(file, {"model": model, "data": data or None}, settings or ()).rstrip("\n"))


def _path_and_overrides(arguments: list[str], exists: Callable[[str], bool]) -> tuple[Path | None, list[str]]:
    has_path = arguments and ("=" not in arguments[0] or exists(arguments[0]))
    return (Path(arguments[0]), arguments[1:]) if has_path else (None, arguments)


def _config(arguments: list[str] | None, **flags: Any) -> Config:
    file, overrides = _path_and_overrides(arguments or [], os.path.isfile)
    _refuse_empty(**flags)
    flags = {key: _one_or_list(value) for key, value in flags.items()}
    return load_config(file, {key: value for key, value in flags.items() if value}, overrides)


def _one_or_list(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value or None


def _refuse_empty(**flags: Any) -> None:
    for flag, value in flags.items():
        if value == "" or (isinstance(value, list) and "" in value):  # as from an unset shell variable
            raise InputError(f"--{flag} is empty. Give it a value, or leave it out.")


def _result(value: object) -> None:
    if is_main_process():
        print(printable(str(value)))


def main() -> None:
    """Run the command line. An expected error is printed without a traceback."""
    if "torch" not in sys.modules:
        tune_process()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a locale that cannot spell a user's text
    try:
        app(prog_name="preftune")
    except (InputError, RunError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)

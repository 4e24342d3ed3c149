"""The `preftune` command. Results go to standard output; progress and warnings go to standard error."""

from __future__ import annotations

import io
import json
import os
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from preftune.core.console import is_main_process, printable
from preftune.core.errors import InputError, RunError
from preftune.core.process import tune_process
from preftune.given import Given

if TYPE_CHECKING:
    from preftune.config import Config

_STARTED = time.monotonic()

app = typer.Typer(
    help="Tune a language model on preferences.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Settings = Annotated[
    list[str] | None,
    typer.Argument(metavar="[CONFIG.yaml] [KEY=VALUE]...", help="A config file, then settings that beat it."),
]
Model = Annotated[str | None, typer.Option(help="A model folder, a hub name or a PEFT adapter.")]
Data = Annotated[list[str] | None, typer.Option(help="A file, folder, glob or hub dataset. May be repeated.")]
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


@app.command()
def train(
    settings: Settings = None,
    model: Model = None,
    data: Data = None,
    out: Annotated[str | None, typer.Option(help="The run folder.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the newest whole checkpoint.")] = False,
) -> None:
    """Train, and print the folder of the tuned model."""
    from preftune import commands

    run = commands.train(_config(settings, model=model, data=data, out=out), Given(), resume, (), _STARTED)
    if run.model_path.exists():
        _result(run.model_path)


@app.command()
def check(
    settings: Settings = None,
    data: Data = None,
    model: Model = None,
    as_json: AsJson = False,
    dump: Annotated[Path | None, typer.Option(help="Write each example as it was read, one a line.")] = None,
) -> None:
    """Say how the data reads and what is wrong with it. Loads no weights."""
    from preftune import commands
    from preftune.data import render_check

    result = commands.check(_config(settings, model=model, data=data), Given(), dump)
    if as_json:
        print(json.dumps(result))
    else:
        render_check(result, Console(markup=False, highlight=False, emoji=False))
    if not result["ok"]:
        raise typer.Exit(2)


@app.command()
def score(
    out: Annotated[Path, typer.Option(help="The JSONL file to write.")],
    settings: Settings = None,
    model: Model = None,
    data: Data = None,
) -> None:
    """Write the data with the model's log-probabilities, to train with reference.mode=data."""
    from preftune import commands

    _result(commands.score(_config(settings, model=model, data=data), Given(), out))


@app.command("eval")
def evaluate(
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[RUN] [KEY=VALUE]...", help="A run folder, then settings.")
    ] = None,
    model: Model = None,
    reference: Annotated[str | None, typer.Option(help="The model to compare with. Default: the run's start.")] = None,
    data: Data = None,
    judge: Annotated[str | None, typer.Option(help="A reward model, or module:function, for a win rate.")] = None,
    as_json: AsJson = False,
) -> None:
    """Compare a tuned model with its reference on held-out data, and say whether it is better."""
    from preftune import commands
    from preftune.evaluation.verdict import verdict_lines

    _refuse_empty(model=model, reference=reference, data=data, judge=judge)
    run, overrides = _path_and_overrides(arguments or [], os.path.isdir)
    result = commands.evaluate(run, {"model": model, "data": data or None}, overrides, Given(), reference, judge)
    _result(json.dumps(result) if as_json else "\n".join(verdict_lines(result)))


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders, finished or not.")],
    out: Annotated[Path | None, typer.Option(help="Default: RUN/report.html, or comparison.html for several.")] = None,
) -> None:
    """Write one self-contained HTML page, and print its path. Several runs are compared."""
    from preftune import commands

    _result(commands.report(runs, out))


@app.command()
def export(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    out: Annotated[Path, typer.Option(help="The folder to write.")],
    settings: Annotated[list[str] | None, typer.Argument(metavar="[model.KEY=VALUE]...")] = None,
    checkpoint: Annotated[str, typer.Option(help="last, best or a step.")] = "last",
    merge: Annotated[bool, typer.Option("--merge", help="Merge a LoRA adapter into its base.")] = False,
) -> None:
    """Write a Hugging Face folder from any checkpoint."""
    from preftune import commands

    _result(commands.export(run, out, checkpoint, merge, {}, settings or ()))


def _path_and_overrides(arguments: list[str], exists: Callable[[str], bool]) -> tuple[Path | None, list[str]]:
    has_path = arguments and ("=" not in arguments[0] or exists(arguments[0]))
    return (Path(arguments[0]), arguments[1:]) if has_path else (None, arguments)


def _config(arguments: list[str] | None, **flags: Any) -> Config:
    from preftune.config import load_config

    file, overrides = _path_and_overrides(arguments or [], os.path.isfile)
    _refuse_empty(**flags)
    if flags.get("data") and len(flags["data"]) == 1:
        flags["data"] = flags["data"][0]
    return load_config(file, {key: value for key, value in flags.items() if value}, overrides)


def _refuse_empty(**flags: Any) -> None:
    for flag, value in flags.items():
        if value == "" or (isinstance(value, list) and "" in value):  # as from an unset shell variable
            raise InputError(f"--{flag} is empty. Give it a value, or leave it out.")


def _result(value: object) -> None:
    if is_main_process():
        print(printable(str(value)))


def main() -> None:
    if "torch" not in sys.modules:
        tune_process()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a locale that cannot spell a user's text
    try:
        app(prog_name="preftune")
    except (InputError, RunError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)

"""`preftune convert`: another trainer's config as ours, with a line for each key that does not carry over."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from yaml.representer import RepresenterError

from preftune.config import Config, with_settings
from preftune.conversion import datasets, objective, settings
from preftune.conversion.draft import Draft
from preftune.conversion.trainers import trainer_of
from preftune.core.console import log, printable
from preftune.core.errors import InputError
from preftune.core.section import parse_section
from preftune.core.yaml_text import dump_yaml, read_yaml
from preftune.objectives import build_objective


def convert(file: Path, given: Mapping[str, Any], overrides: Sequence[str] = ()) -> str:
    """Return our config as YAML text. `given` and `overrides` beat what the file says, as they do in `train`."""
    file = file.expanduser()
    theirs = {str(key): value for key, value in read_yaml(file).items()}
    if isinstance(theirs.get("trl"), dict):  # Axolotl's group of TRL settings, whose beta beats rl_beta
        theirs |= {"beta" if key == "beta" else f"trl.{key}": value for key, value in theirs.pop("trl").items()}
    draft = Draft(file, trainer_of(theirs, file), theirs, with_settings({}, given, overrides))
    for translate in (objective.translate, datasets.translate, settings.translate):
        translate(draft)
    values = with_settings(draft.ours, given, overrides)
    try:
        build_objective(parse_section(Config, values).objective)
    except InputError as error:
        raise InputError(f"{file} does not give a valid config:\n{error}") from None

    left_out = draft.left_out()
    if left_out:
        log.warning("no equivalent for %s. See the comments at the top.", ", ".join(left_out))
    sections = {
        "No equivalent here:": [f"{key}: {reason}" if reason else key for key, reason in left_out.items()],
        "Check:": draft.notes,
        f"Not in the file, so taken from {draft.trainer.name}'s defaults:": draft.defaults_used,
    }
    lines = [f"Converted from {file.name}, read as a config of {draft.trainer.name}."]
    for title, entries in sections.items():
        lines += ["", title, *(f"  {entry}" for entry in entries)] if entries else []
    # A line break in one of the file's keys must not end the comment.
    header = "".join(f"# {printable(' '.join(line.splitlines()))}".rstrip() + "\n" for line in lines)
    try:
        return header + dump_yaml({key: values[key] for key in Config.model_fields if values.get(key)})
    except RepresenterError:
        raise InputError("A config file cannot hold a Python object. Give its path or import path.") from None

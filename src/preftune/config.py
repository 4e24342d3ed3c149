"""The whole config: one schema for YAML files, overrides, Python and the docs."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import Field, field_validator

from preftune.core.errors import InputError
from preftune.core.foreign_keys import OURS
from preftune.core.key_usage import FIXED, SAME_CONTENT, Command, Resuming, TakenBy
from preftune.core.moved import follow_move
from preftune.core.section import Section, parse_section, sections_in, types_in
from preftune.core.yaml_text import parse_yaml, read_yaml
from preftune.data.config import DataConfig
from preftune.models.config import LoraConfig, ModelConfig
from preftune.parallel.config import ParallelConfig
from preftune.sampling.antislop.config import AntislopConfig
from preftune.sampling.config import EnvConfig, JudgeConfig, RoundsConfig, SampleConfig, TeacherConfig
from preftune.scoring.config import ReferenceConfig
from preftune.training.config import CheckpointConfig, EvalConfig, LogConfig, MixConfig, OptimConfig, TrainConfig

CODE_OPT_INS = "imports", "trust_remote_code", "allow_pickle"  # keys of `model` that let it run code
# A bare value in place of these sections sets this key.
_SHORTHANDS = {"model": "path", "data": "path", "teacher": "path", "objective": "name"}
_SAMPLING = TakenBy(Command.ONLINE | Command.JOBS | Command.SAMPLE | Command.TRAINER)
_JUDGING = TakenBy(Command.ONLINE | Command.ROUNDS | Command.SAMPLE | Command.EVAL)


class Config(Section):
    """All settings of a command, by section."""

    version: Literal[1] = 1
    """The version of this format."""
    out: Annotated[str | None, TakenBy(Command.RUNS | Command.SAMPLE)] = None
    """The run folder."""
    model: ModelConfig = Field(default_factory=ModelConfig)
    lora: Annotated[LoraConfig, TakenBy(Command.TUNING), Resuming(Command.TUNING)] = Field(default_factory=LoraConfig)
    reference: Annotated[ReferenceConfig, TakenBy(Command.TUNING)] = Field(default_factory=ReferenceConfig)
    data: Annotated[DataConfig, SAME_CONTENT] = Field(default_factory=DataConfig)
    objective: Annotated[Any, TakenBy(Command.RUNS | Command.EVAL), FIXED] = Field(default_factory=dict)
    """`name` and its parameters, or a list of such, each with a `weight`.

    The default is `dpo`. With a judge it is `grpo`, with a teacher `distill`, and with both their sum.
    """
    teacher: Annotated[TeacherConfig, TakenBy(Command.TUNING | Command.EVAL), SAME_CONTENT] = Field(
        default_factory=TeacherConfig
    )
    mix: Annotated[dict[str, MixConfig], TakenBy(Command.RUNS), Resuming(Command.TRAIN)] = Field(default_factory=dict)
    train: Annotated[TrainConfig, TakenBy(Command.RUNS)] = Field(default_factory=TrainConfig)
    optim: Annotated[OptimConfig, TakenBy(Command.TUNING)] = Field(default_factory=OptimConfig)
    eval: Annotated[EvalConfig, TakenBy(Command.TRAIN)] = Field(default_factory=EvalConfig)
    checkpoint: Annotated[CheckpointConfig, TakenBy(Command.RUNS)] = Field(default_factory=CheckpointConfig)
    parallel: Annotated[ParallelConfig, TakenBy(Command.TUNING)] = Field(default_factory=ParallelConfig)
    log: Annotated[LogConfig, TakenBy(Command.RUNS)] = Field(default_factory=LogConfig)
    sample: Annotated[SampleConfig, _SAMPLING, FIXED] = Field(default_factory=SampleConfig)
    judge: Annotated[JudgeConfig, _JUDGING, Resuming(Command.ROUNDS, by_content=True)] = Field(
        default_factory=JudgeConfig
    )
    env: Annotated[EnvConfig, TakenBy(Command.ONLINE | Command.SAMPLE | Command.EVAL), FIXED] = Field(
        default_factory=EnvConfig
    )
    rounds: Annotated[RoundsConfig, TakenBy(Command.ROUNDS), FIXED] = Field(default_factory=RoundsConfig)
    antislop: Annotated[AntislopConfig, TakenBy(Command.ANTISLOP), FIXED] = Field(default_factory=AntislopConfig)

    @field_validator("mix")
    @classmethod
    def _plain_names(cls, sources: dict[str, MixConfig]) -> dict[str, MixConfig]:
        for name in sources:
            if not re.fullmatch(r"[\w-]{1,64}", name, re.ASCII):
                raise ValueError(f"{name!r} cannot name a source. Use letters, digits, _ and -")
        return sources


def load_config(
    file: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    overrides: Sequence[str] = (),
) -> Config:
    """Build a config from the defaults, the file, `settings` and KEY=VALUE overrides. Later ones beat earlier."""
    file = None if file is None else Path(file).expanduser()
    values = {} if file is None else _expanded(read_yaml(file))
    if isinstance(values.get("version"), int) and values["version"] > 1:
        raise InputError(f"{file} has format version {values['version']}. Upgrade preftune to read it.")
    if file is not None and file.name == "config.yaml" and file.with_name("run.json").exists():
        values = follow_move(values, file.parent)
    try:
        return parse_section(Config, with_settings(values, settings or {}, overrides))
    except InputError as error:
        if file is not None and len(values.keys() & OURS.keys()) > 2:
            raise InputError(
                f"{error}\nFor another trainer's config, `preftune convert {shlex.quote(str(file))}` prints ours."
            ) from None
        raise


def with_settings(values: Mapping[str, Any], settings: Mapping[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Return a copy of a file's `values` with `settings` and then the overrides applied. It is not validated."""
    values = _expanded(values)
    _update(values, settings)
    for override in overrides:
        _apply(values, override)
    return values


def load_run_config(file: Path, settings: Mapping[str, Any] | None = None, overrides: Sequence[str] = ()) -> Config:
    """Load a run folder's config, and refuse its opt-ins to run code unless the caller repeats them.

    The folder may come from a stranger.
    """
    config, asked = load_config(file, settings, overrides), load_config(None, settings, overrides).model
    for key in CODE_OPT_INS:
        if (value := getattr(config.model, key)) and not getattr(asked, key):
            raise InputError(
                f"{file} sets model.{key}, which can run code. If you trust the run, say so again by adding "
                f"{shlex.quote(f'model.{key}={json.dumps(value)}')}."
            )
    return config


def _expanded(values: Mapping[str, Any]) -> dict[str, Any]:
    expanded = {}
    for key, value in values.items():
        value = _plain(value)
        if key in _SHORTHANDS and (isinstance(value, str) or (key == "data" and isinstance(value, list))):
            value = {_SHORTHANDS[key]: value}
        if key == "judge" and isinstance(value, list):
            value = {"function": value}
        if key == "judge" and isinstance(value, str):  # as --judge gives it
            value = {"function" if ":" in value and not os.path.exists(value) else "model": value}
        if value is not None:  # a section with nothing under it
            expanded[key] = value
    return expanded


def _plain(value: Any) -> Any:
    """Return a copy of nested values, with paths turned into text."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _update(values: dict[str, Any], sections: Mapping[str, Any]) -> None:
    for key, later in _expanded(sections).items():
        earlier = values.get(key)
        if key == "objective" and isinstance(earlier, dict) and isinstance(later, dict):
            names = earlier.get("name"), later.get("name")
            if None not in names and names[0] != names[1]:
                earlier = None  # another objective does not inherit this one's parameters
        if key == "judge" and isinstance(earlier, dict) and isinstance(later, dict):
            kinds = [{kind for kind in ("function", "model", "server") if one.get(kind)} for one in (earlier, later)]
            if all(kinds) and kinds[0] != kinds[1]:
                earlier = None  # nor does another kind of judge
        values[key] = _merged(earlier, later)


def _merged(earlier: Any, later: Any) -> Any:
    if not (isinstance(earlier, dict) and isinstance(later, dict)):
        return later
    return earlier | {key: _merged(earlier.get(key), value) for key, value in later.items()}


def _apply(values: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise InputError(f"{override!r} is not a setting. Write KEY=VALUE, such as train.batch_size=8.")
    *parents, last = path = key.split(".")
    wants_text = not text.startswith("{") if key in _SHORTHANDS else _holds_text(path)
    is_text = wants_text and text not in ("", "null") and not text.startswith("[")
    value = text if is_text or text in ("-", "?") else parse_yaml(text, key)  # as labels; YAML reads an empty entry
    if not parents:
        _update(values, {key: value})
        return
    holder: Any = values
    for depth, part in enumerate(parents):
        if isinstance(holder, dict) and holder.get(part) is None:
            holder[part] = {}
        elif parents[0] == "mix" and depth == 2 and part in _SHORTHANDS and isinstance(holder, dict):
            holder |= _expanded({part: holder[part]})
        holder = holder[_slot(holder, part, path[:depth])]
    holder[_slot(holder, last, parents)] = value


def _slot(holder: Any, part: str, parents: Sequence[str]) -> str | int:
    name = ".".join(parents)
    if isinstance(holder, dict):
        return part
    if not isinstance(holder, list):
        raise InputError(f"{name}.{part}: {name} holds one value and has no keys.")
    if not (part.isdecimal() and int(part) < len(holder)):
        raise InputError(f"{name}.{part}: {name} is a list of {len(holder)}. Name an entry, as in {name}.0.{part}.")
    return int(part)


def _holds_text(path: Sequence[str]) -> bool:
    """Return whether a key takes only text, so that a folder named `007` or `true` keeps its name."""
    annotation: Any = Config
    for part in path:
        section = next(sections_in(annotation), None)
        if get_origin(annotation) is dict:
            annotation = get_args(annotation)[1]
        elif section and part in section.model_fields:
            annotation = section.model_fields[part].annotation
        else:
            return False
    return get_origin(annotation) is not dict and types_in(annotation) - {type(None)} == {str}

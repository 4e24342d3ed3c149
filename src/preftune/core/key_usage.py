"""Marks on the config's fields, which say what commands take a key and whether it may change on resuming.

A mark stands in a field's `Annotated`. One on a section holds for each of its keys that has no mark of that kind.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any, TypeVar, get_origin

from pydantic import BaseModel

from preftune.core.section import sections_in


class Command(Flag):
    """The commands that a config can be given to, as flags. `plan` and `sweep` take the keys of `train`."""

    NONE = 0
    OFFLINE = auto()  # `train` on a file's answers
    ONLINE = auto()  # `train` on the model's own answers
    ROUNDS = auto()
    ANTISLOP = auto()
    SAMPLE = auto()
    EVAL = auto()
    EXPORT = auto()
    TRAINER = auto()  # `preftune.Trainer`

    TRAIN = OFFLINE | ONLINE
    JOBS = ROUNDS | ANTISLOP
    RUNS = TRAIN | JOBS
    TUNING = RUNS | TRAINER
    ALL = TUNING | SAMPLE | EVAL | EXPORT


@dataclass(frozen=True)
class TakenBy:
    """A mark that lists the commands on which a key has an effect. Without it, the key affects all of them."""

    commands: Command = Command.ALL


@dataclass(frozen=True)
class Resuming:
    """A mark that says how a key must stay the same for a command to resume. Without it, the key may change."""

    fixed_in: Command = Command.NONE  # the commands that store the key's value, and compare it on resuming
    by_content: bool = False  # whether other commands compare a fingerprint of its files, so that they may move


FIXED = Resuming(Command.RUNS)
SAME_CONTENT = Resuming(by_content=True)
MAY_CHANGE = Resuming()

Mark = TypeVar("Mark", TakenBy, Resuming)


def mark_of(schema: type[BaseModel], key: str, kind: type[Mark]) -> Mark:
    """Return a dotted key's mark of this kind: its own, or else that of the nearest section around it."""
    found, parts = kind(), iter(key.split("."))
    section: type[BaseModel] | None = schema
    while section is not None and (field := section.model_fields.get(next(parts, ""))):
        found = next((mark for mark in field.metadata if isinstance(mark, kind)), found)
        section = next(sections_in(field.annotation), None)
        if get_origin(field.annotation) is dict:
            next(parts, None)  # the entry's name
    return found


def takes(schema: type[BaseModel], key: str, command: Command) -> bool:
    """Return whether a dotted key has an effect on `command`, or on any part of it."""
    return bool(command & mark_of(schema, key, TakenBy).commands)


def idle_keys(config: BaseModel, command: Command, even_defaults: bool = False) -> list[str]:
    """Return the keys that differ from their defaults and have no effect on `command`.

    With `even_defaults`, a key also counts if it was set to its default.
    """
    given = config.model_dump(exclude_unset=even_defaults, exclude_defaults=not even_defaults)
    keys = (
        key
        for name, values in given.items()
        for key in ([f"{name}.{key}" for key in values] if isinstance(values, dict) else [name])
    )
    return [key for key in keys if not takes(type(config), key, command)]


def taken_keys(schema: type[BaseModel], command: Command) -> Iterator[str]:
    """Yield the keys that `command` takes, with a section's name in place of all its keys."""
    for name, field in schema.model_fields.items():
        keys = [f"{name}.{key}" for section in sections_in(field.annotation) for key in section.model_fields]
        taken = [key for key in keys if takes(schema, key, command)]
        yield from [name] if taken == keys and takes(schema, name, command) else taken


def fixed_settings(config: BaseModel, command: Command) -> dict[str, Any]:
    """Return the values that `command` must keep to resume, by section. Stored runs hold them: keep them stable."""
    schema = type(config)

    def is_fixed(key: str) -> bool:
        return bool(command & mark_of(schema, key, Resuming).fixed_in)

    included: dict[str, Any] = {}
    for name, field in schema.model_fields.items():
        if not takes(schema, name, command):
            continue
        section, is_named = next(sections_in(field.annotation), None), get_origin(field.annotation) is dict
        prefix = f"{name}.NAME" if is_named else name
        if section is None:
            if is_fixed(name):
                included[name] = True
        elif keys := {key for key in section.model_fields if is_fixed(f"{prefix}.{key}")}:
            included[name] = {"__all__": keys} if is_named else keys
    return config.model_dump(include=included)

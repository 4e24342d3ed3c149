"""What a command is given beside its config, and the checks that need no torch."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from preftune.config import Config
from preftune.core.errors import InputError
from preftune.core.section import S


@dataclass
class InMemory:
    """The objects that a Python caller passed in place of paths."""

    model: Any = None
    tokenizer: Any = None
    processor: Any = None  # where one was passed as the tokenizer
    teacher: Any = None
    rows: Any = None
    mix_rows: dict[str, Any] = field(default_factory=dict)  # by the source's name
    validation_rows: Any = None
    test_rows: Any = None
    lora: Any = None  # a peft LoraConfig, which the `lora` section was made from
    judge: Any = None  # a function, or a list of them
    env: dict[str, Any] = field(default_factory=dict)  # tools and classes, by the names that the config has for them
    check_judges: dict[str, Any] = field(default_factory=dict)  # as `judge`, by the check's name
    callbacks: Sequence[Callable[[dict[str, Any]], bool | None]] = ()
    objective_is_default: bool = False


def require_model_and_data(config: Config, objects: InMemory) -> None:
    """Raise `InputError` unless both a model and data were given."""
    if not config.model.path and objects.model is None:
        raise InputError("No model was given. Pass --model with a folder or a hub name, or set model.path.")
    if not config.data.path and objects.rows is None:
        raise InputError("No data was given. Pass --data with a file, a folder or a hub dataset, or set data.path.")


def require_one_process(command: str) -> None:
    """Raise `InputError` if the command was started under torchrun with several processes."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError(f"preftune {command} runs in one process. Start it without torchrun.")


def with_defaults(config: S, **sections: dict[str, Any]) -> S:
    """Return the config with a command's own defaults for the keys that the user has not set."""
    changed = {}
    for name, defaults in sections.items():
        section = getattr(config, name)
        unset = {key: value for key, value in defaults.items() if key not in section.model_fields_set}
        changed[name] = section.with_values(**unset)
    return config.model_copy(update=changed)

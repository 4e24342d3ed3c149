"""What a command is given beside its config, and the checks that need no torch."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from preftune.config import Config
from preftune.core.errors import InputError

SAMPLING_SECTIONS = "sample", "judge", "rounds", "antislop"


@dataclass
class InMemory:
    """The objects that a Python caller passed in place of paths."""

    model: Any = None
    tokenizer: Any = None
    processor: Any = None  # where one was passed as the tokenizer
    rows: Any = None
    validation_rows: Any = None
    test_rows: Any = None
    lora: Any = None  # a peft LoraConfig, which the `lora` section was made from
    judge: Any = None  # a function


def require_model_and_data(config: Config, objects: InMemory) -> None:
    if not config.model.path and objects.model is None:
        raise InputError("No model was given. Pass --model with a folder or a hub name, or set model.path.")
    if not config.data.path and objects.rows is None:
        raise InputError("No data was given. Pass --data with a file, a folder or a hub dataset, or set data.path.")


def require_one_process(command: str) -> None:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError(f"preftune {command} runs in one process. Start it without torchrun.")


def refuse_sampling_settings(config: Config, objects: InMemory) -> None:
    """For a command that trains on the data as it is."""
    named = config.model_dump(include=set(SAMPLING_SECTIONS), exclude_defaults=True)
    keys = [f"{section}.{key}" for section, values in named.items() for key in values]
    if keys or objects.judge is not None:
        raise InputError(
            f"{keys[0] if keys else 'judge'} has no effect on training from a file. Remove it, or use "
            "`preftune rounds` or `preftune antislop` to train on sampled answers."
        )

"""The checks of settings that `rounds` and `antislop` share. It needs no torch."""

from __future__ import annotations

from preftune.config import Config
from preftune.core.errors import InputError
from preftune.core.key_usage import Command, idle_keys
from preftune.setup.arguments import InMemory, require_model_and_data


def check_settings(command: Command, config: Config, objects: InMemory) -> None:
    """Refuse settings that a job cannot use."""
    require_model_and_data(config, objects)
    name = str(command.name).lower()
    if not config.out:
        raise InputError("No folder was given. Pass --out with a new folder.")
    if config.env.named:
        raise InputError(f"{name} plays no episodes. Use `preftune train`, with objective.name=dpo if you like.")
    if config.checkpoint.keep_best or (config.eval.stop and config.eval.stop.split == "val"):
        raise InputError(f"There are no validation pairs in {name}. Remove checkpoint.keep_best and eval.stop.split.")
    idle = idle_keys(config, command) + (["eval.test_data"] if objects.test_rows is not None else [])
    if idle and idle[0].startswith("eval."):
        raise InputError(
            f"{idle[0]} has no effect on {name}, where every held-out prompt is answered under the `sample` "
            "settings. Remove it. For other prompts, run `preftune eval` on the result."
        )
    if idle:
        raise InputError(f"{idle[0]} has no effect on {name}. Remove it.")

"""The checks of settings that `rounds` and `antislop` share. It needs no torch."""

from __future__ import annotations

from collections.abc import Collection

from preftune.config import Config
from preftune.core.errors import InputError
from preftune.setup.arguments import InMemory, require_model_and_data, set_keys

_HELD_OUT_KEYS = {"data", "holdout", "seed", "stop", "skills", "checks"}
_FOR_TRAIN = "sample.refill", "sample.overlap", "log.samples"


def check_settings(command: str, config: Config, objects: InMemory, unused: Collection[str]) -> None:
    """Refuse settings that a job cannot use. `unused` are the sections that belong to other commands."""
    require_model_and_data(config, objects)
    if not config.out:
        raise InputError("No folder was given. Pass --out with a new folder.")
    if config.env.named:
        raise InputError(f"{command} plays no episodes. Use `preftune train`, with objective.name=dpo if you like.")
    others = set_keys(config, *unused) + [key for key in set_keys(config, "sample", "log") if key in _FOR_TRAIN]
    if others:
        raise InputError(f"{others[0]} has no effect on {command}. Remove it.")
    idle = [f"eval.{key}" for key in config.eval.model_dump(exclude_defaults=True, exclude=_HELD_OUT_KEYS)]
    if idle := idle + ["eval.test_data"] * (objects.test_rows is not None):
        raise InputError(
            f"{idle[0]} has no effect on {command}, where every held-out prompt is answered under the `sample` "
            "settings. Remove it. For other prompts, run `preftune eval` on the result."
        )
    if config.checkpoint.keep_best or (config.eval.stop and config.eval.stop.split == "val"):
        raise InputError(
            f"There are no validation pairs in {command}. Remove checkpoint.keep_best and eval.stop.split."
        )

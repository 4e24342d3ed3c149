"""What a run is: the things that must not change when it is resumed."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from preftune.commands.train.inputs import Inputs
from preftune.core import world
from preftune.core.errors import InputError
from preftune.models.config import LoraConfig
from preftune.parallel.dims import ParallelDims

_FINGERPRINTED = {
    "model": "the model's weights, config or code",
    "reference": "the reference model",
    "data": "the training examples (the file, its template or settings, or eval.holdout)",
    "margins": "the data's margins",
}


def identify(inputs: Inputs) -> dict[str, Any]:
    config = inputs.config
    reference = inputs.reference and inputs.reference.source
    fingerprints = {
        "model": world.on_main(lambda: inputs.policy.source.fingerprint),
        "reference": world.on_main(lambda: reference.fingerprint) if reference else None,
        "data": inputs.batches.corpus.fingerprint,
    }
    if inputs.policy.source.rewards:
        fingerprints["margins"] = inputs.batches.corpus.margins_fingerprint
    settings = {
        "objective": config.objective,
        "lora": config.lora.model_dump(),
        "train": config.train.model_dump(include={"batch_size", "limit", "shuffle", "seed"}),
        "optim": config.optim.model_dump(include={"name"}),
        "reference": config.reference.model_dump(include={"sync_every", "sync_alpha"})
        | {"from_data": config.reference.mode == "data"},
    }
    if inputs.policy.source.processor:
        settings["model"] = {"tune_vision": config.model.tune_vision}
    if config.optim.name == "adamw8bit":  # its scales belong to shards, so its state cannot be cut anew
        dims = ParallelDims.of(config.parallel, world.size())
        settings["parallel"] = {"shard": dims.shard * dims.context, "tensor": dims.tensor, "offload": dims.offload}
    return dict(json.loads(json.dumps({"fingerprints": fingerprints, "settings": settings})))


def check_same_run(recorded: dict[str, Any], identity: dict[str, Any], folder: object) -> None:
    changes = [
        f"{what} changed"
        for key, what in _FINGERPRINTED.items()
        if recorded["fingerprints"].get(key) != identity["fingerprints"].get(key)
    ]
    lora = LoraConfig().model_dump() | recorded["settings"]["lora"]  # a key that a run lacks had its default
    changes += differences(recorded["settings"] | {"lora": lora}, identity["settings"])
    if changes:
        raise InputError(
            f"Cannot resume {folder}: {'; '.join(changes)}. Restore what it was started with (see its "
            "config.yaml), or start a new run with another --out."
        )


def differences(before: Any, now: Any, key: str = "") -> Iterator[str]:
    """Keys that only a later release knows are no difference."""
    if isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        before, now = dict(enumerate(before)), dict(enumerate(now))
    if isinstance(before, dict) and isinstance(now, dict):
        renamed = before.get("name") != now.get("name")
        for name in ["name"] if renamed else before:
            yield from differences(before.get(name), now.get(name), f"{key}.{name}".lstrip("."))
    elif before != now:
        yield f"{key} was {json.dumps(before)} and is now {json.dumps(now)}"

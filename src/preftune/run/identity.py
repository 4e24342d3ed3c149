"""What a run is: the things that must not change when it is resumed."""

from __future__ import annotations

import json
from typing import Any

from preftune.core import world
from preftune.core.key_usage import Command, fixed_settings
from preftune.core.run_folder import RunFolder
from preftune.folders.lifecycle import check_unchanged
from preftune.models.config import LoraConfig
from preftune.parallel.dims import ParallelDims
from preftune.run.inputs import Inputs


def identify(inputs: Inputs) -> dict[str, Any]:
    """Return a run's fingerprints and its fixed settings, as its record stores them."""
    config = inputs.config
    reference = inputs.reference and inputs.reference.source
    fingerprints: dict[str, Any] = {
        "model": world.on_main(lambda: inputs.policy.source.fingerprint),
        "reference": world.on_main(lambda: reference.fingerprint) if reference else None,
        "data": inputs.batches.corpus.fingerprint,
    }
    if inputs.policy.source.rewards:
        fingerprints["margins"] = inputs.batches.corpus.margins_fingerprint
    settings = fixed_settings(config, Command.ONLINE if inputs.online else Command.OFFLINE)
    settings["reference"]["from_data"] = config.reference.mode == "data"
    applies = {"mix": inputs.mix, "model": inputs.policy.source.processor}
    settings = {name: values for name, values in settings.items() if applies.get(name, True)}
    if inputs.teacher is not None:
        fingerprints |= {"teacher": inputs.teacher.fingerprint, "teacher_context": inputs.contexts}
    if rehearsed := inputs.rehearsed:
        fingerprints["rehearsed"] = world.on_main(lambda: rehearsed.source.fingerprint)
    if inputs.mix:
        fingerprints["mix"] = {name: entry.corpus.fingerprint for name, entry in inputs.mix.items()}
    if online := inputs.online:
        fingerprints["columns"] = world.on_main(lambda: online.prompts.columns_digest)
    if config.optim.name == "adamw8bit":  # its scales belong to shards, so its state cannot be cut anew
        dims = ParallelDims.of(config.parallel, world.size())
        settings["parallel"] = {"shard": dims.shard * dims.context, "tensor": dims.tensor, "offload": dims.offload}
    return dict(json.loads(json.dumps({"fingerprints": fingerprints, "settings": settings})))


def check_same_run(folder: RunFolder, record: dict[str, Any], identity: dict[str, Any]) -> None:
    """Refuse to resume a run whose record has another identity."""
    lora = LoraConfig().model_dump() | record["settings"]["lora"]  # a key that a run lacks had its default
    then = {"mix": None, "rehearsed": None} | record["fingerprints"] | {"settings": record["settings"] | {"lora": lora}}
    check_unchanged(folder, then, identity["fingerprints"] | {"settings": identity["settings"]})

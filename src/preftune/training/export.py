"""A Hugging Face folder from any checkpoint, in one process."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.initialization import no_init_weights

from preftune.config import Config
from preftune.core.console import log
from preftune.core.errors import InputError
from preftune.core.run_folder import RunFolder
from preftune.scoring.engine import distinct_weights
from preftune.scoring.loading import load_model
from preftune.scoring.lora import merge_adapter
from preftune.scoring.saving import dtype_to_save, save_model
from preftune.scoring.source import find_model
from preftune.training.checkpoints import Checkpoint, Checkpoints
from preftune.training.result import write_result


def export_checkpoint(folder: RunFolder, config: Config, out: Path, which: str | int, merge: bool) -> None:
    record = folder.record()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not empty. Name a new or empty folder with --out.")
    if merge and not record["adapter"]:
        raise InputError(f"{folder.path} tuned every weight, so there is no adapter to merge. Leave out --merge.")
    checkpoint = _choose(Checkpoints(folder.checkpoints, config.checkpoint), str(which), config)
    dtype = getattr(torch, record["source_dtype"])

    model = _with_adapter(config, record) if record["adapter"] else _bare_model(config, folder, checkpoint)
    weights = distinct_weights(model)
    if record["adapter"]:
        weights = {name: weight.detach() for name, weight in model.named_parameters() if weight.requires_grad}
    rounding = checkpoint.load({f"weights/{name}": weight for name, weight in weights.items()})["rounding"]
    if merge:
        model, rounding = merge_adapter(model, dtype)
    if merge or not record["adapter"]:
        dtype = dtype_to_save(dtype, rounding)
    write_result(folder, out.absolute(), checkpoint.step, lambda draft: save_model(model, draft, dtype))
    log.info(f"Exported step {checkpoint.step}.")


def _choose(checkpoints: Checkpoints, which: str, config: Config) -> Checkpoint:
    every = checkpoints.all()
    if not every:
        raise InputError(f"{checkpoints.folder} holds no checkpoint. A finished run's result is its model folder.")
    if which == "last":
        found = checkpoints.newest_whole(set_aside=False)
        if found is None:
            raise InputError(f"Every checkpoint in {checkpoints.folder} is damaged.")
        return found
    if which == "best":
        candidates = [checkpoint for _, checkpoint in checkpoints.ranked()]
        problem = f"no checkpoint has a validation {config.checkpoint.metric}. Train with checkpoint.keep_best"
    else:
        candidates = [checkpoint for checkpoint in every if which in (str(checkpoint.step), checkpoint.folder.name)]
        problem = f"there is no checkpoint {which!r}. Name last, best"
    if not candidates:
        raise InputError(f"--checkpoint: {problem}, or name a step: {', '.join(str(c.step) for c in every)}.")
    if damage := candidates[0].damage():
        raise InputError(f"{candidates[0].folder} is damaged: {damage}. Name another with --checkpoint.")
    return candidates[0]


def _bare_model(config: Config, folder: RunFolder, checkpoint: Checkpoint) -> Any:
    """The structure alone: a fully tuned checkpoint holds every weight."""
    source = find_model(config.model.model_copy(update={"path": str(folder.companions), "revision": None}))
    with no_init_weights():
        model = AutoModelForCausalLM.from_config(
            source.config, dtype=torch.float32, trust_remote_code=config.model.trust_remote_code
        )
    model.tie_weights()
    # A config may claim a tie that the starting weights did not have.
    stored, distinct = checkpoint.tensor_names(), dict(model.named_parameters())
    for name, weight in list(model.named_parameters(remove_duplicate=False)):
        if name not in distinct and f"weights/{name}" in stored:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, torch.nn.Parameter(torch.empty_like(weight)))
    if (folder.companions / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder.companions)
    return model


def _with_adapter(config: Config, record: dict[str, Any]) -> Any:
    """The starting model in fp32, unquantised, with an adapter of the trained one's shape."""
    if config.model.path is None:
        raise InputError(
            "This run's base model was passed from Python, so it cannot be loaded again. "
            "Its adapter is in the run's model folder; for other checkpoints, train from a saved model."
        )
    source = find_model(config.model)
    if source.fingerprint != record["fingerprints"]["model"]:
        raise InputError(f"{config.model.path} has changed since this adapter was trained on it. Restore it.")
    return load_model(source, config.lora.model_copy(update={"quantize": None}), torch.device("cpu"), torch.float32)

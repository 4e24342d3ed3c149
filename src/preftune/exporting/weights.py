"""Load a run's checkpoint or result in fp32, and write it as a Hugging Face folder."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save_file
from transformers import AutoTokenizer

from preftune.config import Config
from preftune.core.console import log
from preftune.core.errors import InputError
from preftune.core.run_folder import RunFolder
from preftune.evaluation.stored_run import StoredRun
from preftune.folders.model_folder import model_damage, rounding_of, write_run_model
from preftune.folders.stored_runs import as_recorded
from preftune.models.carried import name_tensors_as_kept
from preftune.models.config import LoraConfig
from preftune.models.loading import ModelSpec, blank_model, load_model
from preftune.models.lora import merge_adapter
from preftune.models.precision import DTYPES, Precision, dtype_name
from preftune.models.reward_head import as_reward_model
from preftune.models.saving import distinct_weights, rounded_whole_weights, save_model
from preftune.models.source import ModelSource, find_model
from preftune.sampling.episodes.response_template import add_response_template
from preftune.setup.policy import find_moved_model
from preftune.training.checkpoints import Checkpoint, Checkpoints


def choose_checkpoint(run: StoredRun, config: Config, which: str) -> Checkpoint | None:
    """Return the checkpoint to export, or None for the final weights where only `model/` has them."""

    checkpoints, record = Checkpoints(run.folder.checkpoints, config.checkpoint), run.folder.record()
    if which != "last" or (record["status"] != "finished" and record.get("model_step") != record["steps"]):
        return checkpoints.choose(which)
    final = next((one for one in checkpoints.all() if one.step == run.final_step), None)
    if final is not None and (damage := final.damage()):
        log.warning(f"{final.folder} is damaged: {damage}. Exporting the same step from {run.folder.model}.")
        return None
    return final


def write_weights(
    folder: RunFolder, config: Config, out: Path, checkpoint: Checkpoint | None, merge: bool, served: str | None
) -> Any:
    """Write the weights to `out` in the dtype `served`, or else the run's own. Return the model, still in fp32."""

    record = folder.record()
    if checkpoint is None:
        model, step = _from_result(folder, config, merge), StoredRun.of(folder).final_step
        if (
            served == "fp32"
            and record["source_dtype"] != "float32"
            and not (record["adapter"] or folder.exact_model.is_dir())
        ):
            log.info("The run kept no checkpoint, so these are the weights of its model folder, as they were rounded.")
    else:
        model, step = _from_checkpoint(folder, config, checkpoint, merge), checkpoint.step
    rounding = rounding_of(record, DTYPES[served] if served else None)
    if merge:
        for name, rounded in rounded_whole_weights(model, model.state_dict(), rounding).items():
            model.get_parameter(name).data.copy_(rounded)
        # The forward pass never rounded the sum of the base and the adapter.
        model, rounding = merge_adapter(model), replace(rounding, forward=torch.float32)
    if not all(weight.detach().to(rounding.dtype).isfinite().all() for weight in model.parameters()):
        raise InputError(f"Some weights are too large for {dtype_name(rounding.dtype)}. Export with --dtype fp32.")

    def save(draft: Path) -> None:
        save_model(model, draft, rounding)
        add_response_template(draft)
        if served and (file := draft / "adapter_model.safetensors").exists():  # whose matrices are saved in fp32
            save_file(
                {name: rounding(name, one) for name, one in load(file.read_bytes()).items()}, file, {"format": "pt"}
            )

    write_run_model(folder, out, step, save)
    log.info(f"Exported step {step}.")
    return model


def _source(folder: RunFolder, config: Config, path: Path | None) -> ModelSource:
    """Look up the model at `path`, or else the run's starting model, with the class that the run trained."""

    record = folder.record()
    if path is None:
        source = find_moved_model(config.model, folder)
    else:
        base = _source(folder, config, None).base if record["adapter"] else None
        source = find_model(config.model.model_copy(update={"path": str(path), "revision": None}), adapter_base=base)
        source = as_recorded(source, record)
    if record.get("reward_model"):
        trusted = config.model.trust_remote_code
        source, _ = as_reward_model(
            source, AutoTokenizer.from_pretrained(folder.base_files / "tokenizer", trust_remote_code=trusted)
        )
    if path is None and source.fingerprint != record["fingerprints"]["model"]:
        raise InputError(f"{config.model.path} has changed since this adapter was trained on it. Restore it.")
    return source


def _spec(source: ModelSource, lora: LoraConfig, merge: bool) -> ModelSpec:
    """Return how to load the model for export. To merge an adapter, the base is quantised as it was in training."""

    lora = lora if merge else lora.model_copy(update={"quantize": None})
    return ModelSpec(source, lora, torch.device("cpu"), Precision(), for_merging=merge)


def _from_checkpoint(folder: RunFolder, config: Config, checkpoint: Checkpoint, merge: bool) -> Any:
    """Load a checkpoint as a model in fp32."""

    adapter = folder.record()["adapter"]
    # A fully tuned checkpoint holds every weight, so it needs only the config that the run kept.
    source = _source(folder, config, None if adapter else folder.base_files)
    spec = _spec(source, config.lora, merge)
    if adapter:
        model = load_model(spec)
        model.active_peft_config.base_model_name_or_path = source.portable_base  # where it lies now
        weights = {name: weight.detach() for name, weight in model.named_parameters() if weight.requires_grad}
    else:
        model = blank_model(spec, {name.removeprefix("weights/") for name in checkpoint.tensor_names()})
        name_tensors_as_kept(model, folder.base_files)
        weights = distinct_weights(model)
    checkpoint.load_weights(weights)
    if not all(weight.isfinite().all() for weight in weights.values() if weight.is_floating_point()):
        raise InputError(f"{checkpoint.folder} has weights that are NaN or infinite. Name another with --checkpoint.")
    if not checkpoint.is_healthy():
        log.warning(f"The weights of step {checkpoint.step} may have diverged. --checkpoint names an earlier step.")
    return model


def _from_result(folder: RunFolder, config: Config, merge: bool) -> Any:
    """Load a finished run's model in fp32."""

    if damage := model_damage(folder):
        raise InputError(f"{folder.model} is damaged: {damage}. The run has no checkpoint, so train it again.")
    source = _source(folder, config, folder.model_to_continue)
    model = load_model(_spec(source, LoraConfig(quantize=config.lora.quantize), merge))
    if source.has_adapter:
        model.active_peft_config.base_model_name_or_path = source.portable_base
    return model

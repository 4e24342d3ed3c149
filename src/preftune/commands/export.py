"""`preftune export`: a Hugging Face folder or a GGUF file from any checkpoint, in one process."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from preftune.config import Config, load_config, load_run_config
from preftune.core.console import log
from preftune.core.errors import InputError, RunError, first_line
from preftune.core.new_output import check_new_folder, new_folder
from preftune.core.run_folder import RunFolder
from preftune.data import DataConfig
from preftune.evaluation.stored_run import StoredRun, weights_fingerprint
from preftune.folders.export_guard import refuse_harmed, say_evidence, weigh_evidence
from preftune.gguf.programs import Converter, find_server, gguf_type
from preftune.models.config import LoraConfig

if TYPE_CHECKING:
    from preftune.models.loading import ModelSpec
    from preftune.models.source import ModelSource
    from preftune.training.checkpoints import Checkpoint

_DTYPE_NAMES = {
    "bf16": "bf16",
    "bfloat16": "bf16",
    "fp16": "fp16",
    "float16": "fp16",
    "fp32": "fp32",
    "float32": "fp32",
}


def export(
    run: Path,
    out: Path,
    checkpoint: str | int,
    merge: bool,
    settings: dict[str, Any],
    overrides: Sequence[str] = (),
    dtype: Any = None,
    rows: Any = None,
    force: bool = False,
) -> Path:
    """With `dtype`, the run's held-out data is scored again in it, or else the data in `settings` or `rows`."""
    if other := [key for key in overrides if not key.startswith(("model.", "data."))]:
        raise InputError(f"{other[0]}: an export takes only model and data settings, such as model.path.")
    asked = load_config(None, settings, overrides)
    names_data = rows is not None or any(asked.data.model_dump(exclude_defaults=True))
    if dtype is None and names_data:
        raise InputError("An export reads data only to score it in another precision. Add --dtype, or leave it out.")
    kind = None if dtype is None else gguf_type(str(dtype))
    if dtype is not None and not (dtype := kind or _DTYPE_NAMES.get(str(dtype).removeprefix("torch."))):
        raise InputError("--dtype: expected bf16, fp16, fp32, or a type of llama.cpp's: q8_0, q4_k_m, gguf-f16, ...")
    if dtype and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("preftune export runs in one process. Start it without torchrun.")
    stored = StoredRun.open(run, takes_rounds=True)
    folder, out = stored.folder, out.expanduser()
    record, config = folder.record(), load_run_config(folder.config_file, settings, overrides)
    check_new_folder(out)
    converter = None if kind is None else _converter(kind, record)
    merge = merge or (record["adapter"] and (kind is not None or _needs_merging(folder, config, dtype)))
    if merge and not record["adapter"]:
        raise InputError(f"{folder.path} tuned every weight, so there is no adapter to merge. Leave out --merge.")
    if record["adapter"] and config.model.path is None:
        raise InputError(
            "This run's base model was passed from Python, so it cannot be loaded again. "
            "Its adapter is in the run's model folder; for other checkpoints, train from a saved model."
        )
    from preftune.folders.model_card import write_card
    from preftune.folders.model_folder import WriteError

    chosen = _chosen(stored, config, str(checkpoint))
    evaluations = weigh_evidence(stored, chosen, force)
    rescoring = None
    if dtype not in (None, "fp32"):
        from preftune.commands.rescoring import Rescoring

        try:
            rescoring = Rescoring(stored, asked, config, rows)
        except InputError as error:
            if names_data:
                raise
            log.warning(f"What {dtype} costs this model is not measured. {error}")
    try:
        with new_folder(out) as draft:
            staged, saved_as = draft, dtype
            if kind is not None:
                staged, saved_as = draft.with_name("staged"), _staging_dtype(kind, record)
            model = _write(folder, config, staged, chosen, merge, saved_as)
            # `preftune eval --model` may have judged an earlier export of these very weights.
            more = [one for one in stored.evaluations([weights_fingerprint(staged)]) if one not in evaluations]
            refuse_harmed(stored, more, force)
            say_evidence(stored, evaluations := evaluations + more)
            if rescoring is not None:
                rescoring.score_exact(model, merge)
            del model
            if kind is not None and converter is not None:
                file = _write_gguf(converter, config, staged, str(saved_as), kind, draft)
                if rescoring is not None:
                    rescoring.finish_gguf(file, kind, converter, force)
            elif rescoring is not None:
                rescoring.finish(draft, str(dtype))
            write_card(
                folder, draft, stored.final_step if chosen is None else chosen.step, stored.verdicts(evaluations)
            )
    except (OSError, WriteError) as error:
        reason = first_line(error.__cause__ or error).rstrip(".")
        raise RunError(
            f"Cannot write {out}: {reason}. The run is unchanged: make room, or name another --out."
        ) from error
    return out


def _chosen(run: StoredRun, config: Config, which: str) -> Checkpoint | None:
    """Return the checkpoint to export, or None for the final weights where only `model/` has them."""
    from preftune.training.checkpoints import Checkpoints

    checkpoints, record = Checkpoints(run.folder.checkpoints, config.checkpoint), run.folder.record()
    if which != "last" or (record["status"] != "finished" and record.get("model_step") != record["steps"]):
        return checkpoints.choose(which)
    final = next((one for one in checkpoints.all() if one.step == run.final_step), None)
    if final is not None and (damage := final.damage()):
        log.warning(f"{final.folder} is damaged: {damage}. Exporting the same step from {run.folder.model}.")
        return None
    return final


def _needs_merging(folder: RunFolder, config: Config, dtype: str | None) -> bool:
    """Return whether the adapter would lose its update. peft adds one on stacked experts to the base's own weights."""
    described = folder.model / "adapter_config.json"
    on_experts = config.lora.experts or (
        described.exists() and json.loads(described.read_bytes()).get("target_parameters")
    )
    if not on_experts or dtype == "fp32" or (dtype is None and folder.record()["source_dtype"] == "float32"):
        return False
    log.info(
        "The adapter is merged into its base, since peft would round its update away in 16-bit experts. "
        "For the adapter alone, to be loaded in fp32, add --dtype fp32."
    )
    return True


def _converter(kind: str, record: dict[str, Any]) -> Converter:
    if record.get("reward_model"):
        raise InputError("--dtype: a reward model writes no text, so it is not exported as GGUF. Use bf16 or fp16.")
    converter = Converter.find()
    converter.check_type(kind)
    find_server()
    return converter


def _staging_dtype(kind: str, record: dict[str, Any]) -> str:
    import torch

    from preftune.gguf.models import staging_dtype

    return staging_dtype(kind, getattr(torch, record["source_dtype"]))


def _write_gguf(converter: Converter, config: Config, staged: Path, dtype: str, kind: str, out: Path) -> Path:
    from preftune.data.prompts import end_of_turn
    from preftune.gguf.modelfile import modelfile
    from preftune.models.source import find_model, load_tokenizer
    from preftune.setup.sampling import stop_tokens

    source = find_model(config.model.model_copy(update={"path": str(staged), "revision": None, "tokenizer": None}))
    tokenizer = load_tokenizer(source)
    stops = stop_tokens(DataConfig(), source, tokenizer)  # the folder's template is that of training
    if source.config.get_text_config() is not source.config:
        log.warning("The GGUF file holds the language model alone, and reads no pictures.")
    out.mkdir()
    file, ending = out / f"model-{kind}.gguf", end_of_turn(DataConfig(), tokenizer)
    converter.convert(
        staged, dtype, kind, file, sorted(stops - {tokenizer.eos_token_id}, key=lambda one: one != ending)
    )
    (out / "Modelfile").write_text(modelfile(file.name, tokenizer, stops), encoding="utf-8", newline="\n")
    shutil.rmtree(staged)
    return file


def _source(folder: RunFolder, config: Config, path: Path | None) -> ModelSource:
    """The model at `path`, or else the one that the run started from, in the class that the run trained."""
    from transformers import AutoTokenizer

    from preftune.folders.stored_runs import as_recorded
    from preftune.models.reward_head import as_reward_model
    from preftune.models.source import find_model
    from preftune.setup.policy import find_moved_model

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
    """An adapter is merged into the base that it was trained on, with any error that quantising gave that."""
    import torch

    from preftune.models.loading import ModelSpec
    from preftune.models.precision import Precision

    lora = lora if merge else lora.model_copy(update={"quantize": None})
    return ModelSpec(source, lora, torch.device("cpu"), Precision(), for_merging=merge)


def _from_checkpoint(folder: RunFolder, config: Config, checkpoint: Checkpoint, merge: bool) -> Any:
    """The model in fp32."""

    from preftune.models.carried import name_tensors_as_kept
    from preftune.models.loading import blank_model, load_model
    from preftune.models.saving import distinct_weights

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
    """A finished run's result, in fp32."""

    from preftune.folders.model_folder import model_damage
    from preftune.models.loading import load_model

    if damage := model_damage(folder):
        raise InputError(f"{folder.model} is damaged: {damage}. The run has no checkpoint, so train it again.")
    source = _source(folder, config, folder.model_to_continue)
    model = load_model(_spec(source, LoraConfig(quantize=config.lora.quantize), merge))
    if source.has_adapter:
        model.active_peft_config.base_model_name_or_path = source.portable_base
    return model


def _write(
    folder: RunFolder, config: Config, out: Path, checkpoint: Checkpoint | None, merge: bool, served: str | None
) -> Any:
    """Returns the model, still in fp32."""
    import torch
    from safetensors.torch import load, save_file

    from preftune.folders.model_folder import rounding_of, write_run_model
    from preftune.models.lora import merge_adapter
    from preftune.models.precision import DTYPES, dtype_name
    from preftune.models.saving import rounded_whole_weights, save_model
    from preftune.sampling.episodes.response_template import add_response_template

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

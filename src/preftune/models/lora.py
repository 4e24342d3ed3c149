"""LoRA adapters through peft, and quantised bases through bitsandbytes."""

from __future__ import annotations

import importlib.util
import warnings
from typing import Any

import torch
from torch import nn

from preftune.core.errors import InputError, did_you_mean
from preftune.models.config import LoraConfig
from preftune.models.saving import WeightSample, rounding_share
from preftune.models.source import ModelSource, explained

_ALL_LINEAR = "all-linear"


def check_lora(source: ModelSource, lora: LoraConfig) -> None:
    if source.has_adapter and lora.rank is not None:
        raise InputError(
            "The model is already an adapter, which trains on with its own rank: remove lora.rank. "
            "To start a new adapter on top of it, merge it first (preftune export --merge)."
        )
    if lora.quantize is None:
        return
    if not source.trains_adapter(lora):
        raise InputError("lora.quantize freezes the base model, so it needs an adapter: set lora.rank, such as 16.")
    if source.loaded is not None:
        raise InputError("lora.quantize applies as weights load: pass the model's path, or quantise it yourself.")


def target_modules(model: Any, lora: LoraConfig) -> list[str]:
    """Every name must match: peft passes over a misspelt one when another matches."""
    wanted = [lora.targets] if isinstance(lora.targets, str) else lora.targets or [_ALL_LINEAR]
    head = model.get_output_embeddings()
    weighted = {name: module for name, module in model.named_modules() if hasattr(module, "weight")}
    targets: set[str] = set()
    for target in wanted:
        if target == _ALL_LINEAR:
            linear = [name for name, module in weighted.items() if _is_linear(module) and module is not head]
            targets.update(_short_name(name, set(weighted) - set(linear)) for name in linear)
        elif any(f".{name}".endswith(f".{target}") for name in weighted):
            targets.add(target)
        else:
            leaves = {name.rpartition(".")[2] for name, module in weighted.items() if module.weight.ndim == 2}
            raise InputError(
                f"lora.targets: the model has no layer {target!r}. {did_you_mean(target, {*leaves, _ALL_LINEAR})}"
            )
    return sorted(targets)


def attach_adapter(model: Any, source: ModelSource, lora: LoraConfig) -> Any:
    if lora.rank is None and source.adapter is None:
        return model
    import peft  # slow to import, and full tuning has no use for it

    with warnings.catch_warnings():
        # peft corrects the first itself. The second is about merging, before which we untie.
        warnings.filterwarnings("ignore", message=".*(fan_in_fan_out|tie_word_embeddings).*")
        if source.adapter is not None:
            with explained(f"{source.key}: cannot load the adapter {source.adapter}"):
                warnings.filterwarnings("error", message="Found missing adapter keys")
                folder = str(source.adapter_files[0].parent)
                adapted = peft.PeftModel.from_pretrained(model, folder, is_trainable=True)
            if adapted.active_peft_config.is_prompt_learning:
                raise InputError(f"{source.key}: {source.adapter} is a prompt adapter. Name a LoRA adapter.")
            return adapted
        assert lora.rank is not None
        config = peft.LoraConfig(
            task_type="CAUSAL_LM" if hasattr(model, "prepare_inputs_for_generation") else None,
            r=lora.rank,
            lora_alpha=lora.alpha or 2 * lora.rank,
            target_modules=target_modules(model, lora),
        )
        with explained("lora.targets", "Name linear or embedding layers."):
            return peft.get_peft_model(model, config, revision=source.base_revision)


def merge_adapter(adapted: Any, dtype: torch.dtype) -> tuple[Any, float]:
    """The plain model, and the share of the adapter's effect that a cast to `dtype` would lose."""
    model = adapted.get_base_model()
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    if getattr(model.config, "tie_word_embeddings", False) and any(hasattr(end, "base_layer") for end in ends):
        # An adapter on one end of a tied pair must not reach the other.
        head = getattr(ends[1], "base_layer", ends[1])
        head.weight = nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = False
    before = WeightSample({name.replace(".base_layer", ""): weight for name, weight in model.named_parameters()})
    merged = adapted.merge_and_unload()
    return merged, rounding_share(*before.squared_errors(dict(merged.named_parameters()), dtype))


def check_quantizer(lora: LoraConfig) -> None:
    if lora.quantize is not None and importlib.util.find_spec("bitsandbytes") is None:
        raise InputError("lora.quantize needs bitsandbytes: install preftune with its qlora extra.")


def quantization(lora: LoraConfig, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """Arguments for `from_pretrained`."""
    if lora.quantize is None:
        return {}
    check_quantizer(lora)
    from transformers import BitsAndBytesConfig

    if lora.quantize == "4bit":
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    else:
        # Outlier columns are picked for each forward pass, which would tie scores to the packing.
        config = BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0)
    return {"quantization_config": config, "device_map": {"": device}}


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


def _short_name(name: str, others: set[str]) -> str:
    leaf = name.rpartition(".")[2]
    return name if any(f".{other}".endswith(f".{leaf}") for other in others) else leaf

"""A source's weights into memory, ready to train or to score."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.utils import logging as transformers_logging

from preftune.core.console import log
from preftune.core.errors import InputError
from preftune.scoring.config import LoraConfig
from preftune.scoring.lora import attach_adapter, quantization, target_modules
from preftune.scoring.source import ModelSource, explained

_EXPERT_COUNTS = "num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts", "router_aux_loss_coef"


def load_model(source: ModelSource, lora: LoraConfig, device: torch.device, dtype: torch.dtype) -> Any:
    """Weights that train are fp32. A frozen base under an adapter is held in `dtype`, the compute precision."""
    adapted = source.trains_adapter(lora)
    if source.loaded is None:
        model = _load_base(source, lora, device, dtype if adapted else torch.float32)
    else:
        model = source.loaded
        if dtype == torch.float32 or not adapted:
            for parameter in model.parameters():
                if parameter.dtype in (torch.bfloat16, torch.float16):
                    parameter.data = parameter.data.float()
    model = attach_adapter(model, source, lora)
    for parameter in model.parameters():
        if parameter.requires_grad:
            # Fused optimisers and checkpoints take a weight and its gradient as rows in order.
            narrow = parameter.dtype in (torch.bfloat16, torch.float16)
            parameter.data = (parameter.data.float() if narrow else parameter.data).contiguous()
    return model if getattr(model, "is_quantized", False) else model.to(device)


def empty_model(source: ModelSource) -> Any:
    """The base model's structure on the meta device, which takes no memory."""
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(
            copy.deepcopy(source.config),
            dtype=torch.float32,
            trust_remote_code=source.settings.trust_remote_code,
        )


def _load_base(source: ModelSource, lora: LoraConfig, device: torch.device, dtype: torch.dtype) -> Any:
    assert source.base is not None
    transformers_logging.disable_progress_bar()
    with explained(f"{source.key}: cannot load the weights of {source.base}"):
        model, loading = AutoModelForCausalLM.from_pretrained(
            # An adapter records this name, and must find its base from any folder.
            str(Path(source.base).resolve()) if Path(source.base).is_dir() else source.base,
            revision=source.base_revision,
            dtype=dtype,
            trust_remote_code=source.settings.trust_remote_code,
            use_safetensors=source.weight_files[0].suffix == ".safetensors",
            output_loading_info=True,
            **quantization(lora, device, dtype),
        )
    if missing := sorted(loading["missing_keys"]):
        raise InputError(
            f"{source.key}: {source.base} lacks {len(missing)} of {type(model).__name__}'s weights, such as "
            f"{missing[0]}, which would start out random. Name a whole causal language model."
        )
    return model


def check_trainable(source: ModelSource, lora: LoraConfig) -> None:
    if generation := getattr(source.loaded, "generation_config", None):
        with explained("model: its generation_config could not be saved", "Set do_sample=True, or unset the rest."):
            generation.validate(strict=True)
    if lora.rank is not None:
        if lora.targets is not None:
            target_modules(empty_model(source) if source.loaded is None else source.loaded, lora)
    elif getattr(source.config, "quantization_config", None) and not source.has_adapter:
        raise InputError("The model is quantised, so only an adapter on it can train: set lora.rank, such as 16.")
    elif source.loaded is not None and not any(weight.requires_grad for weight in source.loaded.parameters()):
        raise InputError("Every weight of the loaded model is frozen. Load an adapter with is_trainable=True.")


def mention_limits(source: ModelSource, longest: int) -> None:
    """Say where this architecture is not trained as its users may assume."""
    config = source.config.get_text_config()
    if any(getattr(config, key, None) for key in _EXPERT_COUNTS):
        log.info("The experts' balancing loss is not applied: it would tie the result to how a batch is packed.")
    rope = getattr(config, "rope_parameters", None) or {}
    switch = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
    if switch and longest > switch:
        log.warning(
            f"This model changes its position encoding for a whole forward pass that goes past {switch} tokens, "
            f"so shorter sequences beside a longer one score differently. Set data.max_tokens={switch} to avoid it."
        )

"""What preftune knows of architectures: a checkpoint's class, its parts, and which layers can share a prefix."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, PreTrainedModel

from preftune.core.errors import InputError

AUTO_CLASS = AutoModelForCausalLM
_SHARING_LAYERS = {"full_attention", "sliding_attention"}
_CONTEXT_KEYS = "max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "block_size"
_EXPERT_KEYS = "num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts", "router_aux_loss_coef"


def model_class(config: Any) -> type | None:
    """The class that a checkpoint loads as, unless it comes with code of its own."""
    return MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)


def is_causal_lm(config: Any, trust_remote_code: bool) -> bool:
    remote = trust_remote_code and AUTO_CLASS.__name__ in (getattr(config, "auto_map", None) or {})
    return not config.is_encoder_decoder and (remote or model_class(config) is not None)


def from_config(config: Any, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    return AUTO_CLASS.from_config(copy.deepcopy(config), dtype=dtype, trust_remote_code=trust_remote_code)


def unwrapped(model: Any) -> Any:
    """The transformers model inside a PEFT one. Its layers hold the adapters."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def decoder(model: Any) -> nn.Module:
    """The part that turns token ids into the head's input."""
    model = unwrapped(model)
    if model.base_model is model:
        raise NotImplementedError("it has no decoder apart from its head")
    return model.base_model


def towers(model: Any) -> list[nn.Module]:
    """The encoders of images or sound, which are models with a config of their own."""
    config = unwrapped(model).config
    own = type(config), type(config.get_text_config())
    return [part for part in model.modules() if isinstance(part, PreTrainedModel) and type(part.config) not in own]


def module_lists(model: Any) -> list[nn.ModuleList | nn.Sequential]:
    in_towers = {part for tower in towers(model) for part in tower.modules()}
    return [m for m in model.modules() if isinstance(m, nn.ModuleList | nn.Sequential) and m not in in_towers]


def blocks(model: Any) -> nn.ModuleList | nn.Sequential:
    """The decoder's list of blocks: as long as the config says or, where it does not say, the largest."""
    lists = module_lists(model)
    if not lists:
        raise InputError(
            f"{type(model).__name__} has no list of blocks, which model.recompute, model.compile and "
            "sharding work on. Turn them off, or keep its blocks in an nn.ModuleList."
        )
    depth = getattr(unwrapped(model).config.get_text_config(), "num_hidden_layers", None)
    return max(lists, key=lambda found: (len(found) == depth, sum(weight.numel() for weight in found.parameters())))


def head(model: Any) -> tuple[nn.Module, float, float | None]:
    """The output layer, with the scale and the soft cap that the config gives its logits."""
    config, module = model.config.get_text_config(), model.get_output_embeddings()
    if module is None:
        raise NotImplementedError("it names no output embedding")
    scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
    return module, scale, getattr(config, "final_logit_softcapping", None)


def unshared_layers(config: Any) -> list[str]:
    """The kinds of layer in this model that are not known to read a tree, such as convolutions."""
    return sorted(set(getattr(config.get_text_config(), "layer_types", None) or ()) - _SHARING_LAYERS)


def context_length(config: Any) -> int | None:
    lengths = (getattr(config.get_text_config(), key, None) for key in _CONTEXT_KEYS)
    return next((length for length in lengths if isinstance(length, int) and length > 0), None)


class Dimensions(NamedTuple):
    layers: int
    width: int
    query_width: int  # over all heads
    key_width: int
    mlp_width: int  # that one token passes through
    vocab_size: int
    active_experts: float  # the share of the experts that one token uses; 1 without experts


def dimensions(config: Any) -> Dimensions:
    """Where a config does not say, they are those of a usual transformer."""
    text = config.get_text_config()

    def first(*keys: str, otherwise: int) -> int:
        return next((value for key in keys if isinstance(value := getattr(text, key, None), int) and value), otherwise)

    width, heads = first("hidden_size", otherwise=1024), first("num_attention_heads", otherwise=1)
    head_width, mlp = first("head_dim", otherwise=width // heads), first("intermediate_size", otherwise=4 * width)
    experts, used = first(*_EXPERT_KEYS, otherwise=1), first("num_experts_per_tok", otherwise=1)
    if experts > 1:
        mlp = used * (first("moe_intermediate_size", otherwise=mlp) + width // 2)  # each also copies its input
    keys = first("num_key_value_heads", otherwise=heads) * head_width
    layers = first("num_hidden_layers", otherwise=1)
    return Dimensions(layers, width, heads * head_width, keys, mlp, text.vocab_size, min(used / experts, 1))


def pin_experts_kernel(model: Any) -> None:
    """transformers' `auto` picks a kernel by the number of tokens, and a compiled block would compile for each."""
    config = unwrapped(model).config.get_text_config()
    if getattr(config, "_experts_implementation", None) == "auto":
        config._experts_implementation = "grouped_mm"


def has_experts(config: Any) -> bool:
    return any(getattr(config.get_text_config(), key, None) for key in _EXPERT_KEYS)

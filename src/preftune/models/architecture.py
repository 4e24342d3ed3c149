"""What preftune knows of architectures: a checkpoint's class, its parts, and which layers can share a prefix."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel

from preftune.core.errors import InputError
from preftune.models.private.transformers import model_class

# Kinds of layer, as configs name them. The stateful ones carry a state along a sequence, and need all of a tree's row.
_TOKENWISE_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "mlp", "moe"}
_STATEFUL_LAYERS = {"conv", "linear_attention", "hybrid"}
_LOGIT_SCALE_KEYS = "logit_scale", "lm_head_multiplier", "logits_scaling"
_CONTEXT_KEYS = "max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "block_size"
_EXPERT_KEYS = "num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts", "router_aux_loss_coef"
GROUPED_WIDTH = 8  # grouped products take multiples of it


def auto_class(config: Any, text_only: bool = False) -> Any:
    """Return the Auto class that loads a checkpoint as the class it was saved from.

    For some multimodal checkpoints, AutoModelForCausalLM loads only the decoder. `text_only` asks for that.
    """
    whole, text = (model_class(config, auto) for auto in (AutoModelForImageTextToText, AutoModelForCausalLM))
    if whole is None or (text is not None and (text_only or text.__name__ in (config.architectures or ()))):
        return AutoModelForCausalLM
    return AutoModelForImageTextToText


def is_causal_lm(config: Any, trust_remote_code: bool) -> bool:
    """Return whether the config describes a causal language model that can be loaded."""
    auto = auto_class(config)
    remote = trust_remote_code and auto.__name__ in (getattr(config, "auto_map", None) or {})
    return not config.is_encoder_decoder and (remote or model_class(config, auto) is not None)


def stores_classifier(config: Any) -> bool:
    """Return whether the checkpoint was saved from a sequence classifier."""
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def is_classifier(model: Any) -> bool:
    """Return whether the model is a decoder with a `score` head, which rates a sequence at its last token."""
    model = unwrapped(model)
    return type(model).__name__.endswith("ForSequenceClassification") and hasattr(model, "score")


def output_layer(model: Any) -> Any:
    """Return the model's last layer: a classifier's `score` head, or else the language-model head."""
    return unwrapped(model).score if is_classifier(model) else model.get_output_embeddings()


def unwrapped(model: Any) -> Any:
    """Return the transformers model inside a PEFT model, or any other model unchanged.

    Its layers keep their adapters.
    """
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def decoder(model: Any) -> nn.Module:
    """Return the module that turns token ids into the head's input."""
    model = unwrapped(model)
    if model.base_model is not model:
        return model.base_model
    for inner in language_model(model).children():  # Llama 4 misnames the child that holds it
        if isinstance(inner, PreTrainedModel):
            return inner
    raise NotImplementedError("it has no decoder apart from its head")


def language_model(model: Any) -> Any:
    """Return the part of a multimodal model that its text config describes, or the whole of a text model."""
    model = unwrapped(model)
    text = type(model.config.get_text_config())
    return next(
        (part for part in model.modules() if isinstance(part, PreTrainedModel) and type(part.config) is text), model
    )


def towers(model: Any) -> list[nn.Module]:
    """Return the modules that text never passes through: image and audio encoders, and their projectors."""
    model = unwrapped(model)
    text = language_model(model)
    if text is model:
        return []
    used = {
        *text.modules(),
        *(
            part
            for end in (model.get_input_embeddings(), output_layer(model))
            if end is not None
            for part in end.modules()
        ),
    }

    def unused(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            if used.isdisjoint(child.modules()):
                yield child
            elif child not in used:
                yield from unused(child)

    return list(unused(model))


def vision_parts(model: Any, which: str) -> list[nn.Module]:
    """Return the modules that a value of `model.tune_vision` selects.

    The projector is a sibling of the vision encoder or, in Qwen's models, its last part.
    """
    names = {module: name for name, module in unwrapped(model).named_modules()}
    seeing = [tower for tower in towers(model) if "audio" not in names[tower] and which != "none"]
    if which == "all":
        return seeing
    beside = [tower for tower in seeing if not isinstance(tower, PreTrainedModel)]
    return beside or [part for tower in seeing for name, part in tower.named_children() if "merger" in name]


def two_way_layers(config: Any) -> Literal["all", "sliding"] | None:
    """Return which layers attend in both directions among an image's tokens, or None. The self-check verifies this."""
    if getattr(config.get_text_config(), "use_bidirectional_attention", None) == "vision":
        return "sliding"
    return "all" if config.model_type == "gemma3" else None


def text_modules(model: Any) -> dict[str, nn.Module]:
    """Return all modules outside the image and audio towers, by name."""
    in_towers = {part for tower in towers(model) for part in tower.modules()}
    return {name: module for name, module in model.named_modules() if module not in in_towers}


def stacked_experts(model: Any) -> dict[str, nn.Module]:
    """Return, by name, the modules that hold all of a layer's experts in 3-D weights."""
    return {
        name: module
        for name, module in text_modules(model).items()
        if hasattr(module, "num_experts") and any(weight.ndim == 3 for weight in module.parameters(recurse=False))
    }


def is_grouped(experts: nn.Module) -> bool:
    """Return whether the experts use transformers' expert interface, with weights that suit grouped matmuls."""
    stacks = (weight for weight in experts.parameters(recurse=False) if weight.ndim == 3)
    return hasattr(experts, "has_gate") and all(
        weight.is_floating_point() and weight.element_size() > 1 and size % GROUPED_WIDTH == 0
        for weight in stacks
        for size in weight.shape[1:]
    )


def module_lists(model: Any) -> list[nn.ModuleList | nn.Sequential]:
    """Return every `ModuleList` and `Sequential` outside the image and audio towers."""
    return [module for module in text_modules(model).values() if isinstance(module, nn.ModuleList | nn.Sequential)]


def blocks(model: Any) -> nn.ModuleList | nn.Sequential:
    """Return the decoder's list of blocks: the largest list whose length matches the config, or else the largest."""
    lists = module_lists(model)
    if not lists:
        raise InputError(
            f"{type(model).__name__} has no list of blocks, which model.recompute, model.compile and "
            "sharding work on. Turn them off, or keep its blocks in an nn.ModuleList."
        )
    depth = getattr(unwrapped(model).config.get_text_config(), "num_hidden_layers", None)
    return max(lists, key=lambda found: (len(found) == depth, sum(weight.numel() for weight in found.parameters())))


def head(model: Any) -> tuple[nn.Module, float, float | None]:
    """Return the output layer, with the scale and the soft cap that the config gives its logits."""
    config, module = model.config.get_text_config(), model.get_output_embeddings()
    if module is None:
        raise NotImplementedError("it names no output embedding")
    times, also, over = (getattr(config, key, None) or 1.0 for key in _LOGIT_SCALE_KEYS)
    return module, times * also / over, getattr(config, "final_logit_softcapping", None)


def stateful_layers(config: Any) -> list[str]:
    """Return the model's layer types that mix tokens by other means than attention."""
    return sorted(set(getattr(config.get_text_config(), "layer_types", None) or ()) - _TOKENWISE_LAYERS)


def unshared_layers(config: Any) -> list[str]:
    """Return the stateful layer types that are not known to work with shared prefixes.

    They are judged by name, because a short self-check would miss a layer that, say, attends to the nearest keys only.
    """
    return [kind for kind in stateful_layers(config) if kind not in _STATEFUL_LAYERS]


def reuses_keys(config: Any) -> bool:
    """Return whether later layers attend to the keys and values of earlier ones."""
    return bool(getattr(config.get_text_config(), "num_kv_shared_layers", 0))


def context_length(config: Any) -> int | None:
    """Return the model's context length in tokens, or None if the config gives none."""
    lengths = (getattr(config.get_text_config(), key, None) for key in _CONTEXT_KEYS)
    return next((length for length in lengths if isinstance(length, int) and length > 0), None)


def rope_switches(config: Any) -> list[tuple[int, bool]]:
    """Return each length beyond which RoPE's scaling changes, with whether it keeps changing as the length grows."""
    text, switches = config.get_text_config(), []
    rope = getattr(text, "rope_parameters", None) or {}
    for own in [rope, *(part for part in rope.values() if isinstance(part, dict))]:  # some are by kind of layer
        if own.get("rope_type") == "longrope":
            switches.append((own["original_max_position_embeddings"], False))
        elif "dynamic" in own.get("rope_type", ""):
            switches.append((text.max_position_embeddings, True))
    return switches


def layer_sizes(config: Any, key: str) -> set[int]:
    """Return the values of the size `key` across layers. If layers differ, transformers gives none for the model."""
    text = config.get_text_config()
    layers = text.per_layer_config if getattr(text, "is_heterogeneous", False) else [text]
    return {value for layer in layers if isinstance(value := getattr(layer, key, None), int) and value}


class Dimensions(NamedTuple):
    """The sizes of a model that estimates of memory and compute need."""

    layers: int
    width: int
    query_width: int  # over all heads
    key_width: int
    mlp_width: int  # that one token passes through
    vocab_size: int
    active_experts: float  # the share of the experts that one token uses; 1 without experts


def dimensions(config: Any) -> Dimensions:
    """Return the model's dimensions, assuming those of a usual transformer where the config gives none."""
    text = config.get_text_config()

    def first(*keys: str, otherwise: int) -> int:
        return next((max(values) for key in keys if (values := layer_sizes(config, key))), otherwise)

    width, heads = first("hidden_size", otherwise=1024), first("num_attention_heads", otherwise=1)
    head_width, mlp = first("head_dim", otherwise=width // heads), first("intermediate_size", otherwise=4 * width)
    experts, used = first(*_EXPERT_KEYS, otherwise=1), first("num_experts_per_tok", "top_k_experts", otherwise=1)
    if experts > 1:
        mlp = used * (first("moe_intermediate_size", otherwise=mlp) + width // 2)  # each also copies its input
    keys = first("num_key_value_heads", otherwise=heads) * head_width
    layers = first("num_hidden_layers", otherwise=1)
    return Dimensions(layers, width, heads * head_width, keys, mlp, text.vocab_size, min(used / experts, 1))


def expert_count(config: Any) -> int:
    """Return the greatest common divisor of the layers' expert counts: the most processes that can split them."""
    return math.gcd(*next(filter(None, (layer_sizes(config, key) for key in _EXPERT_KEYS)), ()))


def has_experts(config: Any) -> bool:
    """Return whether the model is a mixture of experts."""
    return any(getattr(config.get_text_config(), key, None) for key in _EXPERT_KEYS)

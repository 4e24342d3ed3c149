"""LoRA adapters through peft."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from preftune.core.errors import InputError
from preftune.models.config import LoraConfig
from preftune.models.lora_targets import shortened, target_modules, target_parameters, vision_targets, whole_modules
from preftune.models.quantized import method_of
from preftune.models.reward_head import HEAD_WEIGHT
from preftune.models.source import ModelSource, explained


def check_lora(source: ModelSource, lora: LoraConfig) -> None:
    """Raise `InputError` if the `lora` settings conflict with the model, or with each other."""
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
    if method_of(source.config) != "bitsandbytes":
        raise InputError(f"lora.quantize: the model is quantised already, with {method_of(source.config)}. Remove it.")


def attach_adapter(model: Any, source: ModelSource, lora: LoraConfig) -> Any:
    """Return the model wrapped with its stored adapter or a new one, or unchanged if there is neither."""
    if lora.rank is None and source.adapter is None:
        return model
    import peft  # slow to import, and full tuning has no use for it

    with warnings.catch_warnings():
        # peft corrects `fan_in_fan_out` itself. The warning on ties is about merging, and we untie before that.
        warnings.filterwarnings("ignore", message=".*(fan_in_fan_out|tie_word_embeddings).*")
        if source.adapter is not None:
            with explained(f"{source.key}: cannot load the adapter {source.adapter}"):
                warnings.filterwarnings("error", message="Found missing adapter keys")
                if source.vocab_size != model.config.get_text_config().vocab_size:
                    model.resize_token_embeddings(source.vocab_size, mean_resizing=False)  # the adapter has the rows
                folder = str(source.adapter_files[0].parent)
                if source.rewards and not any(key.endswith(HEAD_WEIGHT) for key in source.adapter_tensors):
                    adapted = _with_new_head(model, folder)
                else:
                    adapted = peft.PeftModel.from_pretrained(model, folder, is_trainable=True)
            if adapted.active_peft_config.is_prompt_learning:
                raise InputError(f"{source.key}: {source.adapter} is a prompt adapter. Name a LoRA adapter.")
            own = adapted.state_dict()
            adapted.carried_weights = [key for key in source.adapter_tensors if key in own]
            return adapted
        assert lora.rank is not None
        seeing, whole = vision_targets(model, source.settings.tune_vision)
        modules = source.lora_modules or shortened(target_modules(model, lora) + seeing, model)
        task = "CAUSAL_LM" if hasattr(model, "prepare_inputs_for_generation") else None
        config = peft.LoraConfig(
            task_type="SEQ_CLS" if source.rewards else task,  # which trains and saves the reward head too
            r=lora.rank,
            lora_alpha=lora.alpha or 2 * lora.rank,
            target_modules=modules,
            target_parameters=shortened(target_parameters(model, lora), model) or None,
            lora_dropout=lora.dropout,
            modules_to_save=whole + shortened(whole_modules(model, lora), model) or None,
            use_dora=lora.variant == "dora",
            use_rslora=lora.variant == "rslora",
        )
        with explained("lora.targets", "Name linear or embedding layers."):
            adapted = peft.get_peft_model(model, config, revision=source.base_revision)
        # peft shortens a long list of names, to some that would reach the experts when the adapter is loaded.
        adapted.active_peft_config.target_modules, adapted.carried_weights = set(modules), []
        return adapted


def _with_new_head(model: Any, folder: str) -> Any:
    """Load a language model's adapter onto a reward model, whose new head trains with it."""
    import peft

    config = peft.PeftConfig.from_pretrained(folder)
    config.task_type, config.inference_mode, config.base_model_name_or_path = "SEQ_CLS", False, model.name_or_path
    head = {f"base_model.model.{HEAD_WEIGHT}": model.score.weight.detach().clone()}
    adapted = peft.get_peft_model(model, config)
    loading = peft.set_peft_model_state_dict(adapted, peft.load_peft_weights(folder, device="cpu") | head)
    if missing := [key for key in loading.missing_keys if ".lora_" in key]:
        raise ValueError(f"it lacks {missing[0]}")
    return adapted


@contextmanager
def adapter_dropout(model: Any) -> Iterator[None]:
    """Turn on the adapter's dropout inside this context. The model's own dropout stays off."""
    settings = (item for config in getattr(model, "peft_config", {}).values() for item in vars(config).items())
    drops = any(value for key, value in settings if key.endswith("dropout"))
    layers = [layer for layer in model.modules() if hasattr(layer, "base_layer")] if drops else []
    for layer in layers:
        layer.train()
    for layer in layers:
        layer.get_base_layer().eval()
    try:
        yield
    finally:
        for layer in layers:
            layer.eval()


def merge_adapter(adapted: Any) -> Any:
    """Merge the adapter, and return the plain model. A tied embedding and head are untied if it changes only one."""
    model = adapted.get_base_model()
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_tied = getattr(model.config, "tie_word_embeddings", False) and head is not None
    if is_tied and any(hasattr(end, "base_layer") for end in (table, head)) and not hasattr(head, "modules_to_save"):
        head = getattr(head, "base_layer", head)
        head.weight = nn.Parameter(head.weight.detach().clone())
    merged = adapted.merge_and_unload()
    if is_tied and merged.get_input_embeddings().weight.data_ptr() != merged.get_output_embeddings().weight.data_ptr():
        merged.config.tie_word_embeddings = False
    return merged

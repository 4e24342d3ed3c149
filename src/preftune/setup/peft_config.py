"""A peft `LoraConfig`, passed from Python, as the `lora` section."""

from __future__ import annotations

import dataclasses
import sys
from typing import Any

from preftune.core.errors import InputError

_TRANSLATED = {"r", "lora_alpha", "target_modules", "use_dora", "use_rslora", "task_type"}
_TRANSLATED |= {"lora_dropout", "modules_to_save"}
# peft fills these in as it builds or saves an adapter. They do not describe how one trains.
_BOOKKEEPING = {"peft_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode"}
_BOOKKEEPING |= {"fan_in_fan_out"}
_HINTS = {
    "target_parameters": "For a mixture's experts, pass the lora section as a dict, with experts=True.",
    **dict.fromkeys(
        ("exclude_modules", "layers_to_transform", "layers_pattern"),
        "Give target_modules a regular expression for the layers that you want.",
    ),
}


def is_peft_config(value: Any) -> bool:
    """Return whether the value is a peft config, without importing peft."""
    peft = sys.modules.get("peft")  # whoever made one has imported it
    return peft is not None and isinstance(value, peft.PeftConfig)


def lora_section(config: Any) -> dict[str, Any]:
    """Convert a peft LoraConfig to the `lora` section. `targets` is None if peft would choose them itself."""
    import peft

    if type(config) is not peft.LoraConfig:
        raise InputError(f"lora: expected a peft LoraConfig, got {type(config).__name__}.")
    default = peft.LoraConfig()
    problems = [
        f"lora: the LoraConfig's {name}={value!r} has no equivalent here. {_HINTS.get(name, 'Leave it unset.')}"
        for name in (field.name for field in dataclasses.fields(config))
        if name not in _TRANSLATED | _BOOKKEEPING
        and (value := getattr(config, name)) != (usual := getattr(default, name))
        and (value or usual)  # None and an empty list say the same
    ]
    if config.task_type not in (None, "CAUSAL_LM", "SEQ_CLS"):
        problems.append("lora: the LoraConfig's task_type must be CAUSAL_LM, SEQ_CLS or None.")
    if config.use_dora and config.use_rslora:
        problems.append("lora: the LoraConfig has both use_dora and use_rslora, and lora.variant takes one.")
    if problems:
        raise InputError("\n".join(problems))
    targets = config.target_modules
    return {
        "rank": config.r,
        "alpha": config.lora_alpha,
        "targets": targets if targets is None or isinstance(targets, str) else sorted(targets),
        "dropout": config.lora_dropout,
        # peft adds the names of a classifier's head, which a reward model trains anyway.
        "also_train": sorted(set(config.modules_to_save or ()) - {"classifier", "score"}),
        "variant": "dora" if config.use_dora else "rslora" if config.use_rslora else "lora",
    }


def peft_targets(model_config: Any) -> list[str]:
    """Return the layers that peft adapts when a LoraConfig names none. They are fewer than our default."""
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as by_type

    for config in (model_config, model_config.get_text_config()):
        if config.model_type in by_type:
            return sorted(by_type[config.model_type])
    raise InputError(
        f"lora: peft has no default target_modules for {model_config.model_type}. Set them, for example to all-linear."
    )

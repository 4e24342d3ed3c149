"""peft's private names."""

from typing import Any


def peft_refuses_mamba_layer(model: Any, name: str) -> bool:
    """Return whether peft refuses to adapt a Mamba layer of this name in this model."""
    from peft import LoraConfig
    from peft.tuners.tuners_utils import _check_lora_target_modules_mamba

    try:
        _check_lora_target_modules_mamba(LoraConfig(), model, name)
    except ValueError:
        return True
    return False

"""Quantised weights: those that `lora.quantize` asks for, and those that a checkpoint comes with."""

from __future__ import annotations

import copy
import importlib.util
from typing import Any

import torch
from transformers.utils import logging as transformers_logging

from preftune.core.errors import InputError, first_line
from preftune.models.config import LoraConfig


def stored_quantization(config: Any) -> dict[str, Any]:
    """Return the checkpoint's `quantization_config` as a dict, which is empty if it has none."""
    for holder in (config, config.get_text_config()):
        if described := getattr(holder, "quantization_config", None):
            return dict(described if isinstance(described, dict) else described.to_dict())
    return {}


def method_of(config: Any) -> str:
    """Return the checkpoint's quantisation method, or `bitsandbytes` if it names none."""
    method = stored_quantization(config).get("quant_method", "bitsandbytes")
    return str(getattr(method, "value", method))


def stored_bits(config: Any) -> str | None:
    """Return `4bit` or `8bit` for a checkpoint that is already quantised, and otherwise None."""
    if not (entries := stored_quantization(config)):
        return None
    return "4bit" if entries.get("load_in_4bit") or entries.get("bits") == 4 or "fp4" in method_of(config) else "8bit"


def must_dequantize(config: Any, *, adapted: bool, key: str) -> bool:
    """Return whether a checkpoint must be dequantised to train. Raise `InputError` if it can train in neither form."""
    if not stored_quantization(config):
        return False
    from transformers.quantizers.auto import AutoHfQuantizer

    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()  # it advises what we are about to do
    try:
        quantizer = AutoHfQuantizer.from_config(_parsed(config), pre_quantized=True)
        trainable = quantizer.is_trainable
    except Exception as error:  # an unknown method, or a library that is not installed
        raise InputError(
            f"{key}: cannot load weights quantised with {method_of(config)}: {first_line(error).rstrip('.')}. "
            "Name the unquantised model."
        ) from error
    finally:
        transformers_logging.set_verbosity(verbosity)
    if trainable and adapted:
        return False
    if hasattr(quantizer.quantization_config, "dequantize"):
        return True
    if trainable:
        raise InputError("The model is quantised, so only an adapter on it can train: set lora.rank, such as 16.")
    raise InputError(
        f"{key}: transformers can neither train nor dequantise weights quantised with {method_of(config)}. "
        "Name the unquantised model, with lora.quantize=4bit if memory is short."
    )


def check_quantizer(lora: LoraConfig, key: str = "lora.quantize") -> None:
    """Raise `InputError` if quantisation is asked for and bitsandbytes is not installed."""
    if lora.quantize is not None and importlib.util.find_spec("bitsandbytes") is None:
        raise InputError(f"{key} needs bitsandbytes: install preftune with its qlora extra.")


def loading_arguments(
    config: Any, lora: LoraConfig, device: torch.device, dtype: torch.dtype, *, dequantize: bool
) -> dict[str, Any]:
    """Return the quantisation arguments for `from_pretrained`.

    Quantised weights cannot move, so they load on `device`.
    """
    placed: dict[str, Any] = {"device_map": {"": device}}
    if dequantize:
        widening = _parsed(config)
        widening.dequantize = True
        return placed | {"quantization_config": widening}
    if stored_quantization(config):
        return placed
    if lora.quantize is None:
        return {}
    check_quantizer(lora)
    from transformers import BitsAndBytesConfig

    if lora.quantize == "4bit":
        asked = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    else:
        # Outlier columns are picked for each forward pass, which would tie scores to the packing.
        asked = BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0)
    return placed | {"quantization_config": asked}


def dequantize(model: Any, structure: Any, dtype: torch.dtype) -> None:
    """Dequantise the model in place, and restore the Conv1D layers that quantisation turned into linear ones.

    `structure` is the unquantised model, without weights.
    """
    model.dequantize(dtype)
    for name, layer in structure.named_modules():
        if type(layer).__name__ == "Conv1D" and isinstance(linear := model.get_submodule(name), torch.nn.Linear):
            layer.weight, layer.bias = torch.nn.Parameter(linear.weight.T.contiguous()), linear.bias
            model.set_submodule(name, layer)


def keep_differentiable(model: Any) -> None:
    """Turn off the 4-bit kernel without a backward pass that bitsandbytes picks on some CPUs in eval mode."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def _parsed(config: Any) -> Any:
    from transformers.quantizers.auto import AutoQuantizationConfig

    return AutoQuantizationConfig.from_dict(copy.deepcopy(stored_quantization(config)))

"""transformers' private names."""

import re
from typing import Any

import torch
from torch import Tensor
from transformers.utils import cached_file


def model_class(config: Any, auto: Any) -> type | None:
    """Return the class that `auto` loads this config as, or None.

    Code that comes with the checkpoint is not considered.
    """
    return auto._model_mapping.get(type(config), None)


def optional_file(name: str, filename: str, revision: str | None) -> str | None:
    """Return the local path of a model's file, downloading it if needed, or None if it does not exist."""
    return cached_file(name, filename, revision=revision, _raise_exceptions_for_missing_entries=False)


def attention_of(config: Any) -> str | None:
    """Return the name of the config's attention implementation."""
    return config._attn_implementation


def set_attention(config: Any, name: str | None) -> None:
    """Set the config's attention implementation."""
    config._attn_implementation = name


def names_kept_in_fp32(model: Any, dtype: torch.dtype) -> set[str]:
    """Return the names of the tensors that transformers loads in fp32 even when the rest is in `dtype`."""
    patterns = [re.compile(pattern.replace("*", ".*")) for pattern in model._get_dtype_plan(dtype)]
    return {name for name in model.state_dict() if any(pattern.search(name) for pattern in patterns)}


def is_ignored_on_load(model: Any, key: str) -> bool:
    """Return whether the model's class is declared to ignore this checkpoint key."""
    return any(re.search(pattern, key) for pattern in model._keys_to_ignore_on_load_unexpected or ())


def set_conversions(model: Any, conversions: list[Any]) -> None:
    """Record the weight conversions that loading applied, which `save_pretrained` reverses."""
    model._weight_conversions = conversions


def brings_code(model: Any) -> bool:
    """Return whether the model's class is registered for an Auto class, so that its code is saved with it."""
    return model._auto_class is not None


def grouped_linear(
    rows: Tensor, stack: Tensor, ends: Tensor, is_transposed: bool, bias: Tensor | None = None
) -> Tensor:
    """Multiply each group of `rows` by its expert's matrix in `stack`.

    `ends` holds the offset where each group ends.
    """
    from transformers.integrations.moe import _grouped_linear

    return _grouped_linear(rows, stack, ends, bias, is_transposed)


def expert_activation(experts: Any, rows: Tensor) -> Tensor:
    """Apply the experts' activation function, gated if they have a gate."""
    return experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)


def expert_output(experts: Any, rows: Tensor, owners: Tensor) -> Tensor:
    """Apply the experts' output norm, if they have one. `owners` holds each row's expert."""
    return experts._apply_post_expert_norm(rows, owners) if getattr(experts, "has_post_expert_norm", False) else rows

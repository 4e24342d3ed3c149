"""A trained model as an ordinary Hugging Face folder."""

from __future__ import annotations

import copy
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save_file
from torch import Tensor, nn

from preftune.models import residuals
from preftune.models.architecture import unwrapped
from preftune.models.private.transformers import names_kept_in_fp32
from preftune.models.rounding import Rounding


def distinct_weights(model: Any) -> dict[str, Tensor]:
    """Return the state dict, with each tied weight under its first name only."""
    first = dict(model.named_parameters())
    repeats = {name for name, _ in model.named_parameters(remove_duplicate=False) if name not in first}
    return {name: tensor for name, tensor in model.state_dict().items() if name not in repeats}


def by_block(names: Iterable[str]) -> list[list[str]]:
    """Group consecutive weight names by transformer block, because the stored format may fuse a block's weights."""
    return [list(block) for _, block in groupby(names, key=lambda name: re.sub(r"(\.\d+)\..*", r"\1", name))]


def adapter_weights(model: Any) -> list[str]:
    """Return the names of the weights in an adapter's file, including any frozen embeddings that it came with."""
    from peft import get_peft_model_state_dict

    weights = {name: torch.empty(1, 1) for name in model.state_dict()}  # stand-ins, to see which peft picks
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        picked = get_peft_model_state_dict(model, weights, model.active_adapter, False, _saves_embeddings(model))
    addresses = {tensor.data_ptr() for tensor in picked.values()}
    carried = getattr(model, "carried_weights", ())
    return [name for name, tensor in weights.items() if tensor.data_ptr() in addresses or name in carried]


def _saves_embeddings(model: Any) -> bool | str:
    """Return peft's `save_embedding_layers`. It is `auto` for a caller's own PeftModel, whose file we have not seen."""
    return False if hasattr(model, "carried_weights") else "auto"


def rounded_whole_weights(model: Any, weights: Mapping[str, Tensor], rounding: Rounding) -> dict[str, Tensor]:
    """Return the rounded values of the weights that an adapter trains in full.

    peft loads those in the base's dtype, and its low-rank matrices in fp32.
    """
    rounded: dict[str, Tensor] = {}
    first: dict[object, str] = {}  # of tied weights
    for name, weight in model.named_parameters(remove_duplicate=False):
        if weight.requires_grad and (own := _rounding_in_adapter(model, name, rounding)):
            twin = first.setdefault(_storage_key(weights[name]), name)
            rounded[name] = own(name, residuals.in_fp32(weights[name])) if twin == name else rounded[twin].clone()
    return rounded


def _rounding_in_adapter(model: Any, name: str, rounding: Rounding) -> Rounding | None:
    """Return how a trained weight of an adapter is rounded. Its low-rank matrices are not."""
    if ".modules_to_save." not in name and not name.endswith(".bias"):
        return None
    # Autocast rounds the weights of products, and leaves those of norms and embeddings.
    is_product = isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Linear)
    return rounding if is_product else replace(rounding, forward=torch.float32)


def trained_as_saved(model: Any, rounding: Rounding) -> Callable[[str, Tensor], Tensor]:
    """Return a function like that of `as_saved`, for the trained weights of a full model or of an adapter."""
    if unwrapped(model) is model:
        return as_saved(model, rounding)
    return lambda name, tensor: (_rounding_in_adapter(model, name, rounding) or Rounding())(name, tensor)


def _save_adapter(model: Any, folder: Path, rounding: Rounding, weights: dict[str, Tensor]) -> None:
    whole = rounded_whole_weights(model, weights, rounding)
    weights = {name: residuals.in_fp32(tensor) for name, tensor in weights.items()} | whole
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Could not find a config file|Setting `save_embedding_layers`")
        model.save_pretrained(folder, state_dict=weights, save_embedding_layers=_saves_embeddings(model))
    if carried := getattr(model, "carried_weights", None):
        file = folder / "adapter_model.safetensors"
        frozen = {name: weights[name].detach().to("cpu", copy=True) for name in carried}
        save_file(frozen | load(file.read_bytes()), file, metadata={"format": "pt"})


def as_saved(model: Any, rounding: Rounding) -> Callable[[str, Tensor], Tensor]:
    """Return a function from a name and an exact tensor to the tensor that is saved.

    Buffers, and weights that transformers keeps in fp32, are not rounded.
    """
    parameters = dict(model.named_parameters(remove_duplicate=False))
    wide = names_kept_in_fp32(model, rounding.dtype)

    def saved(name: str, tensor: Tensor) -> Tensor:
        is_rounded = name in parameters and name not in wide and tensor.is_floating_point()
        return rounding(name, tensor) if is_rounded else tensor.cpu()

    return saved


def save_model(model: Any, folder: Path, rounding: Rounding, weights: dict[str, Tensor] | None = None) -> None:
    """Write a model, or only its adapter, to `folder`. If given, `weights` are saved instead of the model's own."""
    weights = model.state_dict(keep_vars=True) if weights is None else weights
    if unwrapped(model) is not model:
        _save_adapter(model, folder, rounding, weights)
        return
    # Tied weights must still share their memory after the cast, or both would be written.
    cast: dict[object, Tensor] = {}
    saved = as_saved(model, rounding)
    for name, weight in weights.items():
        if _storage_key(weight) not in cast:
            cast[_storage_key(weight)] = saved(name, residuals.in_fp32(weight))
    model.save_pretrained(folder, state_dict={name: cast[_storage_key(weight)] for name, weight in weights.items()})
    config = copy.deepcopy(model.config)
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        if part is not None:
            part.dtype = rounding.dtype
    config.save_pretrained(folder)


def _storage_key(tensor: Tensor) -> object:
    return tensor.data_ptr(), tensor.shape

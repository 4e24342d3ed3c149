"""A trained model as an ordinary Hugging Face folder, in a dtype that keeps its update."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save_file
from torch import Tensor

from preftune.core.console import log
from preftune.core.tensors import to_local
from preftune.models import residuals
from preftune.models.architecture import unwrapped
from preftune.models.precision import dtype_name

# The rounding error, as a share of the update's norm, above which weights are kept in fp32.
_TOLERATED_ROUNDING = 0.1
_SAMPLE_SIZE = 2048


class WeightSample:
    """A few starting values of each weight: enough to tell how much of an update a cast would lose."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._start = {name: _sample(weight) for name, weight in weights.items()}

    def squared_errors(self, weights: Mapping[str, Tensor], dtype: torch.dtype) -> tuple[float, float]:
        """The squared norms of the rounding error and of the update, within the sample."""
        rounding = update = 0.0
        for name in self._start.keys() & weights.keys():
            now = _sample(weights[name])
            rounding += float((now.to(dtype).float() - now).square().sum())
            update += float((now - self._start[name]).square().sum())
        return rounding, update


def _sample(weight: Tensor) -> Tensor:
    def some(tensor: Tensor) -> Tensor:
        flat = to_local(tensor.detach()).flatten()
        # An odd stride visits every column of a matrix whose width is a power of two.
        return flat[:: len(flat) // _SAMPLE_SIZE | 1].to("cpu", copy=True)

    residual = residuals.residual_of(weight)
    return some(weight).float() if residual is None else residuals.join(some(weight), some(residual))


def rounding_share(rounding: float, update: float) -> float:
    return (rounding / update) ** 0.5 if update else 0.0


def dtype_to_save(stored: torch.dtype, rounding: float) -> torch.dtype:
    if rounding <= _TOLERATED_ROUNDING:
        return stored
    log.info(
        f"Saving in float32, because the update is too small for the original {dtype_name(stored)}: rounding would "
        f"add an error of {rounding:.0%} of the update's size. Load it with dtype=torch.float32 to keep all of it."
    )
    return torch.float32


def distinct_weights(model: Any) -> dict[str, Tensor]:
    """The state dict, with each tied weight under its first name only."""
    first = dict(model.named_parameters())
    repeats = {name for name, _ in model.named_parameters(remove_duplicate=False) if name not in first}
    return {name: tensor for name, tensor in model.state_dict().items() if name not in repeats}


def adapter_weights(model: Any) -> list[str]:
    """The names of all that an adapter's file holds: more than trains, where it came with embeddings of its own."""
    from peft import get_peft_model_state_dict

    weights = {name: torch.empty(1, 1) for name in model.state_dict()}  # stand-ins, to see which peft picks
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        picked = get_peft_model_state_dict(model, weights, model.active_adapter, False, _saves_embeddings(model))
    places = {tensor.data_ptr() for tensor in picked.values()}
    carried = getattr(model, "carried_weights", ())
    return [name for name, tensor in weights.items() if tensor.data_ptr() in places or name in carried]


def _saves_embeddings(model: Any) -> bool | str:
    """Of a caller's own PeftModel we do not know the file, so peft decides as it would for them."""
    return False if hasattr(model, "carried_weights") else "auto"


def _save_adapter(model: Any, folder: Path, weights: dict[str, Tensor]) -> None:
    weights = {name: residuals.in_fp32(tensor) for name, tensor in weights.items()}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Could not find a config file|Setting `save_embedding_layers`")
        model.save_pretrained(folder, state_dict=weights, save_embedding_layers=_saves_embeddings(model))
    if carried := getattr(model, "carried_weights", None):
        file = folder / "adapter_model.safetensors"
        frozen = {name: weights[name].detach().to("cpu", copy=True) for name in carried}
        save_file(frozen | load(file.read_bytes()), file, metadata={"format": "pt"})


def save_model(model: Any, folder: Path, dtype: torch.dtype, weights: dict[str, Tensor] | None = None) -> None:
    """Write a model, or only its adapter, which stays fp32. `weights` stands in for the model's own."""
    weights = model.state_dict(keep_vars=True) if weights is None else weights
    if unwrapped(model) is not model:
        _save_adapter(model, folder, weights)
        return
    parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    # Tied weights must still share their memory after the cast, or both would be written.
    cast: dict[int, Tensor] = {}
    for name in parameters & weights.keys():
        if (weight := weights[name]).is_floating_point():
            if weight.data_ptr() not in cast:
                cast[weight.data_ptr()] = residuals.in_fp32(weight).to("cpu", dtype)  # a full GPU has no room for it
            weights[name] = cast[weight.data_ptr()]
    model.save_pretrained(folder, state_dict=weights)
    config = copy.deepcopy(model.config)
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        if part is not None:
            part.dtype = dtype
    config.save_pretrained(folder)

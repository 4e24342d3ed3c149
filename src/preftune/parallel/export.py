"""A split model as an ordinary Hugging Face folder, of which the first process holds one file at a time."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import logging as transformers_logging

from preftune.core import world
from preftune.models.architecture import unwrapped
from preftune.models.rounding import Rounding
from preftune.models.saving import adapter_weights, as_saved, by_block, distinct_weights, save_model

FILE_BYTES = 4 * 2**30


def save_gathered(model: Any, whole: Callable[[str], Tensor], folder: Path, rounding: Rounding) -> None:
    """Save a split model as a Hugging Face folder. Every process calls this.

    `model` is the unsplit model on the meta device, and `whole` is a collective that gathers one weight.
    """

    def gathered(names: list[str], saved: Callable[[str, Tensor], Tensor]) -> dict[str, Tensor]:
        tensors = {}
        for name in names:
            tensor = whole(name)
            if world.rank() == 0:
                tensors[name] = saved(name, tensor)
        return tensors

    if unwrapped(model) is not model:
        adapter = gathered(world.on_main(lambda: adapter_weights(model)), Rounding())
        world.on_main(lambda: save_model(model, folder, rounding, model.state_dict() | adapter))
        return

    transformers_logging.disable_progress_bar()
    world.on_main(lambda: save_model(model, folder, rounding, {}))  # all but the weights
    files = _plan_files(distinct_weights(model), rounding.dtype)
    sizes: dict[str, dict[str, int]] = {}
    for number, names in enumerate(files, 1):
        file = f"model-{number:05}-of-{len(files):05}.safetensors" if len(files) > 1 else "model.safetensors"
        sizes[file] = world.on_main(partial(_write, model, gathered(names, as_saved(model, rounding)), folder / file))
    if len(files) > 1:
        index = {
            "metadata": {"total_size": sum(size for keys in sizes.values() for size in keys.values())},
            "weight_map": {key: file for file, keys in sizes.items() for key in keys},
        }
        world.on_main(lambda: (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2)))


def _plan_files(weights: Mapping[str, Tensor], dtype: torch.dtype) -> list[list[str]]:
    files: list[list[str]] = []
    free_bytes = 0
    for names in by_block(weights):
        size = sum(weights[name].numel() for name in names) * dtype.itemsize
        if size > free_bytes:
            files.append([])
            free_bytes = FILE_BYTES
        files[-1] += names
        free_bytes -= size
    return files


def _write(model: Any, tensors: dict[str, Tensor], file: Path) -> dict[str, int]:
    """Return the bytes under each key."""
    stored = {key: tensor.contiguous() for key, tensor in revert_weight_conversion(model, tensors).items()}
    try:
        save_file(stored, file, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"cannot write {file}: {error}") from error
    return {key: tensor.nbytes for key, tensor in stored.items()}

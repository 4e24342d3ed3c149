"""An engine's weights as a server loads them: under the checkpoint's names, and rounded as the forward pass is."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from preftune.core import world
from preftune.models.private.transformers import names_kept_in_fp32
from preftune.models.saving import by_block, distinct_weights
from preftune.scoring.engine import Engine

_TIED_FILE, _INDEX = "tied.safetensors", "model.safetensors.index.json"


def blocks_of(engine: Engine, names: list[str] | None = None) -> Iterator[dict[str, Tensor]]:
    """Yield the whole weights on the device, one transformer block at a time. Every rank must iterate to the end."""
    (model, whole), dtype = engine.whole_weights(), engine.spec.precision.compute
    narrow = dict(model.named_parameters(remove_duplicate=False)).keys() - names_kept_in_fp32(model, dtype)
    for block in by_block(distinct_weights(model) if names is None else names):
        tensors = {name: whole(name).to(dtype) if name in narrow else whole(name) for name in block}
        yield {name: tensor.contiguous() for name, tensor in revert_weight_conversion(model, tensors).items()}


def tied_names(engine: Engine) -> list[str]:
    """Return the names that a checkpoint leaves out, because it has the same weight under another name."""
    model: Any = engine.whole_weights()[0]
    return sorted(model.state_dict().keys() - distinct_weights(model).keys())


def add_tied_weights(engine: Engine, folder: Path) -> None:
    """Make a saved model hold them under each of their names. Every process calls it."""
    blocks = blocks_of(engine, tied_names(engine))
    tensors = {name: tensor.to("cpu", copy=True) for block in blocks for name, tensor in block.items()}

    def write() -> None:
        try:
            save_file(tensors, folder / _TIED_FILE, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(error) from error
        if (file := folder / _INDEX).exists():  # a file that it does not list is not read
            index = json.loads(file.read_text())
            index["weight_map"] |= dict.fromkeys(tensors, _TIED_FILE)
            file.write_text(json.dumps(index))

    world.on_main(write)

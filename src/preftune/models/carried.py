"""Carries a checkpoint's extra weights and processor files over to the trained result."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from preftune.core.console import log
from preftune.models.private.transformers import is_ignored_on_load, set_conversions
from preftune.models.quantized import stored_quantization
from preftune.models.source import ModelSource
from preftune.models.stored import StoredWeights, conversions_for, tensor_bytes

_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)
_PROCESSOR_TEMPLATE = "chat_template.json"
_EXTRA, _NAMES = "extra.safetensors", "tensor_names.json"
_INDEX = "model.safetensors.index.json"


def copy_processor_files(source: ModelSource, folder: Path, template: str | None) -> None:
    """Copy the processor's files to `folder`, with `template`, the user's own chat template, if there is one.

    They are copied as files, since loading a processor needs libraries that text-only training does not.
    """
    for filename in (*_PROCESSOR_FILES, _PROCESSOR_TEMPLATE):
        found = source.find_file(filename)
        if found and filename == _PROCESSOR_TEMPLATE and template is not None:
            # A processor prefers this file, and must chat as the model was trained to.
            (folder / filename).write_text(json.dumps({"chat_template": template}), encoding="utf-8")
        elif found:
            shutil.copyfile(found, folder / filename)
    if source.processor is not None:
        source.processor.save(folder)


def keep_extra_weights(source: ModelSource, folder: Path) -> None:
    """Save the checkpoint's tensor names in `folder`, with the weights that its class does not load, such as MTP's."""
    if source.base is None or source.text_only or source.rewards:
        return
    model = source.on_meta()
    stored = StoredWeights(source.weight_files, model)
    if stored_quantization(source.config):  # their scales would mean nothing in the result
        if lost := [key for key in stored.extra if is_ignored_on_load(model, key)]:
            log.warning(f"A merged or fully tuned model will lack {len(lost)} quantised extra weights, as {lost[0]}.")
        return
    (folder / _NAMES).write_text(json.dumps(stored.keys))
    if stored.extra:
        extra = {key: read().clone() for key, read in stored.extra.items()}
        save_file(extra, folder / _EXTRA, metadata={"format": "pt"})


def name_tensors_as_kept(model: Any, kept: Path) -> None:
    """Make a model save under the tensor names recorded in `kept`, though it was not loaded from that checkpoint."""
    if (kept / _NAMES).exists():
        set_conversions(model, conversions_for(json.loads((kept / _NAMES).read_text()), model))


def add_extra_weights(kept: Path, folder: Path) -> None:
    """Add the extra weights in `kept` as another shard of the model in `folder`, since servers read only indexed
    files.
    """
    if not (kept / _EXTRA).exists():
        return
    shards = [*sorted(folder.glob("model*.safetensors")), Path(shutil.copy(kept / _EXTRA, folder))]
    sizes: dict[str, int] = {}
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        renamed = shard.rename(folder / f"model-{number:05}-of-{len(shards):05}.safetensors")
        sizes |= (own := tensor_bytes(renamed))
        weight_map |= dict.fromkeys(own, renamed.name)
    index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
    (folder / _INDEX).write_text(json.dumps(index, indent=2))

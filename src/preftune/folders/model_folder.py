"""The folder that a user takes away: weights, tokenizer, generation config and a model card."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers.dynamic_module_utils import custom_object_save

from preftune.core import world
from preftune.core.errors import RunError, first_line
from preftune.core.paths import file_digest, sync_folder
from preftune.core.run_folder import RunFolder
from preftune.folders.model_card import write_card
from preftune.models.architecture import unwrapped
from preftune.models.carried import add_extra_weights, copy_processor_files, keep_extra_weights
from preftune.models.precision import DTYPES, dtype_name
from preftune.models.private.transformers import brings_code
from preftune.models.rounding import Rounding
from preftune.models.source import SOURCE_DTYPE_FILE, ModelSource
from preftune.sampling.episodes.response_template import add_response_template

_GENERATION = "generation_config.json"


class WriteError(RunError):
    """Raised when a model folder cannot be written. The caller adds what to do about it."""


def rounding_of(record: dict[str, Any], dtype: torch.dtype | None = None) -> Rounding:
    """Return how to round a run's weights for saving: to `dtype`, or else to the starting model's dtype."""
    source, compute = (getattr(torch, record[key]) for key in ("source_dtype", "precision"))
    return Rounding.of(dtype or source, source=source, compute=compute, seed=record["fingerprints"]["model"])


def save_base_files(
    base_files: Path, model: Any, tokenizer: Any, source: ModelSource, template: str | None, stops: set[int]
) -> None:
    """Save the model's files except its weights, so that an export does not need the starting model.

    The result lists `stops`, so that it stops where its answers were trained to end.
    """
    model = unwrapped(model)
    draft = base_files.with_name(".base.partial")
    tokenizer.save_pretrained(draft / "tokenizer")
    copy_processor_files(source, draft / "tokenizer", template)
    keep_extra_weights(source, draft)
    model.config.save_pretrained(draft)
    if brings_code(model):
        custom_object_save(model, draft)
    if generation := getattr(model, "generation_config", None):
        generation.to_json_file(draft / _GENERATION)
        if stops != set(source.stop_tokens):
            entries = json.loads((draft / _GENERATION).read_bytes()) | {"eos_token_id": sorted(stops)}
            entries.pop("_from_model_config", None)
            (draft / "tokenizer" / _GENERATION).write_text(json.dumps(entries, indent=2))
    _share_like(draft / "config.json")
    draft.rename(base_files)


def _share_like(ordinary: Path) -> None:
    """Give the weight files the permissions of an ordinary file.

    safetensors writes files that only their owner can read, and a server often runs as another user.
    """
    for file in ordinary.parent.glob("*.safetensors"):
        with suppress(PermissionError):  # some mounts have no modes
            shutil.copymode(ordinary, file)


def write_run_model(folder: RunFolder, out: Path, step: int, save_weights: Callable[[Path], None]) -> None:
    """Write a run's weights of that step as a model folder. Every process calls this."""

    def describe(draft: Path) -> None:
        if any(folder.record()["settings"].get("env", {}).get(key) for key in ("tools", "factory")):
            add_response_template(draft)
        write_card(folder, draft, step)

    write_model_folder(folder.base_files, out, world.on_main(folder.record)["source_dtype"], save_weights, describe)


def write_model_folder(
    base_files: Path,
    out: Path,
    source_dtype: str,
    save_weights: Callable[[Path], None],
    describe: Callable[[Path], None],
) -> None:
    """Write a model folder, which appears whole or not at all and replaces `out`. `describe` writes its README.md."""
    draft, old = (out.with_name(f".{out.name}.{suffix}") for suffix in ("partial", "old"))

    def begin() -> None:
        for leftover in (draft, old):
            shutil.rmtree(leftover, ignore_errors=True)
        shutil.copytree(base_files / "tokenizer", draft)

    def finish() -> None:
        adapter = (draft / "adapter_config.json").exists()
        if (generation := base_files / "tokenizer" / _GENERATION).exists():  # which saving has replaced
            shutil.copyfile(generation, draft / _GENERATION)
        if not adapter:
            add_extra_weights(base_files, draft)
            _note_source_dtype(draft, source_dtype)
        describe(draft)
        _share_like(draft / "README.md")
        if out.exists():
            out.rename(old)
        draft.rename(out)
        sync_folder(out.parent)
        shutil.rmtree(old, ignore_errors=True)

    try:
        world.on_main(begin)
        save_weights(draft)
        world.on_main(finish)
    except Exception as error:
        # safetensors reports a full disk with an error of its own.
        if not isinstance(error, OSError | SafetensorError):
            raise
        shutil.rmtree(draft, ignore_errors=True)
        raise WriteError(f"Cannot write {out}: {first_line(error).rstrip('.')}.") from error


def _note_source_dtype(model: Path, source: str) -> None:
    """Record the original dtype beside fp32 weights, so that a run that starts from them saves in it too."""
    is_exact = json.loads((model / "config.json").read_bytes()).get("dtype") == "float32"
    for name in ("bf16", "fp16"):
        if is_exact and source == dtype_name(DTYPES[name]):
            (model / SOURCE_DTYPE_FILE).write_text(json.dumps({"version": 1, "dtype": name}) + "\n")


def model_files(model: Path) -> dict[str, str | None]:
    """Return the model folder's file names, with a digest for each file of weights. Users may edit the others."""
    files = (path for path in sorted(model.iterdir()) if path.is_file() and path.name != "README.md")
    return {path.name: file_digest(path) if path.suffix == ".safetensors" else None for path in files}


def model_damage(folder: RunFolder) -> str | None:
    """Return what is wrong with a run's `model/`, or None. Runs of the first release have no list of its files."""
    if not any(folder.model.glob("*.safetensors")):
        return "it holds no weights"
    present = (*folder.model.iterdir(), *(folder.base_files / "tokenizer").glob("*.json"))
    for name, digest in (folder.record().get("model_files") or dict.fromkeys(path.name for path in present)).items():
        path = folder.model / Path(name).name
        try:
            if digest is not None and file_digest(path) != digest:
                return f"{name} has changed since it was written"
            if not path.stat().st_size:
                return f"{name} is empty"
            if path.suffix == ".json":
                json.loads(path.read_bytes())
            elif path.suffix == ".safetensors":
                safe_open(path, "pt")
        except FileNotFoundError:
            return f"{name} is missing"
        except (OSError, ValueError, SafetensorError):
            return f"{name} cannot be read"
    return None

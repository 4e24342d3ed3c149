"""Convert an exported folder to a GGUF file, with a Modelfile for Ollama."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

import torch

from preftune.config import Config
from preftune.core.console import log
from preftune.data import DataConfig
from preftune.data.prompts import end_of_turn
from preftune.gguf.modelfile import modelfile
from preftune.gguf.models import staging_dtype
from preftune.gguf.programs import Converter
from preftune.models.source import find_model, load_tokenizer
from preftune.setup.sampling import stop_tokens


def write_gguf(converter: Converter, config: Config, staged: Path, dtype: str, kind: str, out: Path) -> Path:
    """Convert the `staged` folder into `out`, delete that folder, and return the GGUF file."""
    source = find_model(config.model.model_copy(update={"path": str(staged), "revision": None, "tokenizer": None}))
    tokenizer = load_tokenizer(source)
    stops = stop_tokens(DataConfig(), source, tokenizer)  # the folder's template is that of training
    if source.config.get_text_config() is not source.config:
        log.warning("The GGUF file holds the language model alone, and reads no images.")
    out.mkdir()
    file, ending = out / f"model-{kind}.gguf", end_of_turn(DataConfig(), tokenizer)
    converter.convert(
        staged, dtype, kind, file, sorted(stops - {tokenizer.eos_token_id}, key=lambda one: one != ending)
    )
    (out / "Modelfile").write_text(modelfile(file.name, tokenizer, stops), encoding="utf-8", newline="\n")
    shutil.rmtree(staged)
    return file


def staging_dtype_of(kind: str, record: dict[str, Any]) -> str:
    """Return the dtype in which a run's weights are written for the converter to read."""
    return staging_dtype(kind, getattr(torch, record["source_dtype"]))

"""What an export decides before it imports torch: whether to merge an adapter, and how to convert to GGUF."""

from __future__ import annotations

import json
from typing import Any

from preftune.config import Config
from preftune.core.console import log
from preftune.core.errors import InputError
from preftune.core.run_folder import RunFolder
from preftune.gguf.programs import Converter, find_server


def needs_merging(folder: RunFolder, config: Config, dtype: str | None) -> bool:
    """Return whether the adapter would lose its update. peft adds one on stacked experts to the base's own weights."""
    described = folder.model / "adapter_config.json"
    on_experts = config.lora.experts or (
        described.exists() and json.loads(described.read_bytes()).get("target_parameters")
    )
    if not on_experts or dtype == "fp32" or (dtype is None and folder.record()["source_dtype"] == "float32"):
        return False
    log.info(
        "The adapter is merged into its base, since peft would round its update away in 16-bit experts. "
        "For the adapter alone, to be loaded in fp32, add --dtype fp32."
    )
    return True


def checked_converter(kind: str, record: dict[str, Any]) -> Converter:
    """Return llama.cpp's converter, or refuse a run or a type that it cannot convert."""
    if record.get("reward_model"):
        raise InputError("--dtype: a reward model writes no text, so it is not exported as GGUF. Use bf16 or fp16.")
    converter = Converter.find()
    converter.check_type(kind)
    find_server()
    return converter

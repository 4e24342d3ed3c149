"""What a run keeps from its start, whatever a new run would do by now: its class, LoRA's modules and stop tokens."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from preftune.models.config import LoraConfig
from preftune.models.lora_targets import target_modules, unique_endings
from preftune.models.source import ModelSource


def record_entries(source: ModelSource) -> dict[str, Any]:
    """Return the facts about a model that a run must store to load it in the same way later."""
    return {
        "own_class": source.own_class,
        "lora_modules": source.lora_modules,
        "stop_tokens": source.answer_stop_tokens,
    }


def as_recorded(source: ModelSource, record: dict[str, Any]) -> ModelSource:
    """Return the source with the facts that `record_entries` stored, or with those that an older run implies."""
    if "stop_tokens" not in record:
        record = _entries_of_earlier_release(source, record)
    return replace(
        source,
        own_class=bool(record.get("own_class")),
        lora_modules=record.get("lora_modules"),
        run_stop_tokens=record["stop_tokens"],
    )


def _entries_of_earlier_release(source: ModelSource, record: dict[str, Any]) -> dict[str, Any]:
    if record.get("own_class"):
        return {"own_class": True, "lora_modules": None, "stop_tokens": source.stop_tokens}
    # The first release loaded the decoder alone, and let peft take `down_proj` to mean the experts' stack too.
    lora, modules = LoraConfig.model_construct(**record["settings"]["lora"]), None
    if lora.rank is not None and not source.has_adapter:
        model = replace(source, own_class=False).on_meta() if source.loaded is None else source.loaded
        names = target_modules(model, lora)
        modules = unique_endings(names, dict(model.named_modules()).keys() - names)
    return {"own_class": False, "lora_modules": modules, "stop_tokens": []}

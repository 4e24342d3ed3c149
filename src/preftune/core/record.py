"""The schema of `run.json`, as far as commands rely on it."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError


class _Part(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)


class _Fingerprints(_Part):
    model: str
    reference: str | None
    data: str


class _Settings(_Part):
    objective: dict[str, Any] | list[dict[str, Any]]
    lora: dict[str, Any]
    train: dict[str, Any]
    optim: dict[str, Any]
    reference: dict[str, Any]


class _Count(_Part):
    examples: int


class _Counts(_Part):
    train: _Count


class _Versions(_Part):
    preftune: str


class _Record(_Part):
    """The required content of `run.json`. An entry with a default is absent from some runs."""

    status: Literal["running", "stopped", "failed", "finished"]
    step: int
    steps: int
    versions: _Versions
    base_model: str | None
    adapter: bool
    source_dtype: Annotated[str, Field(pattern=r"^(b?float16|float32|float64|float8_\w+)$")]
    precision: Literal["float32", "bfloat16", "float16"]
    counts: _Counts
    fingerprints: _Fingerprints
    settings: _Settings
    weights: Literal["fp32", "bf16"] = "fp32"
    own_class: bool = False
    lora_modules: list[str] | None = None
    stop_tokens: list[int] = []
    trackers: dict[str, str] = {}
    tracked_steps: dict[str, int] = {}
    model_step: int = 0
    model_files: dict[str, str | None] = {}


def record_damage(record: dict[str, Any]) -> str | None:
    """Return a description of the first fault in the content of a `run.json`, or None if it is valid."""
    try:
        _Record.model_validate(record)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"][:2]))
        return f"it has no {key}" if first["type"] == "missing" else f"its {key} is not as preftune wrote it"
    return None

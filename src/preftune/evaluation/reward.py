"""What "reward" means for a run, read from its resolved objective without importing any of it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

_LOG_NO_REWARD = ("sft", "ftpo")
_WITHOUT_REFERENCE = ("simpo", "orpo", "cpo")
_ALWAYS_PER_TOKEN = ("simpo", "orpo")


@dataclass(frozen=True)
class Reward:
    """Beta times the change in an answer's log-probability."""

    beta: float = 0.1
    per_token: bool = False
    logged_beta: float | None = None  # in training's `rewards/chosen`; None where that is no such change

    @classmethod
    def of(cls, spec: Any, uses_reference: bool = True) -> Reward:
        entries = spec if isinstance(spec, list) else [spec]
        entry = next((entry for entry in entries if entry.get("name") not in _LOG_NO_REWARD), None)
        if entry is None:
            return cls()
        beta = float(entry.get("beta") or cls.beta)
        per_token = bool(entry.get("length_average")) or entry.get("name") in _ALWAYS_PER_TOKEN
        is_change = uses_reference and entry.get("name") not in _WITHOUT_REFERENCE
        return cls(beta, per_token, float(entry.get("beta_chosen") or beta) if is_change else None)

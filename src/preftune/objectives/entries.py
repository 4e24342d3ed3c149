"""Read an `objective` config without building it, since building may run the user's code."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def entries_of(objective: Any) -> list[dict[str, Any]]:
    """Return a copy of each entry of an `objective` config, as a dict."""
    listed = objective if isinstance(objective, list | tuple) else [objective]
    return [dict(entry) if isinstance(entry, Mapping) else {"name": entry} for entry in listed]


def distill_entry(objective: Any) -> dict[str, Any] | None:
    """Return a copy of the entry that names `distill`, if there is one."""
    return next((entry for entry in entries_of(objective) if entry.get("name") == "distill"), None)


def distills(objective: Any) -> bool:
    """Return whether an `objective` config names `distill`."""
    return distill_entry(objective) is not None

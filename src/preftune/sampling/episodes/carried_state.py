"""Warns of state that an episode changes and `reset` leaves as it is, since the next episode would inherit it."""

from __future__ import annotations

from collections import Counter
from typing import Any

from preftune.core.console import log

State = dict[str, Any]
_ENOUGH_EPISODES = 3  # `reset` may set a value that happens to equal the last one


def state_of(instance: Any) -> State:
    """Return the instance's plain attributes: each number or text, and each collection's length."""
    attributes = dict(getattr(instance, "__dict__", {})).items()
    plain = {name: value for name, value in attributes if value is None or isinstance(value, int | float | str)}
    return plain | {name: len(value) for name, value in attributes if isinstance(value, list | dict | set)}


class CarriedState:
    """Notices state that an environment class carries from one episode into the next, despite `reset`."""

    def __init__(self, constructed: Any) -> None:
        """Watch the attributes that the constructor has set on `constructed`. Others belong to `reset`."""
        self._watched, self._kept = set(state_of(constructed)), Counter[str]()
        self._class = type(constructed).__name__

    def compare(self, last_start: State, last_end: State, start: State) -> None:
        """Take an instance's state at the start and the end of its last episode, and after the next `reset`."""
        for name in [name for name in list(self._watched) if last_start.get(name) != last_end.get(name)]:
            is_kept = start.get(name) == last_end.get(name)
            self._kept[name] += is_kept
            if not is_kept or self._kept[name] == _ENOUGH_EPISODES:
                self._watched.discard(name)
            if is_kept and self._kept[name] == _ENOUGH_EPISODES:
                log.warning(
                    f"env.factory: instances are reused, and `{self._class}.{name}` keeps its value from one episode "
                    "to the next. Set it in `reset`, unless it is meant to last."
                )

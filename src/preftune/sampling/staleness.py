"""Tells from a probe's log-probabilities whether a server uses the weights that it was given.

In fp32 any update shows. In bf16 each side's rounding changes with every update, by more than a small update does, so
the difference between two readings is mostly noise. There are two signs that noise does not give: our log-probabilities
move far beyond it and the server's do not, or ours keep changing and the server's stay the same to the last digit.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# These four are differences in a token's log-probability, as a mean over the probe.
_MOST_NOISE = 0.25  # that rounding explains
_LEAST_HALF_NOISE = 0.01  # assumed in bf16 and fp16, where the two sides may agree by chance on the first weights
_LEAST_GAP = 0.002
_LEAST_MOVE = 1e-5
# A move is the difference of two noisy readings, so it needs a wider margin than a gap.
_GAP_IN_NOISES, _MOVE_IN_NOISES = 4, 6
_NOISE_READINGS = 8  # the first gaps, which measure the noise. One alone may be small by chance
# A tiny update may change a rounding on our side and none on the server's, but not this many times in a row.
_MOST_UNFOLLOWED = 8


class Reading(NamedTuple):
    """Our and the server's log-probabilities of a test sequence, under one set of weights."""

    ours: Sequence[float]
    theirs: Sequence[float]

    @property
    def gap(self) -> float:
        """Return how far the server's log-probabilities are from ours."""
        return _distance(self.theirs, self.ours)


class StalenessCheck:
    """Tells from successive readings whether a server really uses the weights that it was given."""

    def __init__(self, first: Reading, half_precision: bool) -> None:
        """Start from a reading of the starting weights. `half_precision` says that we compute in 16 bits."""
        self._first = self._last = first
        self._gaps, self._least_noise = [first.gap], _LEAST_HALF_NOISE * half_precision
        self._last_followed, self._unfollowed = first, 0

    @property
    def _noise(self) -> float:
        return max(float(np.mean(self._gaps)), self._least_noise)

    @property
    def _tolerance(self) -> float:
        return _GAP_IN_NOISES * self._noise + _LEAST_GAP

    def problem_at_start(self) -> str | None:
        """Return how far off the server's first reading is, or None if that is only rounding."""
        return None if self._first.gap <= _MOST_NOISE else f"are {self._first.gap:.3g} off"

    def problem_after_update(self, reading: Reading) -> str | None:
        """Record the reading of new weights. Return what is wrong with the server's log-probabilities, if anything."""
        last, self._last = self._last, reading
        if _distance(reading.theirs, self._last_followed.theirs) > _LEAST_MOVE / 10:
            self._last_followed, self._unfollowed = reading, 0
        elif _distance(reading.ours, last.ours) > _LEAST_MOVE:
            moved = _distance(reading.ours, self._last_followed.ours)
            self._unfollowed += moved > self._first.gap / 2 + _LEAST_MOVE
        if self._unfollowed >= _MOST_UNFOLLOWED:
            return f"have not moved in {self._unfollowed} updates"
        if any(self._stayed_at(earlier, reading) for earlier in (self._first, self._last_followed, last)):
            return "have not moved"
        # With large logits, one reading in bf16 can be several times further off than those before it.
        if not reading.gap <= max(self._tolerance, _MOST_NOISE if self._least_noise else 0.0):
            return f"are {reading.gap:.3g} off"
        if reading is self._last_followed and len(self._gaps) < _NOISE_READINGS:
            self._gaps.append(reading.gap)
        return None

    def still_holds(self, theirs: Sequence[float]) -> bool:
        """Return whether a new reading shows the latest weights. A restarted server has the first ones."""
        changed = _distance(theirs, self._last.theirs)
        has_moved = _distance(self._last.ours, self._first.ours) > _LEAST_MOVE
        is_back = has_moved and changed > _LEAST_MOVE and _distance(theirs, self._first.theirs) < changed / 4
        return changed <= self._tolerance / 2 and not is_back

    def _stayed_at(self, earlier: Reading, reading: Reading) -> bool:
        moved, followed = np.subtract(reading.ours, earlier.ours), np.subtract(reading.theirs, earlier.theirs)
        is_beyond_noise = abs(moved).mean() > _MOVE_IN_NOISES * self._noise + _LEAST_MOVE
        return bool(is_beyond_noise and abs(followed).mean() < abs(followed - moved).mean() / 2)


def _distance(one: Sequence[float], other: Sequence[float]) -> float:
    return float(np.abs(np.subtract(one, other)).mean())

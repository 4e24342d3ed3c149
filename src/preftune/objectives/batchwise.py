"""Pair objectives that need a statistic of the global batch, which a pass without gradient supplies."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from preftune.core.tensors import Tensor, torch
from preftune.core.types import DataProfile, Example, Scores
from preftune.objectives.answers import Pairing, floats, ordered_pairs
from preftune.objectives.functional import cross_entropy, softplus
from preftune.objectives.metrics import Losses
from preftune.objectives.modifiers import PolicyWeighting, TailDiscount
from preftune.objectives.pairwise import Pairs
from preftune.objectives.term import Probe, Smoothing, builtin, rows_with


def whole_batch(batch: Sequence[Example], max_tokens: int | None) -> list[Example]:
    """Return every example of the batch. This is the probe for objectives that need batch statistics."""
    return list(batch)


@builtin("bco_pair")
class Bco(TailDiscount, PolicyWeighting):
    """The pairwise BCO loss, which classifies each reward as good or bad. `reward_shift` subtracts the batch mean."""

    reward_shift: bool = False

    def probe(self) -> Probe | None:
        """Return the probe of the whole batch, if `reward_shift` needs its mean reward."""
        return whole_batch if self.reward_shift else None

    def _pair_losses(self, probed: Scores | None) -> Callable[[Pairs], Losses]:
        shift = 0.0
        if self.reward_shift:
            assert probed is not None
            batch = self._pairs(probed)
            midpoints = torch.add(*self.rewards(batch.chosen, batch.rejected)) / 2
            shift = float(np.average(midpoints.tolist(), weights=batch.pairing.share))

        def losses(pairs: Pairs) -> Losses:
            good, bad = self.rewards(pairs.chosen, pairs.rejected)
            metrics = {"reward_shift": torch.full_like(good, shift)} if self.reward_shift else {}
            return softplus(shift - good) + softplus(bad - shift), metrics

        return losses


class OptimalTransport(TailDiscount):
    """The base of the AOT losses, which sort two sets of values over the batch and compare them index by index."""

    label_smoothing: Smoothing = 0.0

    def probe(self) -> Probe | None:
        """Return the probe of the whole batch, whose values are sorted."""
        return whole_batch

    def objection(self, profile: DataProfile) -> str | None:
        """Return why the data does not suit, or None. Example weights are refused too."""
        if (objection := super().objection(profile)) or not profile.counts.get("weighted"):
            return objection
        return (
            "sorts the batch, which parts each loss from its example, so it cannot use the data's weights "
            f"({rows_with(profile, 'weighted')})"
        )

    def settings_objection(self, *, batch_size: int, reference_from_data: bool) -> str | None:
        """Return why the settings do not suit, or None. A batch of one has nothing to sort."""
        if batch_size == 1:
            return "has nothing to sort at train.batch_size=1. Raise train.batch_size, or use dpo"
        return super().settings_objection(batch_size=batch_size, reference_from_data=reference_from_data)

    def _shares(self, batch: Sequence[Example]) -> Callable[[Pairs], NDArray[np.float64]]:
        share = len(batch) / len(Pairing.of(batch).share)
        return lambda pairs: np.full_like(pairs.pairing.share, share)


def _opposite(batch: Pairs, values: Tensor, others: Tensor) -> Callable[[Pairs], Tensor]:
    """Return a function that gives each pair of a pack the entry of `others` with the same sorted index as its
    value.
    """
    matched = np.empty(len(values))
    matched[np.argsort(values.tolist(), kind="stable")] = np.sort(others.tolist())
    counts = [len(ordered_pairs(example)) for example in batch.scores.examples]
    by_example = np.split(matched, np.cumsum(counts)[:-1])
    return lambda pairs: floats(
        np.concatenate([by_example[position] for position in pairs.scores.positions]), pairs.scores.logps
    )


@builtin("aot")
class Aot(OptimalTransport):
    """The paired AOT loss, which compares the policy's sorted log-probability gaps with the reference's."""

    def _pair_losses(self, probed: Scores | None) -> Callable[[Pairs], Losses]:
        assert probed is not None
        batch = self._pairs(probed)
        gaps = batch.chosen.logp - batch.rejected.logp
        reference_gap = _opposite(batch, gaps, batch.chosen.ref_logp - batch.rejected.ref_logp)

        def losses(pairs: Pairs) -> Losses:
            gap = pairs.chosen.logp - pairs.rejected.logp
            return cross_entropy(self.beta * (gap - reference_gap(pairs)), self.label_smoothing)

        return losses


@builtin("aot_unpaired")
class AotUnpaired(OptimalTransport):
    """The unpaired AOT loss, which compares the sorted chosen rewards with the sorted rejected rewards."""

    def _pair_losses(self, probed: Scores | None) -> Callable[[Pairs], Losses]:
        assert probed is not None
        batch = self._pairs(probed)
        all_good, all_bad = self.rewards(batch.chosen, batch.rejected)
        bad_opposite, good_opposite = _opposite(batch, all_good, all_bad), _opposite(batch, all_bad, all_good)

        def losses(pairs: Pairs) -> Losses:
            # The two sides of a comparison may lie in different packs, so each takes its own part of the
            # gradient against the other as a constant. The chosen side alone carries the value.
            good, bad = self.rewards(pairs.chosen, pairs.rejected)
            of_good = cross_entropy(good - bad_opposite(pairs), self.label_smoothing)
            of_bad = cross_entropy(good_opposite(pairs) - bad, self.label_smoothing)
            return of_good + (of_bad - of_bad.detach())

        return losses

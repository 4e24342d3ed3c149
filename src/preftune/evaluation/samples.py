"""What two models' answers to the same prompts say about them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from preftune.evaluation.statistics import Metrics, mean_of
from preftune.sampling.sample import Sample

_PHRASE_TOKENS = 4
_LOOPING = 0.5  # of phrases repeated
_OPENING_TOKENS = 32


@dataclass(frozen=True)
class Samples:
    """One answer from each model to each prompt."""

    before: Sequence[Sample]
    after: Sequence[Sample]
    # Of each answer in `before`, where it was scored: the reference's log-probability less the policy's.
    log_ratios: Sequence[float] = ()

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> Samples:
        """From `dataclasses.asdict`."""
        before, after = ([Sample(**one) for one in stored[side]] for side in ("before", "after"))
        return cls(before, after, stored["log_ratios"])

    def measures(self) -> dict[str, np.ndarray]:
        """Each as [before or after, prompt]."""
        sides = self.before, self.after
        repetition = np.array([[_repetition(sample) for sample in side] for side in sides])
        played = {
            name: np.array([[one.episode[key] for one in side if one.episode] for side in sides])  # type: ignore[literal-required]
            for name, key in (("turns", "turns"), ("tool_errors", "errors"))
            if self.before[0].episode
        }
        return played | {
            "length": np.array([[len(sample.tokens) for sample in side] for side in sides]),
            "repetition": repetition,
            "looping": repetition > _LOOPING,
            "ended": np.array([[sample.ended for sample in side] for side in sides]),
            "empty": np.array([[not sample.transcript.strip() for sample in side] for side in sides]),
        }

    def metrics(self) -> Metrics:
        prompts, measures = np.arange(len(self.before)), self.measures()
        found: Metrics = {"samples": len(prompts), "samples/longest": int(measures["length"].max())}
        for name, (before, after) in measures.items():
            found |= mean_of(f"samples/{name}_before", before, prompts, is_share=before.dtype == bool)
            found |= mean_of(f"samples/{name}", after, prompts, is_share=after.dtype == bool)
        found |= {"samples/diversity_before": _diversity(self.before), "samples/diversity": _diversity(self.after)}
        if not len(self.log_ratios):
            return found
        lengths = measures["length"][0]
        return found | mean_of("samples/kl", np.array(self.log_ratios) / lengths, prompts, lengths)


def _repetition(sample: Sample) -> float:
    """The share of its phrases that repeat an earlier one, in the turn where that is highest."""
    turns = (_phrases(tokens, _PHRASE_TOKENS) for tokens in sample.tokens_by_turn)
    return max(1 - len(set(phrases)) / len(phrases) if phrases else 0.0 for phrases in turns)


def _diversity(samples: Sequence[Sample]) -> float:
    """Distinct token pairs over all of them. Only openings count, or longer answers would always score lower."""
    pairs = [pair for sample in samples for pair in _phrases([-1, *sample.tokens[:_OPENING_TOKENS]], 2)]
    return len(set(pairs)) / max(len(pairs), 1)


def _phrases(tokens: list[int], size: int) -> list[tuple[int, ...]]:
    return [tuple(tokens[start : start + size]) for start in range(len(tokens) - size + 1)]

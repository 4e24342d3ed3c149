"""What two models' answers to the same prompts say about them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from preftune.evaluation.statistics import Metrics, mean_of
from preftune.sampling.sample import Sample

_PHRASE_TOKENS, _LONGEST_PHRASE_TOKENS = 4, 16
_LOOPING = 0.5  # of phrases repeated
_OPENING_TOKENS = 32
LONGEST_ANSWER = 2048  # tokens that an answer gets before it counts as one that does not end
_RECENT_TOKENS, _LONG_PHRASE = 256, 48  # in which to look for a short loop; the tokens that show a long one


@dataclass(frozen=True)
class Samples:
    """One answer from each model to each prompt."""

    before: Sequence[Sample]
    after: Sequence[Sample]
    # Of each answer in `before`, where it was scored: the reference's log-probability less the policy's.
    log_ratios: Sequence[float] = ()
    scored: Sequence[
        Sample
    ] = ()  # the answers that those are of, if some in `before` have since been given more tokens

    def measures(self) -> dict[str, np.ndarray]:
        """Return measures such as length and repetition, each of shape [2, prompts] with the start first."""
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
            "looping": np.array([[any(map(_mostly_repeats, one.tokens_by_turn)) for one in side] for side in sides]),
            "ended": np.array([[sample.ended for sample in side] for side in sides]),
            "empty": np.array([[_is_empty(sample) for sample in side] for side in sides]),
            "cut_in_thought": np.array([[is_cut_in_thought(sample) for sample in side] for side in sides]),
        }

    def metrics(self) -> Metrics:
        """Return the figures on both models' answers, with their intervals."""
        prompts, measures = np.arange(len(self.before)), self.measures()
        found: Metrics = {"samples": len(prompts), "samples/longest": int(measures["length"].max())}
        for name, (before, after) in measures.items():
            found |= mean_of(f"samples/{name}_before", before, prompts, is_share=before.dtype == bool)
            found |= mean_of(f"samples/{name}", after, prompts, is_share=after.dtype == bool)
        found |= {"samples/diversity_before": _diversity(self.before), "samples/diversity": _diversity(self.after)}
        changed = [was.transcript != now.transcript for was, now in zip(self.before, self.after, strict=True)]
        found |= mean_of("samples/changed", changed, prompts, is_share=True)
        if not len(self.log_ratios):
            return found
        lengths = np.array([len(one.tokens) for one in self.scored or self.before])
        return found | mean_of("samples/kl", np.array(self.log_ratios) / lengths, prompts, lengths)


def loops(sample: Sample) -> bool:
    """Return whether an answer is going round in circles at its end. A long thought may repeat itself earlier."""
    tokens = (sample.tokens_by_turn or [[]])[-1]
    if _mostly_repeats(tokens[-_RECENT_TOKENS:]):
        return True
    return len(tokens) > _RECENT_TOKENS and _phrases(tokens, _LONG_PHRASE).count(tuple(tokens[-_LONG_PHRASE:])) > 2


def _mostly_repeats(tokens: Sequence[int]) -> bool:
    """Return whether a text is mostly a loop. A longer text must repeat longer phrases to count as one."""
    phrases = _phrases(tokens, min(max(len(tokens) // 8, _PHRASE_TOKENS), _LONGEST_PHRASE_TOKENS))
    return len(set(phrases)) < (1 - _LOOPING) * len(phrases)


def is_cut_off(sample: Sample, limit: int) -> bool:
    """Return whether this limit on tokens ended a plain answer that was still getting somewhere."""
    return not (sample.ended or sample.episode or loops(sample)) and len(sample.tokens) >= limit


def is_cut_in_thought(sample: Sample) -> bool:
    """Return whether a limit on tokens ended the answer in a thought that was still getting somewhere."""
    return not sample.ended and sample.split.in_thought and not loops(sample)


def _is_empty(sample: Sample) -> bool:
    has_only_a_thought = sample.ended and not sample.episode and not sample.split.final_answer.strip()
    return not sample.transcript.strip() or (has_only_a_thought and bool(sample.split.thought))


def _repetition(sample: Sample) -> float:
    """Return the share of phrases that repeat an earlier one, in the turn where that share is highest."""
    turns = (_phrases(tokens, _PHRASE_TOKENS) for tokens in sample.tokens_by_turn)
    return max(1 - len(set(phrases)) / len(phrases) if phrases else 0.0 for phrases in turns)


def _diversity(samples: Sequence[Sample]) -> float:
    """Return the share of distinct token pairs in the answers' openings. Whole answers would score by length."""
    pairs = [pair for sample in samples for pair in _phrases([-1, *_opening(sample)], 2)]
    return len(set(pairs)) / max(len(pairs), 1)


def _opening(sample: Sample) -> Sequence[object]:
    """Return an answer's first tokens or, since thoughts tend to open alike, the first words after its thought."""
    split = sample.split
    return (split.final_answer.split() if split.thought and not split.in_thought else sample.tokens)[:_OPENING_TOKENS]


def _phrases(tokens: Sequence[object], size: int) -> list[tuple[object, ...]]:
    return [tuple(tokens[start : start + size]) for start in range(len(tokens) - size + 1)]

"""What a judge says of two models' answers to the same prompts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from preftune.core.types import Example
from preftune.data.prompts import Prompt, Prompts
from preftune.evaluation.samples import LONGEST_ANSWER, Samples, is_cut_in_thought, is_cut_off
from preftune.evaluation.statistics import Metrics, mean_of, wins
from preftune.sampling.journal import Journal
from preftune.sampling.judges.rewards import Group, Judges
from preftune.sampling.sample import answer_of, written_answers


@dataclass(frozen=True)
class PairedRewards:
    """Both models' rewards on each prompt, as arrays of shape [2, prompts] with the starting model first.

    An answer that a judge cannot score never counts in the tuned model's favour.
    """

    totals: np.ndarray  # as the judges gave them, with NaN for no verdict
    parts: dict[str, np.ndarray]  # likewise, each judge's before its weight
    # Where a judge scored the start's answer and not the tuned model's, that one has the judge's worst score.
    cautious: np.ndarray
    # Any answer without a score has the worst. A judge that fails at random then costs both models alike.
    even: np.ndarray
    counted: np.ndarray  # the indices of the prompts that `cautious` counts
    cut: (
        np.ndarray
    )  # for each prompt, whether an answer was cut off in mid-thought, or the start's at the longest limit

    @classmethod
    def of(
        cls,
        judges: Judges,
        prompts: Sequence[Prompt],
        samples: Samples,
        journal: Journal | None = None,
        must_stop: Callable[[], object] = lambda: None,
    ) -> PairedRewards:
        """Ask the judges. An unfinished answer is judged as it stands, or failing to end would be a gain."""
        pairs = list(zip(samples.before, samples.after, strict=True))
        rewards = judges.rewards(list(map(Group, prompts, pairs)), journal, must_stop)
        parts = {name: np.array(scores, np.float64).T for name, scores in rewards.parts.items()}
        penalties = judges.length_penalty * samples.measures()["length"]
        cautious, even, scored = (
            -penalties.astype(np.float64),
            -penalties.astype(np.float64),
            np.zeros(len(pairs), bool),
        )
        for judge, weight, scores in zip(judges.judges, judges.weights, parts.values(), strict=True):
            own = _with_unread_duels(scores) if judge.pairwise else scores
            known = ~np.isnan(own)
            if known.any():
                filled = np.where(known, weight * own, np.nanmin(weight * own))
                cautious += filled * known[0]
                even += np.where(np.isnan(scores), weight / 2, filled) if judge.pairwise else filled * known.any(0)
                scored |= known[0]
        cut = np.array([any(map(is_cut_in_thought, both)) or is_cut_off(both[0], LONGEST_ANSWER) for both in pairs])
        totals = np.array(rewards.totals, np.float64).T
        return cls(totals, parts, cautious, even, np.flatnonzero(scored & ~cut), cut)

    @property
    def leads(self) -> np.ndarray:
        """Return the tuned model's reward minus the start's, for each prompt. It is 0 or NaN if one is missing."""
        return np.where(self.cut, 0, self.totals[1] - self.totals[0])

    @property
    def shown(self) -> list[list[dict[str, Any]]]:
        """Return the rewards for the report, by prompt and then by model, with each judge's score if several."""

        def entry(side: int, prompt: int) -> dict[str, Any]:
            parts = {name: _or_none(scores[side, prompt]) for name, scores in self.parts.items()}
            return {"reward": _or_none(self.totals[side, prompt])} | ({"rewards": parts} if len(parts) > 1 else {})

        return [[entry(side, prompt) for side in (0, 1)] for prompt in range(self.totals.shape[1])]


def _with_unread_duels(scores: np.ndarray) -> np.ndarray:
    """Count a comparison without a readable verdict as the tuned model's loss, since its answer may be the cause."""
    return np.where(np.isnan(scores), [[1.0], [0.0]], scores)


def _or_none(value: float) -> float | None:
    return None if np.isnan(value) else float(value)


def reward_means(prefix: str, rewards: PairedRewards) -> Metrics:
    """Return the mean reward before and after, and its change, with names that begin with `prefix`."""
    counted, (before, after) = rewards.counted, rewards.cautious[:, rewards.counted]
    found = mean_of(f"{prefix}/reward_before", before, counted) | mean_of(f"{prefix}/reward", after, counted)
    return found | _of_leads(f"{prefix}/reward_change", rewards, lambda leads: leads)


def _of_leads(name: str, rewards: PairedRewards, measure: Callable[[np.ndarray], np.ndarray], **more: Any) -> Metrics:
    """Average a measure of the tuned model's lead. A gain must hold under `cautious`, and a loss under `even` too."""
    every, counted = np.flatnonzero(~rewards.cut), rewards.counted
    found = mean_of(name, measure(np.diff(rewards.cautious, axis=0)[0, counted]), counted, **more)
    if found and any(np.isnan(scores).any() for scores in rewards.parts.values()):
        even = mean_of(name, measure(np.diff(rewards.even, axis=0)[0, every]), every, **more)
        found[f"{name}_interval"][1] = max(found[f"{name}_interval"][1], even[f"{name}_interval"][1])
    return found


def judged_metrics(rewards: PairedRewards, samples: Samples) -> Metrics:
    """Return the figures on the two models' rewards, each with its interval."""
    counted = rewards.counted
    found: Metrics = {"samples/unjudged": len(rewards.cut) - len(counted)}
    if not len(counted):
        return found
    found["samples/unjudged_tuned"] = int(np.isnan(rewards.totals[1, counted]).sum())
    (before, after), lengths = rewards.cautious[:, counted], samples.measures()["length"][:, counted]
    found |= reward_means("samples", rewards) | _of_leads("samples/win_rate", rewards, wins, is_share=True)
    for label, scores in rewards.parts.items() if len(rewards.parts) > 1 else ():
        read = np.flatnonzero(~np.isnan(scores).any(0) & ~rewards.cut)
        (was, now), name = scores[:, read], f"samples/rewards/{label}/mean"
        for key, values in ((f"{name}_before", was), (name, now), (f"{name}_change", now - was)):
            found |= mean_of(key, values, read)
    if samples.before[0].episode:
        for name, values in (("success_before", before), ("success", after)):
            is_scored = ~np.isnan(rewards.totals[int(name == "success"), counted])
            found |= mean_of(f"samples/{name}", (values >= 1) & is_scored, counted, is_share=True)
    found |= mean_of("samples/length_change", growth := lengths[1] - lengths[0], counted)
    return found | {"samples/reward_change_at_equal_length": _at_no_growth(after - before, growth)}


def judged_outcomes(rewards: PairedRewards, prompts: Prompts) -> dict[str, Any]:
    """Return each prompt's reward in the form of `Comparison.outcomes`, so that runs can be ranked."""
    indices, values = list(range(len(prompts))), rewards.cautious[1].tolist()
    shares, key = np.isin(indices, rewards.counted).astype(float).tolist(), prompts.corpus.fingerprint
    return {
        "key": key,
        "prompts": indices,
        "partners": indices,
        "shares": shares,
        "summed": values,
        "per_token": values,
    }


def judged_pairs(leads: np.ndarray, prompts: Prompts, samples: Samples) -> list[dict[str, Any]]:
    """Return the two answers to each prompt on which one model leads, the better first. An export rescores them."""
    pairs = []
    for prompt, lead, *both in zip(prompts, leads, samples.before, samples.after, strict=True):
        if abs(lead) > 0 and not prompt.example.images and all(one.tokens for one in both):
            opening, answers = written_answers(both[::-1] if lead > 0 else both)
            kept = [{key: one[key] for key in ("token_ids", "scored", "branches") if key in one} for one in answers]
            pairs.append({"prompt_ids": opening or prompt.example.prompt.tolist(), "answers": kept})
    return pairs


def examples_of(pairs: Sequence[dict[str, Any]]) -> list[Example]:
    """Turn the stored result of `judged_pairs` back into examples."""
    return [
        Example(
            np.array(pair["prompt_ids"], np.int32),
            tuple(answer_of(answer, rank=rank) for rank, answer in enumerate(pair["answers"])),
            source=f"judged pair {number}",
        )
        for number, pair in enumerate(pairs, 1)
    ]


def _at_no_growth(leads: np.ndarray, growth: np.ndarray) -> float:
    """Estimate the tuned model's lead at equal length, from a straight line through lead against growth."""
    if np.ptp(growth) == 0:
        return 0.0 if growth[0] else float(leads.mean())
    return float(np.polyfit(growth, leads, 1)[1])

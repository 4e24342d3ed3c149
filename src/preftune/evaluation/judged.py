"""What a judge says of two models' answers to the same prompts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from preftune.core.types import Example
from preftune.data.prompts import Prompt, Prompts
from preftune.evaluation.evidence import answers_side_by_side
from preftune.evaluation.health import held_out_findings
from preftune.evaluation.samples import Samples
from preftune.evaluation.statistics import Metrics, mean_of, wins
from preftune.evaluation.verdict import conclude
from preftune.objectives.traits import Traits
from preftune.sampling.journal import Journal
from preftune.sampling.judges.rewards import Group, Judges
from preftune.sampling.sample import Sample, answer_of, written_answers


def paired_rewards(
    judges: Judges,
    prompts: Sequence[Prompt],
    samples: Samples,
    journal: Journal | None = None,
    must_stop: Callable[[], object] = lambda: None,
) -> np.ndarray:
    """[before or after, prompt], with NaN for no verdict.

    An unfinished answer is judged as it stands: leaving it out would flatter a model that fails to end.
    """
    groups = [Group(prompt, both) for prompt, *both in zip(prompts, samples.before, samples.after, strict=True)]
    return np.array(judges.rewards(groups, journal, must_stop).totals, np.float64).T


def judged_outcomes(rewards: np.ndarray, prompts: Prompts) -> dict[str, Any]:
    """As `Comparison.outcomes`, for prompts alone."""
    places, values = list(range(len(prompts))), np.nan_to_num(rewards[1]).tolist()
    shares = (~np.isnan(rewards[1])).astype(float).tolist()
    key = prompts.corpus.fingerprint
    return {"key": key, "prompts": places, "partners": places, "shares": shares, "summed": values, "per_token": values}


def judged_pairs(rewards: np.ndarray, prompts: Prompts, samples: Samples) -> list[dict[str, Any]]:
    """The two answers to each prompt that the judge told apart, the better first. An export scores them again."""
    pairs = []
    for prompt, lead, *both in zip(prompts, rewards[1] - rewards[0], samples.before, samples.after, strict=True):
        if abs(lead) > 0 and not prompt.example.pictures and all(one.tokens for one in both):
            opening, answers = written_answers(both[::-1] if lead > 0 else both)
            kept = [{key: one[key] for key in ("token_ids", "scored", "branches") if key in one} for one in answers]
            pairs.append({"prompt_ids": opening or prompt.example.prompt.tolist(), "answers": kept})
    return pairs


def examples_of(pairs: Sequence[dict[str, Any]]) -> list[Example]:
    """From `judged_pairs`."""
    return [
        Example(
            np.array(pair["prompt_ids"], np.int32),
            tuple(answer_of(answer, rank=rank) for rank, answer in enumerate(pair["answers"])),
            source=f"judged pair {number}",
        )
        for number, pair in enumerate(pairs, 1)
    ]


def judged_metrics(rewards: np.ndarray, samples: Samples) -> Metrics:
    read = np.flatnonzero(~np.isnan(rewards).any(0))
    found: Metrics = {"samples/unjudged": rewards.shape[1] - len(read)}
    if not len(read):
        return found
    (before, after), lengths = rewards[:, read], samples.measures()["length"][:, read]
    leads, growth = after - before, lengths[1] - lengths[0]
    for name, values in (("reward_before", before), ("reward", after), ("reward_change", leads)):
        found |= mean_of(f"samples/{name}", values, read)
    if samples.before[0].episode:
        for name, values in (("success_before", before), ("success", after)):
            found |= mean_of(f"samples/{name}", values >= 1, read, is_share=True)
    found |= mean_of("samples/win_rate", wins(leads), read, is_share=True)
    found |= mean_of("samples/length_change", growth, read)
    return found | {"samples/reward_change_at_equal_length": _at_no_growth(leads, growth)}


def assess_round(
    judges: Judges,
    prompts: Prompts,
    first: Sequence[Sample],
    answers: Sequence[Sample],
    traits: Traits,
    journal: Journal,
    must_stop: Callable[[], object],
) -> dict[str, Any]:
    """What a round's evaluation.json holds. `first` are the starting model's answers."""
    samples = Samples(first, answers)
    rewards = paired_rewards(judges, prompts, samples, journal, must_stop)
    metrics = {"prompts": len(prompts)} | samples.metrics() | judged_metrics(rewards, samples)
    if "samples/reward" not in metrics:
        raise judges.unreadable("both answers to any held-out prompt")
    findings = held_out_findings(metrics, samples, traits, trained=0)
    result = conclude(metrics, findings, why_not="Add prompts, or raise eval.holdout.")
    result["summary"] = [line.replace("eval.sample_tokens", "sample.max_tokens") for line in result["summary"]]
    return {
        "data": "the prompts held out of all rounds, against the model that round 1 started from",
        "data_fingerprint": prompts.corpus.fingerprint,
        "samples": answers_side_by_side(samples, prompts),
        "judged_pairs": judged_pairs(rewards, prompts, samples),
        "result": result,
    }


def _at_no_growth(leads: np.ndarray, growth: np.ndarray) -> float:
    """Where the line through the leads, against the change in length, meets no change."""
    if np.ptp(growth) == 0:
        return 0.0 if growth[0] else float(leads.mean())
    return float(np.polyfit(growth, leads, 1)[1])

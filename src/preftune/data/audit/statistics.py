"""Findings and statistics that need all the rows at once."""

from __future__ import annotations

from itertools import pairwise
from statistics import median_low
from typing import Any

import numpy as np
from numpy.typing import NDArray

from preftune.core.types import common_prefix
from preftune.data.audit.findings import MAX_LISTED, Audit
from preftune.data.tokenization.store import TokenStore

Keys = NDArray[np.uint64]
Indices = NDArray[np.int64]
_SAMPLED_PROMPTS = 1000


def add_statistics(store: TokenStore, audit: Audit) -> None:
    """Add the findings that compare rows, such as duplicates, and the length and sharing statistics to `audit`."""
    examples, answers = store.examples, store.answers
    if not len(examples):
        return
    owner = np.repeat(np.arange(len(examples)), examples["answers"])
    prompts, ranks, labels = examples["key"], answers["rank"], answers["label"]
    hashes = _mix(prompts[owner], answers["key"])  # a hash of each answer with its prompt

    def flag(kind: str, found: Indices) -> None:
        if len(found := np.unique(found)):
            audit.totals[kind] = len(found)
            listed = examples[found[:MAX_LISTED]]
            audit.listed[kind] = [(source, row, "") for source, row in listed[["source", "row"]].tolist()]

    with_rank = _mix(hashes, (ranks.astype(np.int64) * 4 + labels + 8).astype(np.uint64))
    flag("duplicate", _repeats(np.add.reduceat(with_rank, examples["first_answer"])))
    flag("repeated_prompt", _repeats(prompts))

    better, worse = _ordered_pairs(owner, ranks)
    differ = hashes[better] != hashes[worse]
    reversed_pair = differ & np.isin(_mix(hashes[better], hashes[worse]), _mix(hashes[worse], hashes[better]))
    both_labels = np.isin(hashes, np.intersect1d(hashes[labels == 1], hashes[labels == 0])) & (labels >= 0)
    flag("contradictory", np.concatenate([owner[better[reversed_pair]], owner[both_labels]]))
    flag("reward_disagrees", owner[better[answers["reward"][better] < answers["reward"][worse]]])

    lengths = answers["scored"]
    groups = {
        "prompt": examples["length"],
        "chosen": lengths[(ranks == 0) | (labels == 1)],
        "rejected": lengths[(ranks > 0) | (labels == 0)],
        "answer": lengths[(ranks < 0) & (labels < 0)],
        "longest": examples["length"] + np.maximum.reduceat(answers["longest"], examples["first_answer"]),
    }
    found = audit.statistics
    found["lengths"] = {name: _distribution(values) for name, values in groups.items() if len(values)}
    if len(images := store.images):
        rows, distinct = int((examples["images"] > 0).sum()), len(np.unique(images["key"]))
        found["pictures"] = {"count": len(images), "distinct": distinct, "rows": rows}
        if audit.unit == "tokens":
            found["lengths"]["picture"] = _distribution(images["slots"])
    found["prompts"] = len(examples) - audit.totals.get("repeated_prompt", 0)
    whole_answers = ~examples["final_token"][owner[better]]
    if pairs := int(whole_answers.sum()):
        gap = (lengths[better] - lengths[worse])[whole_answers]
        longer, shorter = int((gap > 0).sum()), int((gap < 0).sum())
        found["length_bias"] = {
            "pairs": pairs,
            "chosen_longer": longer,
            "rejected_longer": shorter,
            "chosen_longer_share": longer / pairs,
            "rejected_longer_share": shorter / pairs,
        }
    if (labels >= 0).any():
        found["labels"] = {"desirable": int((labels == 1).sum()), "undesirable": int((labels == 0).sum())}
    separate = int(examples["length"][owner].sum(dtype=np.int64) + answers["length"].sum(dtype=np.int64))
    # An answer's last token is only predicted, so it is not an input to the model.
    fed = np.maximum(answers["length"][_firsts(hashes)] - 1, 0)
    shared = int(examples["length"][_firsts(prompts)].sum(dtype=np.int64) + fed.sum(dtype=np.int64))
    found["sharing"] = {"separate": separate, "shared": shared, "saved_share": 1 - shared / max(separate, 1)}
    found["sharing"]["prefix"] = _usual_prefix(store, _firsts(prompts))


def _usual_prefix(store: TokenStore, distinct: Indices) -> int:
    """Return how many leading tokens two different prompts share, as the median over a sample of pairs.

    `distinct` is sorted by the prompts' hashes, so its neighbours are a random sample.
    """
    spans = store.examples[distinct[:_SAMPLED_PROMPTS]][["start", "length"]].tolist()
    prompts = [store.tokens[start : start + length] for start, length in spans]
    return median_low([common_prefix(one, other) for one, other in pairwise(prompts)] or [0])


def _mix(one: Keys, other: Keys) -> Keys:
    """Return a hash of two hashes, in which their order matters."""
    mixed = (one * np.uint64(0x9E3779B97F4A7C15) + other) * np.uint64(0xBF58476D1CE4E5B9)
    return (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0x94D049BB133111EB)


def _firsts(keys: Keys) -> Indices:
    return np.unique(keys, return_index=True)[1]


def _repeats(keys: Keys) -> Indices:
    is_repeat = np.ones(len(keys), dtype=bool)
    is_repeat[_firsts(keys)] = False
    return np.flatnonzero(is_repeat)


def _ordered_pairs(owner: Indices, ranks: NDArray[Any]) -> tuple[Indices, Indices]:
    """Return the indices of the better and the worse answer of every pair, within an example, that is not a tie."""
    better, worse = [], []
    left, gap = np.arange(len(owner)), 0
    while len(left):
        gap += 1
        left = left[left + gap < len(owner)]
        left = left[owner[left] == owner[left + gap]]
        ahead, behind = left[ranks[left] < ranks[left + gap]], left[ranks[left] > ranks[left + gap]]
        better += [ahead, behind + gap]
        worse += [ahead + gap, behind]
    return np.concatenate(better), np.concatenate(worse)


def _distribution(values: NDArray[Any]) -> dict[str, int]:
    points = np.percentile(values, [0, 50, 90, 99, 100], method="inverted_cdf")
    return dict(zip(("min", "median", "p90", "p99", "max"), map(int, points), strict=True))

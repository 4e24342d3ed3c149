"""Which answer is which in a pack's flat tensors. Indices are computed on the CPU, so no GPU is waited for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from preftune.core.errors import InputError
from preftune.core.tensors import Tensor, on_device, torch
from preftune.core.types import Answer, Example, Scores


def floats(values: ArrayLike, like: Tensor) -> Tensor:
    return on_device(torch.tensor(np.asarray(values), dtype=like.dtype), like.device)


def indices(values: ArrayLike, like: Tensor) -> Tensor:
    return on_device(torch.tensor(np.asarray(values), dtype=torch.int64), like.device)


def all_answers(examples: Sequence[Example]) -> list[Answer]:
    return [answer for example in examples for answer in example.answers]


def answer_lengths(examples: Sequence[Example]) -> NDArray[np.int64]:
    return np.array([answer.length for answer in all_answers(examples)], dtype=np.int64)


def answer_weights(examples: Sequence[Example]) -> NDArray[np.float64]:
    """Each answer's example's weight."""
    return np.array([example.weight for example in examples for _ in example.answers], dtype=np.float64)


def ordered_pairs(example: Example) -> list[tuple[int, int]]:
    """The places of each better and worse answer. A final-token row compares its first chosen token alone."""
    ranks = [(place, answer.rank) for place, answer in enumerate(example.answers) if answer.rank is not None]
    pairs = [(better, worse) for better, high in ranks for worse, low in ranks if high < low]
    return pairs[:1] if example.final_token else pairs


def best_answers(examples: Sequence[Example]) -> NDArray[np.bool_]:
    """For each answer, whether it is one to imitate: chosen, best-ranked, desirable or the only one."""
    best: list[bool] = []
    for example in examples:
        top = min(answer.rank or 0 for answer in example.answers)
        flags = [(answer.rank or 0) == top and answer.label is not False for answer in example.answers]
        if example.final_token:
            flags = [place == flags.index(True) for place in range(len(flags))]
        best += flags
    return np.array(best)


@dataclass(frozen=True)
class Pairing:
    """Every ordered pair of some examples, example after example."""

    chosen: NDArray[np.int64]  # places among all the answers
    rejected: NDArray[np.int64]
    example: NDArray[np.int64]
    share: NDArray[np.float64]  # one over the number of its example's pairs

    @classmethod
    def of(cls, examples: Sequence[Example]) -> Pairing:
        rows = []
        start = 0
        for number, example in enumerate(examples):
            rows += [(start + better, start + worse, number) for better, worse in ordered_pairs(example)]
            start += len(example.answers)
        chosen, rejected, owner = np.array(rows, dtype=np.int64).reshape(-1, 3).T
        return cls(chosen, rejected, owner, 1 / np.bincount(owner)[owner])


class Answers:
    """Scored answers, as an objective's `loss` sees them. Every attribute is a tensor of one value each.

    `logp` is the policy's summed log-probability and `length` the number of tokens in that sum.
    """

    def __init__(
        self, logp: Tensor, length: Tensor, ref_logp: Tensor | None = None, data_reward: Tensor | None = None
    ) -> None:
        self.logp = logp
        self.length = length
        self._ref_logp = ref_logp
        self._data_reward = data_reward

    @property
    def ref_logp(self) -> Tensor:
        """The reference's summed log-probability."""
        if self._ref_logp is None:
            raise InputError("The objective reads the reference, so it cannot have `needs_reference = False`.")
        return self._ref_logp

    @property
    def logratio(self) -> Tensor:
        """`logp - ref_logp`."""
        return self.logp - self.ref_logp

    @property
    def data_reward(self) -> Tensor:
        """The reward that the data gives the answer."""
        if self._data_reward is None:
            raise InputError("The objective reads `data_reward`: make it a class with `needs_rewards = True`.")
        return self._data_reward


def pick_answers(scores: Scores, places: NDArray[np.int64], *, rewards: bool = False) -> Answers:
    index = indices(places, scores.logps)
    data_reward = None
    if rewards:
        answers = all_answers(scores.examples)
        given: list[Any] = [answers[place].reward for place in places]
        data_reward = floats(given, scores.logps)
    return Answers(
        scores.logps[index],
        scores.lengths[index].to(scores.logps.dtype),
        None if scores.ref_logps is None else scores.ref_logps[index],
        data_reward,
    )


def token_sums(
    values: Tensor, lengths: NDArray[np.int64], places: NDArray[np.int64], skip: NDArray[np.int64] | int = 0
) -> Tensor:
    """For each answer in `places`, the sum of per-token `values` after its first `skip` tokens."""
    counts = lengths[places] - skip
    owner = np.repeat(np.arange(len(places)), counts)
    tokens = np.arange(counts.sum()) + (np.cumsum(lengths)[places] - np.cumsum(counts))[owner]
    return values.new_zeros(len(places)).index_add(0, indices(owner, values), values[indices(tokens, values)])


def slice_scores(scores: Scores, start: int, stop: int) -> Scores:
    """The scores of the examples from `start` to `stop`, as a batch of their own."""
    before, examples = scores.examples[:start], scores.examples[start:stop]
    first_answer, first_token = len(all_answers(before)), int(answer_lengths(before).sum())
    answers = slice(first_answer, first_answer + len(all_answers(examples)))
    tokens = slice(first_token, first_token + int(answer_lengths(examples).sum()))

    def part(values: Tensor | None, where: slice) -> Tensor | None:
        return None if values is None else values[where]

    return Scores(
        examples=examples,
        positions=range(len(examples)),
        logps=scores.logps[answers],
        lengths=scores.lengths[answers],
        token_logps=scores.token_logps[tokens],
        token_correct=scores.token_correct[tokens],
        ref_logps=part(scores.ref_logps, answers),
        ref_token_logps=part(scores.ref_token_logps, tokens),
        log_sum_sq=part(scores.log_sum_sq, tokens),
        logits=part(scores.logits, slice(start, stop)),
        ref_logits=part(scores.ref_logits, slice(start, stop)),
    )

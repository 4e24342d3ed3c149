"""Locates answers in a pack's flat tensors. Indices are computed on the CPU, to avoid waiting for the GPU."""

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
    """Return `values` as a tensor with the dtype and device of `like`."""
    return on_device(torch.tensor(np.asarray(values), dtype=like.dtype), like.device)


def indices(values: ArrayLike, like: Tensor) -> Tensor:
    """Return `values` as an int64 tensor on the device of `like`."""
    return on_device(torch.tensor(np.asarray(values), dtype=torch.int64), like.device)


def all_answers(examples: Sequence[Example]) -> list[Answer]:
    """Return the answers of all the examples, as one flat list."""
    return [answer for example in examples for answer in example.answers]


def answer_lengths(examples: Sequence[Example]) -> NDArray[np.int64]:
    """Return the number of scored tokens in each answer."""
    return np.array([answer.length for answer in all_answers(examples)], dtype=np.int64)


def answer_weights(examples: Sequence[Example]) -> NDArray[np.float64]:
    """Return, for each answer, the weight of its example."""
    return np.array([example.weight for example in examples for _ in example.answers], dtype=np.float64)


def ordered_pairs(example: Example) -> list[tuple[int, int]]:
    """Return the indices (better, worse) of every two answers that differ in rank.

    A final-token example gives one pair only, with its first chosen token.
    """
    ranks = [(index, answer.rank) for index, answer in enumerate(example.answers) if answer.rank is not None]
    pairs = [(better, worse) for better, high in ranks for worse, low in ranks if high < low]
    return pairs[:1] if example.final_token else pairs


def best_answers(examples: Sequence[Example]) -> NDArray[np.bool_]:
    """Return a mask of the answers to imitate: those that are chosen, best-ranked, desirable or the only one."""
    best: list[bool] = []
    for example in examples:
        top = min(answer.rank or 0 for answer in example.answers)
        flags = [(answer.rank or 0) == top and answer.label is not False for answer in example.answers]
        if example.final_token:
            flags = [index == flags.index(True) for index in range(len(flags))]
        best += flags
    return np.array(best)


@dataclass(frozen=True)
class Pairing:
    """The indices of every (chosen, rejected) pair in some examples, ordered by example."""

    chosen: NDArray[np.int64]  # indices into the flat list of answers
    rejected: NDArray[np.int64]
    example: NDArray[np.int64]
    share: NDArray[np.float64]  # one over the number of its example's pairs

    @classmethod
    def of(cls, examples: Sequence[Example]) -> Pairing:
        """Build the pairing of these examples."""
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
        """Return the reference model's summed log-probability."""
        if self._ref_logp is None:
            raise InputError("The objective reads the reference, so it cannot have `needs_reference = False`.")
        return self._ref_logp

    @property
    def logratio(self) -> Tensor:
        """Return `logp - ref_logp`."""
        return self.logp - self.ref_logp

    @property
    def data_reward(self) -> Tensor:
        """Return the reward that the data gives each answer."""
        if self._data_reward is None:
            raise InputError("The objective reads `data_reward`: make it a class with `needs_rewards = True`.")
        return self._data_reward


def pick_answers(scores: Scores, selected: NDArray[np.int64], *, rewards: bool = False) -> Answers:
    """Return the answers at the indices `selected`. With `rewards`, include the data's rewards."""
    picked = indices(selected, scores.logps)
    data_reward = None
    if rewards:
        answers = all_answers(scores.examples)
        given: list[Any] = [answers[index].reward for index in selected]
        data_reward = floats(given, scores.logps)
    return Answers(
        scores.logps[picked],
        scores.lengths[picked].to(scores.logps.dtype),
        None if scores.ref_logps is None else scores.ref_logps[picked],
        data_reward,
    )


def token_sums(
    values: Tensor, lengths: NDArray[np.int64], selected: NDArray[np.int64], skip: NDArray[np.int64] | int = 0
) -> Tensor:
    """Return, for each answer index in `selected`, the sum of per-token `values` after its first `skip` tokens."""
    counts = lengths[selected] - skip
    owner = np.repeat(np.arange(len(selected)), counts)
    tokens = np.arange(counts.sum()) + (np.cumsum(lengths)[selected] - np.cumsum(counts))[owner]
    return values.new_zeros(len(selected)).index_add(0, indices(owner, values), values[indices(tokens, values)])


def slice_scores(scores: Scores, start: int, stop: int) -> Scores:
    """Return the scores of the examples from `start` to `stop`, as a batch of their own."""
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

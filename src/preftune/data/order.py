"""The order of examples in an epoch, and the split of held-out prompts."""

from __future__ import annotations

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from preftune.core.errors import InputError
from preftune.data.corpus import Corpus

_HOLDOUT, _HOLDOUT_FROM, _HOLDOUT_MOST = 0.05, 100, 1000  # a share of the prompts, and numbers of examples
_HOLDOUT_STREAM = 2**32  # a random stream that no epoch uses


def epoch_order(
    corpus: Corpus, shuffle: Literal["prompts", "examples", "none"], seed: int, epoch: int
) -> NDArray[np.int64]:
    """A pure function of its arguments. `prompts` keeps the examples of a prompt together, in file order."""
    if shuffle == "none":
        return np.arange(len(corpus))
    if shuffle == "examples":
        return _permutation(len(corpus), seed, epoch)
    groups, count = _prompt_groups(corpus)
    return np.argsort(_permutation(count, seed, epoch)[groups], kind="stable")


def default_holdout(corpus: Corpus, fewest_prompts: int) -> float:
    """5% of the prompts, and about 1,000 examples at most. More if `fewest_prompts` takes no more than a third."""
    prompts = len(np.unique(corpus.task_keys))
    if len(corpus) < _HOLDOUT_FROM or prompts < 1 / _HOLDOUT:
        return 0.0
    fraction = min(_HOLDOUT, _HOLDOUT_MOST / len(corpus))
    return max(fraction, fewest_prompts / prompts) if prompts >= 3 * fewest_prompts else fraction


def split_holdout(corpus: Corpus, fraction: float, seed: int) -> tuple[Corpus, Corpus]:
    """Training and held-out examples in file order. `fraction` of the prompts, at least one, is held out."""
    groups, count = _prompt_groups(corpus)
    if fraction > 0 and count < 2:
        raise InputError("eval.holdout: the data has only one prompt, so none can be held out. Set eval.holdout=0.")
    wanted = min(max(round(fraction * count), 1), count - 1) if fraction > 0 else 0
    held = _permutation(count, seed, _HOLDOUT_STREAM)[groups] < wanted
    return corpus.select(np.flatnonzero(~held)), corpus.select(np.flatnonzero(held))


def _prompt_groups(corpus: Corpus) -> tuple[NDArray[np.int64], int]:
    """Each example's prompt or task, numbered by first appearance so that no order depends on the tokenizer."""
    _, firsts, groups = np.unique(corpus.task_keys, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(firsts))[groups], len(firsts)


def _permutation(size: int, seed: int, stream: int) -> NDArray[np.int64]:
    # NumPy promises a stable stream for its bit generators only, and a resumed run needs the same order.
    return np.argsort(np.random.PCG64([seed % 2**64, stream]).random_raw(size), kind="stable")

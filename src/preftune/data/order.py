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
    """Return the order of the examples in an epoch, which depends only on the arguments.

    `prompts` keeps the examples of a prompt together, in file order.
    """
    if shuffle == "none":
        return np.arange(len(corpus))
    if shuffle == "examples":
        return _permutation(len(corpus), seed, epoch)
    groups, count = _prompt_groups(corpus)
    return np.argsort(_permutation(count, seed, epoch)[groups], kind="stable")


def default_holdout(corpus: Corpus, fewest_prompts: int) -> float:
    """Return the default fraction of prompts to hold out: 5%, or less to keep to about 1,000 examples.

    It is raised to reach `fewest_prompts` if that takes no more than a third of them. For very little data it is 0.
    """
    prompts = len(np.unique(corpus.task_keys))
    if len(corpus) < _HOLDOUT_FROM or prompts < 1 / _HOLDOUT:
        return 0.0
    fraction = min(_HOLDOUT, _HOLDOUT_MOST / len(corpus))
    return max(fraction, fewest_prompts / prompts) if prompts >= 3 * fewest_prompts else fraction


def split_holdout(corpus: Corpus, fraction: float, seed: int) -> tuple[Corpus, Corpus]:
    """Split a corpus into training and held-out examples, both in file order.

    `fraction` of the prompts are held out, and at least one unless it is 0.
    """
    groups, count = _prompt_groups(corpus)
    if fraction > 0 and count < 2:
        raise InputError("eval.holdout: the data has only one prompt, so none can be held out. Set eval.holdout=0.")
    wanted = min(max(round(fraction * count), 1), count - 1) if fraction > 0 else 0
    held = _permutation(count, seed, _HOLDOUT_STREAM)[groups] < wanted
    return corpus.select(np.flatnonzero(~held)), corpus.select(np.flatnonzero(held))


def _prompt_groups(corpus: Corpus) -> tuple[NDArray[np.int64], int]:
    """Return each example's group (its prompt or task), and the number of groups.

    Groups are numbered by first appearance, so that no order depends on the tokenizer.
    """
    _, firsts, groups = np.unique(corpus.task_keys, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(firsts))[groups], len(firsts)


def _permutation(size: int, seed: int, stream: int) -> NDArray[np.int64]:
    # NumPy promises a stable stream for its bit generators only, and a resumed run needs the same order.
    return np.argsort(np.random.PCG64([seed % 2**64, stream]).random_raw(size), kind="stable")

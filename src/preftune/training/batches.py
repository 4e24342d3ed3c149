"""Which examples each step trains on. The order is a function of seed and epoch, so a position is one number."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from preftune.core.types import Example
from preftune.data import Corpus, epoch_order
from preftune.training.config import TrainConfig


def portion(amount: int | float, whole: int) -> int:
    """A count as it is, or a fraction of `whole`: at least 1."""
    return amount if isinstance(amount, int) else max(math.floor(amount * whole + 1e-9), 1)


class TrainBatches:
    def __init__(self, corpus: Corpus, config: TrainConfig) -> None:
        self.corpus, self._config = corpus, config
        batches = math.ceil(len(corpus) / config.batch_size)
        self.epoch_steps = batches if config.limit is None else min(portion(config.limit, batches), batches)
        if config.epochs is None and config.max_steps:
            self.steps = config.max_steps
        else:
            by_epochs = math.ceil((config.epochs or 1) * self.epoch_steps - 1e-9)
            self.steps = max(min(by_epochs, config.max_steps or by_epochs), 1)
        self._order: tuple[int, Any] = (-1, None)
        self.batch = lru_cache(maxsize=2)(self._batch)  # a batch prepared ahead must be the one that is then trained on

    def _batch(self, step: int) -> list[Example]:
        """The batch of the update that makes `step`, which counts from 1."""
        epoch, index = divmod(step - 1, self.epoch_steps)
        if self._order[0] != epoch:
            assert self._config.shuffle is not None
            self._order = epoch, epoch_order(self.corpus, self._config.shuffle, self._config.seed, epoch)
        size = self._config.batch_size
        return [self.corpus[int(row)] for row in self._order[1][index * size : (index + 1) * size]]

    def examples_after(self, step: int) -> int:
        epochs, steps = divmod(step, self.epoch_steps)
        size = self._config.batch_size
        return epochs * min(self.epoch_steps * size, len(self.corpus)) + steps * size


class EvalBatches:
    """Held-out data in one order, the same at every validation."""

    def __init__(self, corpus: Corpus, config: TrainConfig, limit: int | float | None = None) -> None:
        self._batches = TrainBatches(corpus, config.model_copy(update={"limit": limit, "epochs": 1, "max_steps": None}))
        self.corpus = corpus

    def __len__(self) -> int:
        return self._batches.steps

    def __iter__(self) -> Iterator[list[Example]]:
        return map(self._batches.batch, range(1, len(self) + 1))

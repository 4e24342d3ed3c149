"""Which examples each step trains on."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np

from preftune.core.types import Example
from preftune.data import Corpus, epoch_order
from preftune.training.config import TrainConfig

_PLANNED_BATCHES = 16


def portion(amount: int | float, whole: int) -> int:
    """Return an int as it is, or turn a float into that fraction of `whole`, but at least 1."""
    return amount if isinstance(amount, int) else max(math.floor(amount * whole + 1e-9), 1)


class BatchSource(ABC):
    """Gives the loop each step's batch. The loop asks for each once, in order."""

    def __init__(self, corpus: Corpus, config: TrainConfig, steps_a_batch: int = 1) -> None:
        assert config.shuffle is not None
        self.corpus, self._config = corpus, config
        batches = math.ceil(len(corpus) / config.batch_size)
        batches = batches if config.limit is None else min(portion(config.limit, batches), batches)
        self.epoch_steps = batches * steps_a_batch
        if config.epochs is None and config.max_steps:
            self.steps = config.max_steps
        else:
            by_epochs = math.ceil((config.epochs or 1) * self.epoch_steps - 1e-9)
            self.steps = max(min(by_epochs, config.max_steps or by_epochs), 1)
        self._order = lru_cache(maxsize=2)(partial(epoch_order, corpus, config.shuffle, config.seed))
        self.metrics: dict[str, float] = {}  # of the latest batch

    @abstractmethod
    def batch(self, step: int) -> list[Example]:
        """Return the batch for a step. Steps count from 1."""

    def upcoming(self, step: int) -> list[Example]:
        """Return a step's batch if it is already known during the step before, and else nothing."""
        return []

    @abstractmethod
    def examples_after(self, step: int) -> int:
        """Return how many examples have been used by the end of a step."""

    @abstractmethod
    def typical(self) -> list[list[Example]]:
        """Return a few batches to estimate memory and time from. This needs no model."""

    @abstractmethod
    def longest(self) -> Example:
        """Return the largest example that the run may meet."""

    def state_dict(self) -> dict[str, Any]:
        """Return the position in the data as JSON values, if the step's number does not determine it."""
        return {}

    def load_state_dict(self, state: dict[str, Any], step: int) -> None:  # noqa: B027
        """Take back what `state_dict` gave after `step`."""


class CorpusBatches(BatchSource):
    """Batches of examples from a file. Their order depends only on the seed and the epoch."""

    def __init__(self, corpus: Corpus, config: TrainConfig) -> None:
        super().__init__(corpus, config)
        self._kept = lru_cache(maxsize=2)(self._batch)  # a batch prepared ahead must be the one that is then trained on

    def batch(self, step: int) -> list[Example]:
        """Return the batch for a step. Asked for the same step again, it returns the same objects."""
        return self._kept(step)

    def upcoming(self, step: int) -> list[Example]:
        """Return a step's batch, or nothing after the last step."""
        return self.batch(step) if step <= self.steps else []

    def _batch(self, step: int) -> list[Example]:
        (epoch, index), size = divmod(step - 1, self.epoch_steps), self._config.batch_size
        return [self.corpus[int(row)] for row in self._order(epoch)[index * size : (index + 1) * size]]

    def examples_after(self, step: int) -> int:
        """Return how many examples have been used by the end of a step, over all epochs."""
        epochs, steps = divmod(step, self.epoch_steps)
        size = self._config.batch_size
        return epochs * min(self.epoch_steps * size, len(self.corpus)) + steps * size

    def typical(self) -> list[list[Example]]:
        """Return batches spread evenly over the first epoch."""
        steps = np.unique(np.linspace(1, min(self.steps, self.epoch_steps), _PLANNED_BATCHES).round())
        return [self.batch(int(step)) for step in steps]

    def longest(self) -> Example:
        """Return the largest example in the data or, in a very short run, the largest that it will use."""
        if self.steps > min(_PLANNED_BATCHES, self.epoch_steps):
            return self.corpus[int(self.corpus.sizes.argmax())]
        seen = (example for batch in self.typical() for example in batch)  # all that the run will see
        return max(seen, key=lambda one: len(one.prompt) + sum(len(answer.tokens) for answer in one.answers))


class EvalBatches:
    """Batches of held-out data, in the same order at every validation."""

    def __init__(self, corpus: Corpus, config: TrainConfig, limit: int | float | None = None) -> None:
        self._batches = CorpusBatches(
            corpus, config.model_copy(update={"limit": limit, "epochs": 1, "max_steps": None})
        )
        self.corpus = corpus

    def __len__(self) -> int:
        return self._batches.steps

    def __iter__(self) -> Iterator[list[Example]]:
        return map(self._batches.batch, range(1, len(self) + 1))

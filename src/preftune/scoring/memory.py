"""What to do when a pass runs out of memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from preftune.core.console import log
from preftune.core.errors import RunError
from preftune.core.types import Example
from preftune.models.device import free_memory
from preftune.scoring.engine import Engine, EngineSpec
from preftune.scoring.packing import Budget, group_into_packs
from preftune.scoring.walk import most_held

T = TypeVar("T")


def advice(spec: EngineSpec) -> str:
    """Return the end of a sentence that names the settings that would take less memory."""
    recompute = "" if spec.source.settings.recompute is True else "set model.recompute=true and add --resume, or "
    smaller = "lora.quantize=4bit" if spec.adapted else "optim.name=adamw8bit, lora.rank=16"
    return f"{recompute}start a new run on more GPUs, or with {smaller} or a lower data.max_tokens"


class OutOfMemory(RunError):
    """Raised when a pass does not fit into memory. No weight has changed."""


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error means that memory ran out. Only CUDA has an exception type for that."""
    words = ("can't allocate memory", "out of memory", "not enough memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError)
        and not isinstance(error, RunError)
        and any(word in str(error) for word in words)
    )


def within_memory(engine: Engine, batch: Sequence[Example], work: Callable[[], T]) -> T:
    """Call `work`, which must change no weight, and call it again with smaller packs whenever memory runs out.

    Work that takes gradients must clear them first, since a failed try leaves a part of them behind.
    """
    while True:
        try:
            return work()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        # Outside the handler, where the traceback no longer holds the failed pass's tensors.
        smaller = _smaller_walk(engine, batch) if engine.carries(batch) else None
        smaller = smaller or _smaller_packs(engine, batch)
        if not engine.can_retry or smaller == engine.budget:
            raise OutOfMemory(
                f"Out of memory. Set train.pack_tokens={smaller.tokens} and add --resume. "
                f"If that is not enough, {advice(engine.spec)}."
            )
        again = (
            " and computing shared prefixes again in each pack" if engine.carries(batch) and not smaller.carries else ""
        )
        log.warning(
            f"Out of memory. Going on with train.pack_tokens={smaller.tokens}{again}, which does not change the result."
        )
        engine.budget = smaller
        free_memory()


def _smaller_walk(engine: Engine, batch: Sequence[Example]) -> Budget | None:
    """Halve the packs until fewer tokens wait for backward at once. Return None if no size achieves that."""
    positions = range(len(batch))
    now = engine.walk(batch, positions, engine.budget.tokens)
    tokens = min(engine.budget.tokens, most_held(now)[0])
    while tokens := tokens // 2:
        if most_held(engine.walk(batch, positions, tokens))[0] < most_held(now)[0]:
            return Budget(tokens, tokens)
    return None


def _smaller_packs(engine: Engine, batch: Sequence[Example]) -> Budget:
    """Return a budget of half the largest pack, or raise `OutOfMemory` if one example is too large.

    Prefixes are no longer carried if that alone would hold fewer tokens.
    """
    largest = max(group_into_packs(batch, engine.budget, share=engine.scorer.shares), key=lambda group: group.tokens)
    held = most_held(engine.walk(batch, range(len(batch)), engine.budget.tokens))[0] if engine.carries(batch) else 0
    holds_more = held > largest.tokens  # as where many examples share their answers with each other
    if len(largest.positions) == 1 and engine.budget.limit <= largest.tokens // 2 and not holds_more:
        source = batch[largest.positions[0]].source
        raise OutOfMemory(
            f"Out of memory on one example of {largest.tokens} tokens ({source}). To fit it, {advice(engine.spec)}."
        )
    tokens = max(largest.tokens // 2, 1)
    return Budget(tokens, tokens, carries=engine.budget.carries and not holds_more)

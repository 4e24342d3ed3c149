"""Whether the weights still work. A step's loss is from before its update, so it cannot tell."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from preftune.core import world
from preftune.core.errors import RunError
from preftune.core.tensors import to_local
from preftune.core.types import Example, Needs, Totals
from preftune.scoring.engine import Engine
from preftune.scoring.memory import within_memory
from preftune.scoring.output import ScorerOutput
from preftune.scoring.pack import Pack

# `suspect` weights give finite numbers, but predict nothing. `unknown` is for those that could not be tried.
Condition = Literal["healthy", "unknown", "suspect", "diverged"]


class NotFinite(RunError):
    """Raised on every process alike."""


def weight_condition(engine: Engine, needs: Needs, sound_rows: Sequence[Example]) -> Condition:
    """Run the shortest of `sound_rows`, which have trained well before, forward and backward."""
    finite = all(bool(to_local(weight.detach()).isfinite().all()) for weight in engine.trainable().values())
    if not all(world.all_gather(finite)):
        return "diverged"
    if not sound_rows:
        return "healthy"
    batch = [min(sound_rows, key=lambda row: len(row.prompt) + sum(len(answer.tokens) for answer in row.answers))]

    def nll(pack: Pack, output: ScorerOutput, totals: Totals) -> Tensor:
        assert output.token_logps is not None
        loss = -output.token_logps.mean()
        totals.add("nll", loss.detach(), 1)
        return loss

    engine.scorer.zero_grad()
    loss = within_memory(engine, batch, lambda: engine.backward(batch, needs, nll)).means()["nll"]
    norm = engine.gradient_norm()
    engine.scorer.zero_grad()
    if not math.isfinite(loss):
        return "diverged"
    # Huge weights can overflow in a norm layer, which then passes on zeros: a finite loss with no gradient.
    stuck = not math.isfinite(norm) or (norm == 0 and loss > 1)
    guessing = math.log(engine.spec.source.vocab_size)
    return "suspect" if stuck or loss > 3 * guessing else "healthy"

"""Whether the weights still work. A step's loss is from before its update, so it cannot tell."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from torch import Tensor

from preftune.core import world
from preftune.core.errors import RunError
from preftune.core.tensors import to_local
from preftune.core.types import Answer, Example, Filters, Needs, Totals
from preftune.scoring.engine import Engine
from preftune.scoring.memory import within_memory
from preftune.scoring.output import ScorerOutput
from preftune.scoring.pack import Pack

# `suspect` weights give finite numbers, but predict nothing. `unknown` is for those that could not be tried.
Condition = Literal["healthy", "unknown", "suspect", "diverged"]
_EXCERPT_TOKENS = 16  # of the prompt, and of the answer


class NotFinite(RunError):
    """Raised on every process when the weights give NaN or infinite values."""


def weight_condition(engine: Engine, needs: Needs, sound_rows: Sequence[Example]) -> Condition:
    """Run a little of `sound_rows`, which have trained well before, forward and backward."""
    finite = all(_is_finite(to_local(weight.detach())) for weight in engine.trainable().values())
    if not all(world.all_gather(finite)):
        return "diverged"
    if not sound_rows:
        return "healthy"
    shortest = min(sound_rows, key=lambda row: len(row.prompt) + sum(len(answer.tokens) for answer in row.answers))
    # At a low temperature, tokens that lack their context would look like a wrecked model's.
    batch, needs = [_excerpt(shortest)], replace(needs, filters=Filters())

    def nll(pack: Pack, output: ScorerOutput, totals: Totals) -> Tensor:
        assert output.token_logps is not None
        loss = -output.token_logps.mean()
        totals.add("nll", loss.detach(), 1)
        return loss

    def backward() -> Totals:
        engine.scorer.zero_grad()
        return engine.backward(batch, needs, nll)

    loss = within_memory(engine, batch, backward).means()["nll"]
    norm = engine.gradient_norm()
    engine.scorer.zero_grad()
    if not math.isfinite(loss):
        return "diverged"
    # Huge weights can overflow in a norm layer, which then passes on zeros: a finite loss with no gradient.
    stuck = not math.isfinite(norm) or (norm == 0 and loss > 1)
    guessing = math.log(engine.spec.source.vocab_size)
    return "suspect" if stuck or loss > 3 * guessing else "healthy"


def _is_finite(weight: Tensor) -> bool:
    """Return whether a weight is finite. Its minimum and maximum show that, without a copy of the tensor."""
    return not weight.numel() or all(map(math.isfinite, weight.aminmax()))


def _excerpt(example: Example) -> Example:
    """Cut an example to the end of its prompt and the start of its first answer, to test the weights cheaply."""
    prompt = example.prompt if example.images else example.prompt[-_EXCERPT_TOKENS:]
    answer = example.answers[0]
    _, first_turn = next(answer.sequences(prompt))
    return replace(example, prompt=prompt, answers=(Answer(answer.tokens[first_turn][:_EXCERPT_TOKENS]),))

"""The engine on processes that each hold the whole model. It deals out packs and sums the results."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from preftune.core import world
from preftune.core.errors import RunError, first_line
from preftune.core.types import Example, Needs, Totals
from preftune.models.rounding import Rounding
from preftune.models.saving import save_model
from preftune.parallel.balance import deal_packs, deal_subtrees, deal_walks
from preftune.parallel.gradients import Sum, summed
from preftune.parallel.mesh import Mesh
from preftune.scoring.engine import Consumer, Engine, EngineSpec, Loss, Work
from preftune.scoring.memory import advice, is_out_of_memory
from preftune.scoring.output import ScorerOutput, by_position
from preftune.scoring.pack import Pack
from preftune.scoring.packing import Budget, PackGroup
from preftune.scoring.scorer import Scorer


class _ShortOfMemory(MemoryError):
    """Raised on every process when any of them has run out of memory."""


class ReplicatedEngine(Engine):
    """An engine for several processes that each hold the whole model, and take a share of each batch."""

    def __init__(self, scorer: Scorer, spec: EngineSpec, mesh: Mesh) -> None:
        self.mesh, self.reports = mesh, mesh.reports and mesh.pipeline.rank() == 0
        self.data_ranks = mesh.dims.data
        super().__init__(scorer, spec)

    def follow_plan(self, spec: EngineSpec) -> None:
        """Take the planned pack size, and multiply it by the number of context ranks that share a pack."""
        super().follow_plan(spec)
        if spec.pack_tokens == "auto":
            self.budget = Budget(self.budget.tokens * (ranks := self.mesh.dims.context), self.budget.limit * ranks)

    @torch.no_grad()
    def score(self, batch: Sequence[Example], needs: Needs) -> list[ScorerOutput]:
        """Score this process's share of the batch, and return the outputs of all processes."""
        scored: list[tuple[Pack, ScorerOutput]] = []
        self._run(batch, needs, lambda pack, output: scored.append((pack, output)))
        own = by_position(scored) if self.mesh.reports else {}
        outputs = {position: output for part in world.all_gather(own) for position, output in part.items()}
        return [outputs[position] for position in range(len(batch))]

    def backward(self, batch: Sequence[Example], needs: Needs, loss: Loss, meanwhile: Work = lambda: None) -> Totals:
        """Take the gradient of this process's share, and sum the gradients and totals of all processes."""
        own, totals = Totals(), Totals()
        try:
            with summed(self.trainable().values(), self._gradient_sums(), self.device, self.spec.precision.gradients):
                self._run(batch, needs, lambda pack, output: loss(pack, output, own))
                meanwhile()
        except (RuntimeError, MemoryError) as error:
            if not self.can_retry or isinstance(error, _ShortOfMemory) or not is_out_of_memory(error):
                raise
            # The others do not know, so this process must not retry alone.
            raise RunError(f"Out of memory while summing gradients. To fit, {advice(self.spec)}.") from error
        for part in world.all_gather(own.floats() if self.mesh.reports else Totals()):
            totals.merge(part)
        return totals

    def save(self, folder: Path, rounding: Rounding) -> None:
        """Save the model from the first process."""
        world.on_main(lambda: save_model(self.scorer.model, folder, rounding))

    def _gradient_sums(self) -> list[Sum]:
        return [(self.mesh.replicas, list(self.trainable().values()))]

    def _own_groups(self, batch: Sequence[Example]) -> list[PackGroup]:
        dims = self.mesh.dims
        if not batch:
            return []
        if self.carries(batch) and dims.keeps_model_whole:  # no process waits for another's passes
            shares = deal_subtrees(batch, dims.data)[self.mesh.data_rank :]
            return self.walk(batch, shares[0].positions, self.budget.tokens) if shares else []
        hands = deal_packs(batch, self.budget, share=self.scorer.shares, ranks=dims.data, multiple=dims.pipeline)
        if self.carries(batch):
            hands = deal_walks(batch, partial(self.walk, batch, pack_tokens=self.budget.tokens, even=True), hands)
        return hands[self.mesh.data_rank]

    def _run(self, batch: Sequence[Example], needs: Needs, consume: Consumer) -> None:
        """Run this process's packs, and then raise on every process if any of them failed."""
        failure: Exception | None = None
        try:
            super()._run(batch, needs, consume)
        except Exception as error:
            failure = _ShortOfMemory() if is_out_of_memory(error) else error  # without the failed pass's tensors
        told = failure if failure is None or isinstance(failure, _ShortOfMemory) else first_line(failure)
        failures = [found for found in world.all_gather(told) if found is not None]
        if messages := [found for found in failures if isinstance(found, str)]:
            raise failure if failure and isinstance(told, str) else RunError(f"Another process failed: {messages[0]}")
        if failures:
            raise _ShortOfMemory

"""The engine on processes that each hold the whole model. It deals out packs and sums the results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from preftune.core import world
from preftune.core.types import Example, Needs, Totals
from preftune.models.saving import save_model
from preftune.parallel.balance import deal_packs
from preftune.parallel.gradients import Sum, summed
from preftune.parallel.mesh import Mesh
from preftune.scoring.engine import Engine, EngineSpec, Loss, Work
from preftune.scoring.memory import is_out_of_memory
from preftune.scoring.output import ScorerOutput, by_position
from preftune.scoring.pack import Pack
from preftune.scoring.packing import Budget, Group
from preftune.scoring.scorer import Scorer

# Takes a pack's whole output, and gives the loss to run backward from, if any.
Consumer = Callable[[Pack, ScorerOutput], Tensor | None]


class ReplicatedEngine(Engine):
    def __init__(self, scorer: Scorer, spec: EngineSpec, mesh: Mesh) -> None:
        self.mesh, self.reports = mesh, mesh.reports and mesh.pipeline.rank() == 0
        super().__init__(scorer, spec)
        if spec.pack_tokens == "auto":
            self.budget = Budget(*(mesh.dims.context * size for size in (self.budget.tokens, self.budget.limit)))

    @torch.no_grad()
    def score(self, batch: Sequence[Example], needs: Needs) -> list[ScorerOutput]:
        scored: list[tuple[Pack, ScorerOutput]] = []
        self._run(batch, needs, lambda pack, output: scored.append((pack, output)))
        own = by_position(scored) if self.mesh.reports else {}
        outputs = {position: output for part in world.all_gather(own) for position, output in part.items()}
        return [outputs[position] for position in range(len(batch))]

    def backward(self, batch: Sequence[Example], needs: Needs, loss: Loss, meanwhile: Work = lambda: None) -> Totals:
        own, totals = Totals(), Totals()
        with summed(self.trainable().values(), self._gradient_sums(), self.device, self.spec.precision.gradients):
            self._run(batch, needs, lambda pack, output: loss(pack, output, own))
            meanwhile()
        for part in world.all_gather(own.floats() if self.mesh.reports else Totals()):
            totals.merge(part)
        return totals

    def save(self, folder: Path, dtype: torch.dtype) -> None:
        world.on_main(lambda: save_model(self.scorer.model, folder, dtype))

    def _gradient_sums(self) -> list[Sum]:
        return [(self.mesh.replicas, list(self.trainable().values()))]

    def _own_groups(self, batch: Sequence[Example]) -> list[Group]:
        dims = self.mesh.dims
        if not batch:
            return []
        hands = deal_packs(batch, self.budget, share=self.scorer.shares, ranks=dims.data, multiple=dims.pipeline)
        return hands[self.mesh.data_rank]

    def _run(self, batch: Sequence[Example], needs: Needs, consume: Consumer) -> None:
        """No pack waits for another process, so all can learn that one ran out of memory, and retry together."""
        short_of_memory = False
        try:
            for pack in self._packs(batch):
                loss = consume(pack, self.scorer(pack, needs)) if pack.examples else None
                if loss is not None:
                    loss.backward()
        except (RuntimeError, MemoryError) as error:
            if not (short_of_memory := is_out_of_memory(error)):
                raise
        if any(world.all_gather(short_of_memory)):
            raise MemoryError("a process ran out of memory")

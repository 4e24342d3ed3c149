"""The engine on processes that each hold the whole model. It deals out packs and sums the results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from preftune.core import world
from preftune.core.types import Example, Needs, Totals
from preftune.parallel.balance import deal_packs
from preftune.parallel.gradients import Sum, summed
from preftune.parallel.mesh import Mesh
from preftune.scoring.engine import Blueprint, Engine, Loss
from preftune.scoring.pack import Pack
from preftune.scoring.packing import Budget, Group
from preftune.scoring.readout import Readout, by_position
from preftune.scoring.saving import save_model
from preftune.scoring.scorer import Scorer

# Takes a pack's whole readout, and gives the loss to run backward from, if any.
Consumer = Callable[[Pack, Readout], Tensor | None]


class ReplicatedEngine(Engine):
    can_retry = False  # the other ranks are already inside the next collective

    def __init__(self, scorer: Scorer, blueprint: Blueprint, mesh: Mesh) -> None:
        self.mesh = mesh
        super().__init__(scorer, blueprint)
        # An automatic budget follows free memory, and all ranks must plan the same packs.
        self.budget = min(world.gather(self.budget), key=lambda budget: budget.tokens)
        if blueprint.pack_tokens == "auto":
            self.budget = Budget(*(mesh.layout.context * size for size in (self.budget.tokens, self.budget.limit)))

    @torch.no_grad()
    def score(self, batch: Sequence[Example], needs: Needs) -> list[Readout]:
        scored: list[tuple[Pack, Readout]] = []
        self._run(batch, needs, lambda pack, readout: scored.append((pack, readout)))
        own = by_position(scored) if self.mesh.reports else {}
        readouts = {position: readout for part in world.gather(own) for position, readout in part.items()}
        return [readouts[position] for position in range(len(batch))]

    def backward(self, batch: Sequence[Example], needs: Needs, loss: Loss) -> Totals:
        own, totals = Totals(), Totals()
        with summed(self.trainable().values(), self._gradient_sums(), self.device):
            self._run(batch, needs, lambda pack, readout: loss(pack, readout, own))
        for part in world.gather(own.floats() if self.mesh.reports else Totals()):
            totals.merge(part)
        return totals

    def save(self, folder: Path, dtype: torch.dtype) -> None:
        world.on_main(lambda: save_model(self.scorer.model, folder, dtype))

    def _gradient_sums(self) -> list[Sum]:
        return [(self.mesh.replicas, list(self.trainable().values()))]

    def _own_groups(self, batch: Sequence[Example]) -> list[Group]:
        layout = self.mesh.layout
        if not batch:
            return []
        hands = deal_packs(batch, self.budget, share=self.scorer.shares, ranks=layout.data, multiple=layout.pipeline)
        return hands[self.mesh.data_rank]

    def _run(self, batch: Sequence[Example], needs: Needs, consume: Consumer) -> None:
        for group in self._own_groups(batch):
            if group.positions:
                pack = Pack(batch, group.positions, share=self.scorer.shares, device=self.device)
                loss = consume(pack, self.scorer(pack, needs))
                if loss is not None:
                    loss.backward()

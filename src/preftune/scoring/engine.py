"""The engine runs a batch through the scorer. This one is a single process; `parallel` has the others."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn

from preftune.core import world
from preftune.core.tensors import to_local
from preftune.core.types import Example, Needs, Totals
from preftune.models.architecture import unwrapped
from preftune.models.loading import ModelSpec, load_model
from preftune.models.saving import distinct_weights, save_model
from preftune.scoring.blocks import wrap_blocks
from preftune.scoring.budget import choose_budget
from preftune.scoring.kernels.choice import choose_kernels
from preftune.scoring.output import ScorerOutput, by_position
from preftune.scoring.pack import Pack
from preftune.scoring.packing import Budget, group_into_packs
from preftune.scoring.scorer import Scorer
from preftune.scoring.selfcheck import choose_path

# A pack's share of the batch's loss. It adds its metrics to the totals.
Loss = Callable[[Pack, ScorerOutput, Totals], Tensor]


@dataclass(frozen=True)
class EngineSpec(ModelSpec):
    pack_tokens: int | Literal["auto"] = "auto"
    # Tensors the size of the trained weights that are still to be allocated: gradients, moments, a live reference.
    weight_copies: int = 0


class Engine:
    """Every process calls each method with the same arguments, and gets the same result."""

    can_retry = True  # whether a pass that ran out of memory can be run again

    def __init__(self, scorer: Scorer, spec: EngineSpec) -> None:
        self.scorer, self.spec, self.device = scorer, spec, spec.device
        settings = spec.source.settings
        self._unwrap_blocks = wrap_blocks(scorer.model, recompute=settings.recompute, compile=settings.compile)
        config = spec.source.config.get_text_config()
        casts = 0 if spec.precision.compute == torch.float32 else 0.5
        reserved = (spec.weight_copies + casts) * sum(to_local(weight).nbytes for weight in self.trainable().values())
        self.budget: Budget = choose_budget(spec.pack_tokens, self.device, config, settings.recompute, reserved)

    @torch.no_grad()
    def score(self, batch: Sequence[Example], needs: Needs) -> list[ScorerOutput]:
        """Each example's output, on the CPU and without gradient."""
        outputs = by_position([(pack, self.scorer(pack, needs)) for pack in self._packs(batch)])
        return [outputs[position] for position in range(len(batch))]

    def backward(self, batch: Sequence[Example], needs: Needs, loss: Loss) -> Totals:
        """Add the whole batch's gradient to the trainable weights, and return the whole batch's totals."""
        totals = Totals()
        for pack in self._packs(batch):
            loss(pack, self.scorer(pack, needs), totals).backward()
        return totals.floats()

    def _packs(self, batch: Sequence[Example]) -> Iterator[Pack]:
        """The largest first: if memory runs out, it does so at once, and later packs reuse its blocks."""
        groups = group_into_packs(batch, self.budget, share=self.scorer.shares)
        for group in sorted(groups, key=lambda group: -group.tokens):
            yield Pack(batch, group.positions, share=self.scorer.shares, device=self.device)

    def trainable(self) -> dict[str, nn.Parameter]:
        """By names that are the same however the model is split. A tied weight has the embedding's name alone."""
        return {name: weight for name, weight in self.scorer.model.named_parameters() if weight.requires_grad}

    def weights(self) -> dict[str, Tensor]:
        """What a checkpoint holds, to be read or overwritten in place: an adapter, or else everything."""
        model = self.scorer.model
        if unwrapped(model) is not model:
            return {name: weight.detach() for name, weight in self.trainable().items()}
        return distinct_weights(model)

    def parameter_groups(self) -> list[list[nn.Parameter]]:
        """Trainable weights, in groups that one fused kernel can take together."""
        return [list(self.trainable().values())]

    def gradient_norm(self) -> float:
        gradients = [weight.grad for weight in self.trainable().values() if weight.grad is not None]
        return float(nn.utils.get_total_norm(gradients))

    def frozen_head(self) -> Callable[[Tensor], Tensor]:
        """Prompt states on this device to whole logit rows, by the head as it is now."""
        return self.scorer.head.frozen()

    def save(self, folder: Path, dtype: torch.dtype) -> None:
        save_model(self.scorer.model, folder, dtype)

    def release(self) -> None:
        """Leave the model as transformers expects it."""
        self._unwrap_blocks()
        self.scorer.release()
        self.scorer.zero_grad()


def whole_engine(spec: EngineSpec, make: Callable[[Scorer, EngineSpec], Engine] = Engine) -> Engine:
    """An engine whose process holds the whole model."""
    model = load_model(spec)
    scorer = Scorer(model, spec.precision.compute, "forward")
    try:
        choose_path(scorer, spec.source.settings.share_prefixes, spec.device)
        scorer.use_path(world.on_main(lambda: scorer.path))
        choose_kernels(scorer, spec.source.settings, spec.device, whole=True)
        return make(scorer, spec)
    except BaseException:
        scorer.release()
        raise

"""The engine runs a batch through the scorer. This one is a single process; `parallel` has the others."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from preftune.core import world
from preftune.core.types import Example, Needs, Totals
from preftune.scoring.blocks import wrap_blocks
from preftune.scoring.config import LoraConfig
from preftune.scoring.device import choose_budget
from preftune.scoring.kernels import choose_kernels
from preftune.scoring.loading import load_model
from preftune.scoring.pack import Pack
from preftune.scoring.packing import Budget, plan_packs
from preftune.scoring.readout import Readout, by_position
from preftune.scoring.saving import local_part, save_model
from preftune.scoring.scorer import Scorer, unwrapped
from preftune.scoring.selfcheck import choose_path
from preftune.scoring.source import ModelSource

# A pack's share of the batch's loss. It adds its metrics to the totals.
Loss = Callable[[Pack, Readout, Totals], Tensor]


@dataclass(frozen=True)
class Blueprint:
    """All that it takes to build an engine."""

    source: ModelSource
    lora: LoraConfig
    device: torch.device
    dtype: torch.dtype
    pack_tokens: int | Literal["auto"] = "auto"
    seed: int = 0
    copies: int = 0  # of the trainable weights, which are yet to be made: gradients, moments, a live reference


class Engine:
    """Every process calls each method with the same arguments, and gets the same result."""

    can_retry = True  # whether a pass that ran out of memory can be run again

    def __init__(self, scorer: Scorer, blueprint: Blueprint) -> None:
        self.scorer, self.blueprint, self.device = scorer, blueprint, blueprint.device
        settings = blueprint.source.settings
        self._unwrap_blocks = wrap_blocks(scorer.model, recompute=settings.recompute, compile=settings.compile)
        config = blueprint.source.config.get_text_config()
        casts = 0 if blueprint.dtype == torch.float32 else 0.5
        reserved = (blueprint.copies + casts) * sum(local_part(weight).nbytes for weight in self.trainable().values())
        self.budget: Budget = choose_budget(blueprint.pack_tokens, self.device, config, settings.recompute, reserved)

    @torch.no_grad()
    def score(self, batch: Sequence[Example], needs: Needs) -> list[Readout]:
        """Each example's readout, on the CPU and without gradient."""
        readouts = by_position([(pack, self.scorer(pack, needs)) for pack in self._packs(batch)])
        return [readouts[position] for position in range(len(batch))]

    def backward(self, batch: Sequence[Example], needs: Needs, loss: Loss) -> Totals:
        """Add the whole batch's gradient to the trainable weights, and return the whole batch's totals."""
        totals = Totals()
        for pack in self._packs(batch):
            loss(pack, self.scorer(pack, needs), totals).backward()
        return totals.floats()

    def _packs(self, batch: Sequence[Example]) -> Iterator[Pack]:
        """The largest first: if memory runs out, it does so at once, and later packs reuse its blocks."""
        groups = plan_packs(batch, self.budget, share=self.scorer.shares)
        for group in sorted(groups, key=lambda group: -group.tokens):
            yield Pack(batch, group.positions, share=self.scorer.shares, device=self.device)

    def trainable(self) -> dict[str, nn.Parameter]:
        """By names that are the same under every layout. A tied weight has the embedding's name alone."""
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


def distinct_weights(model: Any) -> dict[str, Tensor]:
    """The state dict, with each tied weight under its first name only."""
    first: Mapping[str, Any] = dict(model.named_parameters())
    repeats = {name for name, _ in model.named_parameters(remove_duplicate=False) if name not in first}
    return {name: tensor for name, tensor in model.state_dict().items() if name not in repeats}


def build_engine(blueprint: Blueprint, make: Callable[[Scorer, Blueprint], Engine] = Engine) -> Engine:
    """With the whole model on this process."""
    torch.manual_seed(blueprint.seed)  # a new adapter's starting values
    model = load_model(blueprint.source, blueprint.lora, blueprint.device, blueprint.dtype)
    scorer = Scorer(model, blueprint.dtype, "forward")
    try:
        choose_path(scorer, blueprint.source.settings.share_prefixes, blueprint.device)
        scorer.take(world.on_main(lambda: scorer.path))
        choose_kernels(scorer, blueprint.source.settings, blueprint.device, whole=True)
        return make(scorer, blueprint)
    except BaseException:
        scorer.release()
        raise

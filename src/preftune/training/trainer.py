"""A model that takes gradients, steps, and keeps its state. It knows no data and no folder."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from torch import Tensor

from preftune.core.types import Totals
from preftune.models.lora import adapter_dropout
from preftune.models.residuals import residual_of
from preftune.scoring.engine import Engine, Work
from preftune.scoring.output import ScorerOutput
from preftune.scoring.pack import Pack
from preftune.scoring.reference import Reference
from preftune.training.config import OptimConfig
from preftune.training.criterion import BatchLoss
from preftune.training.optimizer import LossScale, Optimizer


class BaseTrainer:
    """What a run's loop and the public `Trainer` both train through. Every process makes each call."""

    def __init__(self, engine: Engine, optim: OptimConfig) -> None:
        self.engine, self.optimizer = engine, Optimizer(engine, optim)
        self.loss_scale = LossScale(engine.spec.precision.compute)
        self.loss_scale_retries = 0

    def backward(self, loss: BatchLoss, weight: float = 1.0, meanwhile: Work = lambda: None) -> dict[str, float]:
        """Add the gradient of `weight` times the loss to the weights, and return the loss's metrics.

        `meanwhile` is called while the device works. If memory runs out, a part of the gradient is left behind.
        """
        if not loss.places:  # as where all rewards tie
            meanwhile()
            self.engine.tokens_computed = 0
            return {"loss": 0.0, "tokens": 0}
        scaled = partial(self._scaled_loss, loss, weight * self.loss_scale.value)
        with adapter_dropout(self.engine.scorer.model):
            return loss.report(self.engine.backward(loss.computed, loss.needs, scaled, meanwhile))

    def _scaled_loss(self, loss: BatchLoss, factor: float, pack: Pack, policy: ScorerOutput, totals: Totals) -> Tensor:
        return loss.of_pack(pack, policy, totals) * factor

    def gradient_norm(self) -> float:
        """Return the norm of the whole gradient, over all processes and without the loss scale."""
        return self.engine.gradient_norm() / self.loss_scale.value

    def update(self, lr: float, norm: float) -> None:
        """Clip the gradient, whose finite `norm` this is, update the weights, and clear the gradient."""
        assert math.isfinite(norm)
        self.optimizer.update(lr, norm, self.loss_scale.value)
        self.loss_scale.after_update(self.optimizer.updates)
        self.zero_grad()

    def zero_grad(self) -> None:
        """Clear the gradients that have been added since the last step."""
        self.engine.scorer.zero_grad()

    def tensors(self, reference: Reference | None) -> dict[str, Tensor]:
        """Return all that a checkpoint saves, or overwrites in place, with the weights of a moving reference."""
        trainable = self.engine.trainable().items()
        parts = {
            "weights": self.engine.weights(),
            "residuals": {name: found for name, weight in trainable if (found := residual_of(weight)) is not None},
            "optimizer": self.optimizer.tensors(),
            "reference": {} if reference is None else reference.weights(),
        }
        return {f"{part}/{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}

    def state_dict(self) -> dict[str, Any]:
        """Return the JSON values that a checkpoint saves beside `tensors`."""
        return {
            "updates": self.optimizer.updates,
            "loss_scale": self.loss_scale.value,
            "loss_scale_retries": self.loss_scale_retries,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.restore(state["updates"])
        self.loss_scale.value, self.loss_scale_retries = state["loss_scale"], state["loss_scale_retries"]

"""The update: the learning rate's schedule, clipping, and an optimiser whose state is known by the weights' names."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from preftune.core.tensors import ensure_grad, to_local
from preftune.models.private.torch import multiply_all_
from preftune.scoring.engine import Engine
from preftune.training.config import OptimConfig
from preftune.training.lean import LeanUpdate


def lr_at(config: OptimConfig, step: int, steps: int) -> float:
    """Return the learning rate for a step. The warm-up starts above 0, so that no step is wasted."""
    assert config.lr is not None
    warmup = config.warmup if config.warmup is not None else 0 if config.schedule == "constant" else 0.1
    warmup_steps = warmup if isinstance(warmup, int) else math.floor(warmup * steps + 1e-9)
    if step <= warmup_steps:
        return config.lr * step / warmup_steps
    done = (step - 1 - warmup_steps) / (steps - warmup_steps)
    share = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return config.lr * share[config.schedule]


class Optimizer:
    """Clips the gradient and updates an engine's trainable weights, with AdamW or SGD."""

    def __init__(self, engine: Engine, config: OptimConfig) -> None:
        self._config, self._weights = config, engine.trainable()
        self.updates = 0
        self._lean: LeanUpdate | None = None
        if engine.spec.precision.lean or config.name == "adamw8bit":
            self._lean = LeanUpdate(self._weights, config)
            return
        groups = [
            {"params": weights, "weight_decay": decay}
            for group in engine.parameter_groups()
            for weights, decay in (
                ([weight for weight in group if weight.ndim > 1], config.weight_decay),
                ([weight for weight in group if weight.ndim <= 1], 0.0),
            )
            if weights
        ]
        self._inner: torch.optim.Optimizer
        if config.name == "sgd":
            self._inner = torch.optim.SGD(groups)
            return
        self._inner = torch.optim.AdamW(groups, betas=config.betas or (0.9, 0.999), eps=config.eps or 1e-8, fused=True)
        # Allocated now, so that a lack of memory shows early and a checkpoint can load in place.
        for weight in self._weights.values():
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            self._inner.state[weight] = {"step": torch.zeros((), dtype=torch.float32, device=weight.device), **moments}

    @torch.no_grad()
    def update(self, lr: float, norm: float, loss_scale: float) -> None:
        """Clip the gradient and update the weights. `.grad` is scaled by `loss_scale`, and `norm` is not."""
        clip = self._config.clip
        factor = (min(clip / (norm + 1e-6), 1.0) if clip else 1.0) / loss_scale
        self.updates += 1
        if self._lean is not None:
            self._lean.step(self.updates, lr, factor)
            return
        # A weight that no token reached has a zero gradient, as it would on one process of many.
        gradients = [to_local(ensure_grad(weight)) for weight in self._weights.values()]
        if factor != 1:
            multiply_all_(gradients, factor)
        for group in self._inner.param_groups:
            group["lr"] = lr
        self._inner.step()

    def tensors(self) -> dict[str, Tensor]:
        """Return the optimiser's state by name, to save or to load into."""
        if self._lean is not None:
            return self._lean.tensors()
        return {
            f"{kind}/{name}": value
            for name, weight in self._weights.items()
            for kind, value in self._inner.state.get(weight, {}).items()
            if kind != "step"
        }

    def restore(self, updates: int) -> None:
        """Set the number of updates so far, after the state has been loaded."""
        self.updates = updates
        for state in () if self._lean else self._inner.state.values():
            state["step"].fill_(updates)


class LossScale:
    """The dynamic factor on the loss that keeps fp16 gradients from underflowing. It is 1 in other precisions."""

    _GROWTH_STEPS = 1000

    def __init__(self, dtype: torch.dtype) -> None:
        self._dynamic = dtype == torch.float16
        self.value = 2.0**14 if self._dynamic else 1.0

    def shrink(self) -> bool:
        """Lower the scale after an overflow, and return whether that was possible."""
        if self.value <= 1:
            return False
        self.value = max(self.value / 4, 1.0)
        return True

    def after_update(self, updates: int) -> None:
        """Double an fp16 scale after every 1,000 updates."""
        if self._dynamic and updates % self._GROWTH_STEPS == 0:
            self.value *= 2

"""Updates for weights in bf16, and for AdamW with 8-bit state from bitsandbytes.

Weights go through fp32 a slice at a time, so that no fp32 copy of a large weight or of its gradient exists.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.adamw import adamw

from preftune.core.errors import InputError, first_line
from preftune.core.tensors import ensure_grad, to_local
from preftune.models import residuals
from preftune.training.config import OptimConfig

BLOCK = 256  # bitsandbytes keeps one scale for so many values
SLICE = 2**16 * BLOCK
_MOMENTS = "exp_avg", "exp_avg_sq"


class LeanUpdate:
    """An optimiser that updates weights a slice at a time, for bf16 weights with residuals or for 8-bit state."""

    def __init__(self, weights: Mapping[str, nn.Parameter], config: OptimConfig) -> None:
        self._weights, self._config = weights, config
        self._state = {name: self._new_state(weight) for name, weight in weights.items()}

    def _new_state(self, weight: Tensor) -> dict[str, Tensor]:
        if self._config.name == "sgd":
            return {}
        if self._config.name == "adamw" or weight.ndim < 2:  # norms and biases are too small to gain from 8 bits
            return {kind: torch.zeros_like(weight, dtype=torch.float32) for kind in _MOMENTS}
        own = to_local(weight)
        scales = {f"{kind}_scale": torch.zeros(-(-own.numel() // BLOCK), device=own.device) for kind in _MOMENTS}
        return {kind: torch.zeros_like(weight, dtype=torch.uint8) for kind in _MOMENTS} | scales

    def tensors(self) -> dict[str, Tensor]:
        """Return the state to save or to load into. A shard's 8-bit scales have that shard in their name."""
        found = {}
        for name, weight in self._weights.items():
            shard = f"@{weight.device_mesh.get_coordinate()}" if isinstance(weight, DTensor) else ""
            for kind, value in self._state[name].items():
                if value.numel():
                    found[f"{kind}/{name}{shard if kind.endswith('_scale') else ''}"] = value
        return found

    @torch.no_grad()
    def step(self, number: int, lr: float, factor: float) -> None:
        """Make update `number`, counting from 1, with the gradients multiplied by `factor`."""
        for name, weight in self._weights.items():
            flat, gradient = to_local(weight).view(-1), to_local(ensure_grad(weight)).reshape(-1)
            residual, decay = residuals.residual_of(weight), self._config.weight_decay if weight.ndim > 1 else 0.0
            state = {kind: to_local(value).view(-1) for kind, value in self._state[name].items()}
            for start in range(0, len(flat), SLICE):
                part, blocks = slice(start, start + SLICE), slice(start // BLOCK, (start + SLICE) // BLOCK)
                low = None if residual is None else to_local(residual).view(-1)[part]
                exact = flat[part] if low is None else residuals.join(flat[part], low)
                own = {kind: value[blocks if kind.endswith("_scale") else part] for kind, value in state.items()}
                self._update(exact, gradient[part].float() * factor, own, number, lr, decay)
                if low is not None:
                    residuals.split(exact, flat[part], low)

    def _update(
        self, weight: Tensor, gradient: Tensor, state: dict[str, Tensor], number: int, lr: float, decay: float
    ) -> None:
        (beta1, beta2), eps = self._config.betas or (0.9, 0.999), self._config.eps or 1e-8
        if not state:
            weight.add_(gradient.add_(weight, alpha=decay), alpha=-lr)
        elif "exp_avg_scale" in state:
            from bitsandbytes.functional import optimizer_update_8bit_blockwise

            first, second, *scales = state.values()
            moments = first, second, beta1, beta2, 0.0, 0.0, eps, number, lr, *_code_tables(weight.device), *scales
            optimizer_update_8bit_blockwise("adam", gradient, weight, *moments, decay)
        else:
            done = [torch.full((), number - 1.0, device=weight.device)]
            first, second = state.values()
            adamw(
                [weight], [gradient], [first], [second], [], done, fused=True, amsgrad=False, maximize=False,
                beta1=beta1, beta2=beta2, lr=lr, weight_decay=decay, eps=eps,
            )  # fmt: skip


@cache
def _code_tables(device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the values that the 256 codes stand for, in the first moment and in the second."""
    from bitsandbytes.functional import create_dynamic_map

    return create_dynamic_map(signed=True).to(device), create_dynamic_map(signed=False).to(device)


def check_8bit_kernel(device: torch.device) -> None:
    """Compare two steps of 8-bit AdamW with ordinary AdamW, and raise if they differ.

    It does not fall back to ordinary AdamW, whose state takes four times the memory.
    """
    moves = []
    try:
        for name in ("adamw", "adamw8bit"):
            weight, generator = nn.Parameter(torch.zeros(4, BLOCK, device=device)), torch.Generator().manual_seed(0)
            update = LeanUpdate({"probe": weight}, OptimConfig.model_validate({"name": name}))
            for number in (1, 2):
                weight.grad = torch.randn(weight.shape, generator=generator).to(device)
                update.step(number, 1.0, 1.0)
            moves.append(weight.detach())
        if not (moves[1] - moves[0]).norm() < 0.1 * moves[0].norm():
            raise ValueError("its update differs from AdamW's")
    except Exception as error:  # a library that was built for another device can fail in any way
        raise InputError(
            f"optim.name=adamw8bit does not work on this {device.type}: {first_line(error).rstrip('.')}. "
            "Install preftune with its lean extra, which brings bitsandbytes, or set optim.name=adamw."
        ) from error

"""The output head, applied in chunks at the scored positions, so that memory is not tokens x vocabulary."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from preftune.core.tensors import ensure_grad
from preftune.core.types import Filters, Needs
from preftune.models import architecture
from preftune.models.precision import compute_dtype
from preftune.scoring.kernels.cpu.matmul import addmm_, matmul
from preftune.scoring.kernels.logits import (
    Reads,
    filtered,
    read_compiled,
    read_filtered,
    read_in_place,
    read_logps,
    widened,
)

# Logits in one chunk, and the chunks that may wait for backward in place of being computed again.
CHUNK_LOGITS = {"cpu": 3 * 2**23}
CHUNK_LOGITS_ON_GPU = 2**27
KEPT_CHUNKS = {"cpu": 3}
KEPT_CHUNKS_ON_GPU = 1


@dataclass
class Head:
    """Final states to logits. `module` is the model's own, which owns the weights."""

    module: nn.Module
    vocab_size: int
    scale: float = 1.0
    softcap: float | None = None
    compiled: bool = False
    accumulates: bool = False  # whether backward may add straight into the weight's `.grad`
    kept_chunks: int | None = None  # None is the device's default

    @classmethod
    def of(cls, model: Any) -> Head:
        """The head as the config describes it. The self-check says whether that is all of it."""
        module, scale, softcap = architecture.head(model)
        return cls(module, model.config.get_text_config().vocab_size, scale, softcap)

    @property
    def is_plain(self) -> bool:
        """Whether it is one whole matrix, and nothing more."""
        return type(self) is Head and type(self.module) is nn.Linear and self.module.bias is None and not self.softcap

    def logits(self, states: Tensor) -> Tensor:
        logits = widened(self.module(states))
        if self.scale != 1:
            logits = logits * self.scale
        return logits if self.softcap is None else self.softcap * torch.tanh(logits / self.softcap)

    def frozen(self) -> Callable[[Tensor], Tensor]:
        """`logits` with a copy of today's weights."""
        return replace(self, module=copy.deepcopy(self.module).requires_grad_(False)).logits

    def chunk_rows(self, device: torch.device) -> int:
        return max(CHUNK_LOGITS.get(device.type, CHUNK_LOGITS_ON_GPU) // self.vocab_size, 1)

    def read(self, states: Tensor, targets: Tensor, needs: Needs) -> Reads:
        """With no rows it still runs one empty chunk, so that every rank uses the same weights."""
        rows = self.chunk_rows(states.device)
        if self.is_plain:
            return _LinearReads.apply(
                states * self.scale, self.module.weight, targets, self, needs, torch.is_grad_enabled()
            )

        def read_chunk(states: Tensor, targets: Tensor) -> Reads:
            return read_logps(
                filtered(self.logits(states), needs.filters, targets).log_softmax(-1), targets, needs.log_sum_sq
            )

        chunks = zip(states.split(rows), targets.split(rows), strict=True)
        return _joined([checkpoint(read_chunk, *chunk, use_reentrant=False) for chunk in chunks])


class RewardHead(Head):
    """A reward model's. A pack's targets say which reads count: one for each answer."""

    def read(self, states: Tensor, targets: Tensor, needs: Needs) -> Reads:
        rewards = self.logits(states)[:, 0] * targets
        return rewards, targets < 0, torch.zeros_like(rewards)


def _joined(chunks: list[Reads]) -> Reads:
    logps, correct, squares = (torch.cat(column) for column in zip(*chunks, strict=True))
    return logps, correct, squares


class _LinearReads(torch.autograd.Function):
    """A plain linear head. A frozen one multiplies `grad_logits` by its weight at once, and keeps no logits."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, targets: Tensor, head: Head, needs: Needs, grad: bool
    ) -> Reads:
        dtype = compute_dtype(weight)
        states, matrix = states.to(dtype), weight.to(dtype)
        ctx.rows, ctx.frozen = head.chunk_rows(states.device), not weight.requires_grad
        ctx.read = read_compiled if head.compiled else read_in_place
        if needs.filters != Filters():
            ctx.read = partial(read_filtered, needs.filters)
        ctx.accumulated = weight if head.accumulates else None
        most_kept = head.kept_chunks or KEPT_CHUNKS.get(states.device.type, KEPT_CHUNKS_ON_GPU)
        chunks = []
        kept: list[Tensor] = []
        for chunk, chunk_targets in zip(states.split(ctx.rows), targets.split(ctx.rows), strict=True):
            keep = grad and (ctx.frozen or len(kept) < most_kept)
            reads, grad_logits = ctx.read(matmul(chunk, matrix.T), chunk_targets, needs.log_sum_sq, keep)
            chunks.append(reads)
            if keep:
                kept.append(matmul(grad_logits, matrix) if ctx.frozen else grad_logits)
            del grad_logits
        ctx.save_for_backward(states, weight, targets, *kept)
        picked, correct, squares = _joined(chunks)
        ctx.mark_non_differentiable(correct, squares)
        return picked, correct, squares

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, targets, *kept = ctx.saved_tensors
        factor = -grad[:, None]
        if ctx.frozen:
            return factor * torch.cat(kept), None, None, None, None, None
        matrix, directions = weight.to(states.dtype), []
        total = torch.zeros_like(weight) if ctx.accumulated is None else ensure_grad(ctx.accumulated)
        for index, (chunk, chunk_targets, chunk_factor) in enumerate(
            zip(*(x.split(ctx.rows) for x in (states, targets, factor)), strict=True)
        ):
            if index < len(kept):
                grad_logits = kept[index]
            else:
                _, grad_logits = ctx.read(matmul(chunk, matrix.T), chunk_targets, False, True)
            directions.append(matmul(grad_logits, matrix))
            addmm_(total, grad_logits.T, (chunk_factor * chunk).to(chunk.dtype))
        return factor * torch.cat(directions), total if ctx.accumulated is None else None, None, None, None, None

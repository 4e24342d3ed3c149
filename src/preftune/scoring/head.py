"""The output head, applied in chunks at the scored positions, so that memory is not tokens x vocabulary."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from preftune.scoring.linear import linear

# Logits in one chunk, and the chunks that may wait for backward in place of being computed again.
CHUNK_LOGITS = {"cpu": 3 * 2**23}
CHUNK_LOGITS_ON_GPU = 2**27
KEPT_CHUNKS = {"cpu": 3}
KEPT_CHUNKS_ON_GPU = 1

# The target's log-probability, whether it is the argmax, and log sum p^2 (zero unless asked for).
Reads = tuple[Tensor, Tensor, Tensor]


@dataclass
class Head:
    """Final states to logits. `module` is the model's own, which owns the weights."""

    module: nn.Module
    vocab_size: int
    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, model: Any) -> Head:
        """The head as the config describes it. The self-check says whether that is all of it."""
        config, module = model.config.get_text_config(), model.get_output_embeddings()
        if module is None:
            raise NotImplementedError("it names no output embedding")
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(module, config.vocab_size, scale, getattr(config, "final_logit_softcapping", None))

    def logits(self, states: Tensor) -> Tensor:
        logits = _widened(self.module(states))
        if self.scale != 1:
            logits = logits * self.scale
        return logits if self.softcap is None else self.softcap * torch.tanh(logits / self.softcap)

    def frozen(self) -> Callable[[Tensor], Tensor]:
        """`logits` with a copy of today's weights."""
        return replace(self, module=copy.deepcopy(self.module).requires_grad_(False)).logits

    def chunk_rows(self, device: torch.device) -> int:
        return max(CHUNK_LOGITS.get(device.type, CHUNK_LOGITS_ON_GPU) // self.vocab_size, 1)

    def read(self, states: Tensor, targets: Tensor, log_sum_sq: bool) -> Reads:
        """With no rows it still runs one empty chunk, so that every rank uses the same weights."""
        rows = self.chunk_rows(states.device)
        module = self.module
        if type(module) is nn.Linear and module.bias is None and self.softcap is None:
            return _LinearReads.apply(
                states * self.scale, module.weight, targets, rows, log_sum_sq, torch.is_grad_enabled()
            )

        def read_chunk(states: Tensor, targets: Tensor) -> Reads:
            return _reads(self.logits(states).log_softmax(-1), targets, log_sum_sq)

        chunks = zip(states.split(rows), targets.split(rows), strict=True)
        return _joined([checkpoint(read_chunk, *chunk, use_reentrant=False) for chunk in chunks])


def _widened(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _reads(logps: Tensor, targets: Tensor, log_sum_sq: bool) -> Reads:
    picked = logps.gather(1, targets[:, None])[:, 0]
    with torch.no_grad():
        squares = (2 * logps).logsumexp(1) if log_sum_sq else torch.zeros_like(picked)
        return picked, picked >= logps.amax(1), squares


def _joined(chunks: list[Reads]) -> Reads:
    logps, correct, squares = (torch.cat(column) for column in zip(*chunks, strict=True))
    return logps, correct, squares


def _slope(logps: Tensor, targets: Tensor, dtype: torch.dtype) -> Tensor:
    """softmax - onehot, which is -d log p(target) / d logits. It overwrites `logps`."""
    return logps.exp_().scatter_add_(1, targets[:, None], logps.new_full((len(targets), 1), -1.0)).to(dtype)


class _LinearReads(torch.autograd.Function):
    """A plain linear head. A frozen one forms its gradient's direction at once and keeps no logits."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, targets: Tensor, rows: int, log_sum_sq: bool, grad: bool
    ) -> Reads:
        device = states.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        states, matrix = states.to(dtype), weight.to(dtype)
        ctx.rows, ctx.frozen = rows, not weight.requires_grad
        chunks, kept = [], []
        for chunk, chunk_targets in zip(states.split(rows), targets.split(rows), strict=True):
            logps = _widened(linear(chunk, matrix)).log_softmax(-1)
            chunks.append(_reads(logps, chunk_targets, log_sum_sq))
            if grad and ctx.frozen:
                kept.append(_slope(logps, chunk_targets, dtype) @ matrix)
            elif grad and len(kept) < KEPT_CHUNKS.get(device, KEPT_CHUNKS_ON_GPU):
                kept.append(_slope(logps, chunk_targets, dtype))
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
        matrix, grad_weight, directions = weight.to(states.dtype), torch.zeros_like(weight), []
        for index, (chunk, chunk_targets, chunk_factor) in enumerate(
            zip(*(x.split(ctx.rows) for x in (states, targets, factor)), strict=True)
        ):
            if index < len(kept):
                slope = kept[index]
            else:
                slope = _slope(_widened(linear(chunk, matrix)).log_softmax(-1), chunk_targets, chunk.dtype)
            directions.append(slope @ matrix)
            scaled = (chunk_factor * chunk).to(chunk.dtype)
            if slope.dtype == grad_weight.dtype:
                grad_weight.addmm_(slope.T, scaled)
            else:
                grad_weight += slope.T @ scaled
        return factor * torch.cat(directions), grad_weight, None, None, None, None

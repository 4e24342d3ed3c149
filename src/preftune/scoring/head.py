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
from preftune.core.types import Divergence, Filters, Needs, TeacherOutput
from preftune.models import architecture
from preftune.models.precision import compute_dtype
from preftune.scoring.kernels.cpu.matmul import addmm_, matmul
from preftune.scoring.kernels.divergence import divergence, read_divergence, top_k_divergence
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

# From a chunk's logits, its rows among all, and whether a gradient is wanted, to the reads and the gradient of minus
# the first read. It may overwrite the logits.
ChunkReader = Callable[[Tensor, slice, bool], tuple[Reads, Tensor | None]]


@dataclass
class Head:
    """Turns final hidden states into logits and log-probabilities. `module` is the model's own output layer."""

    module: nn.Module
    vocab_size: int
    scale: float = 1.0
    softcap: float | None = None
    compiled: bool = False
    accumulates: bool = False  # whether backward may add straight into the weight's `.grad`
    kept_chunks: int | None = None  # None is the device's default

    @classmethod
    def of(cls, model: Any) -> Head:
        """Build the head that the model's config describes. The self-check tests it against the model's logits."""
        module, scale, softcap = architecture.head(model)
        return cls(module, model.config.get_text_config().vocab_size, scale, softcap)

    @property
    def is_plain(self) -> bool:
        """Return whether the head is a single unsplit matrix, with no bias, adapter or soft cap."""
        return type(self) is Head and type(self.module) is nn.Linear and self.module.bias is None and not self.softcap

    def logits(self, states: Tensor) -> Tensor:
        """Return the whole rows of logits for these states, in fp32 or wider."""
        logits = widened(self.module(states))
        if self.scale != 1:
            logits = logits * self.scale
        return logits if self.softcap is None else self.softcap * torch.tanh(logits / self.softcap)

    @torch.no_grad()
    def logits_as_read(self, states: Tensor) -> Tensor:
        """Return the logits without gradient, rounded exactly as `read` rounds them."""
        if not self.is_plain:
            return self.logits(states)
        weight: Any = self.module.weight
        dtype = compute_dtype(weight)
        return matmul((states * self.scale).to(dtype), weight.to(dtype).T)

    def frozen(self) -> Head:
        """Return a head that keeps today's weights. It copies them only if they are trained."""
        if not any(weight.requires_grad for weight in self.module.parameters()):
            return replace(self)
        return replace(self, module=copy.deepcopy(self.module).requires_grad_(False))

    def chunk_rows(self, device: torch.device) -> int:
        """Return how many rows of logits are computed at a time on this device."""
        return max(CHUNK_LOGITS.get(device.type, CHUNK_LOGITS_ON_GPU) // self.vocab_size, 1)

    def read(self, states: Tensor, targets: Tensor, needs: Needs) -> Reads:
        """Return each target's log-probability and the other `Reads`, computing the logits a chunk at a time.

        Without any rows it still runs one empty chunk, so that every rank uses the same weights.
        """
        rows = self.chunk_rows(states.device)
        if self.is_plain:
            read = read_compiled if self.compiled else read_in_place
            if needs.filters != Filters():
                read = partial(read_filtered, needs.filters)
            return self._read_plain(
                states, lambda logits, own, grad: read(logits, targets[own], needs.log_sum_sq, grad)
            )

        def read_chunk(states: Tensor, targets: Tensor) -> Reads:
            return read_logps(
                filtered(self.logits(states), needs.filters, targets).log_softmax(-1), targets, needs.log_sum_sq
            )

        chunks = zip(states.split(rows), targets.split(rows), strict=True)
        return _joined([checkpoint(read_chunk, *chunk, use_reentrant=False) for chunk in chunks])

    def divergences(self, states: Tensor, targets: Tensor, teacher: TeacherOutput, kind: Divergence) -> Reads:
        """Return each row's divergence from the teacher, whether its target is the argmax, and its log-probability.

        Only the first has a gradient. The teacher's logits are made a chunk at a time, as the student's are.
        """
        head, values, ids = teacher.head, teacher.values, teacher.token_ids
        if self.is_plain and head is not None:
            negated, correct, logps = self._read_plain(
                states, lambda logits, own, grad: read_divergence(logits, head(values[own]), targets[own], kind, grad)
            )
            return -negated, correct, logps

        def read_chunk(states: Tensor, own: slice) -> Reads:
            logits = self.logits(states)
            logps, correct, _ = read_logps(logits.detach().log_softmax(-1), targets[own], False)
            if ids is not None:
                return top_k_divergence(logits, ids[own], values[own], kind.beta), correct, logps
            assert head is not None
            return divergence(logits, head(values[own]), kind), correct, logps

        chunks = _slices(len(states), self.chunk_rows(states.device))
        return _joined([checkpoint(read_chunk, states[own], own, use_reentrant=False) for own in chunks])

    def _read_plain(self, states: Tensor, read: ChunkReader) -> Reads:
        return _LinearReads.apply(states * self.scale, self.module.weight, self, read, torch.is_grad_enabled())


class RewardHead(Head):
    """The head of a reward model, which gives one score for each answer."""

    def read(self, states: Tensor, targets: Tensor, needs: Needs) -> Reads:
        """Return the reward where the target is 1, which marks an answer's last token, and 0 elsewhere."""
        rewards = self.logits(states)[:, 0] * targets
        return rewards, targets < 0, torch.zeros_like(rewards)


def _slices(rows: int, size: int) -> list[slice]:
    """Cut the rows into chunks. With no rows, there is one empty chunk."""
    return [slice(start, start + size) for start in range(0, max(rows, 1), size)]


def _joined(chunks: list[Reads]) -> Reads:
    logps, correct, squares = (torch.cat(column) for column in zip(*chunks, strict=True))
    return logps, correct, squares


class _LinearReads(torch.autograd.Function):
    """Reads log-probabilities through a plain linear head, with a hand-written backward pass.

    A frozen head multiplies the logits' gradient by its weight during the forward pass, and so keeps no logits.
    """

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, head: Head, read: ChunkReader, grad: bool) -> Reads:
        dtype = compute_dtype(weight)
        states, matrix = states.to(dtype), weight.to(dtype)
        ctx.chunks, ctx.frozen = _slices(len(states), head.chunk_rows(states.device)), not weight.requires_grad
        ctx.read, ctx.accumulated = read, weight if head.accumulates else None
        most_kept = head.kept_chunks or KEPT_CHUNKS.get(states.device.type, KEPT_CHUNKS_ON_GPU)
        chunks = []
        kept: list[Tensor] = []
        for own in ctx.chunks:
            keep = grad and (ctx.frozen or len(kept) < most_kept)
            reads, grad_logits = read(matmul(states[own], matrix.T), own, keep)
            chunks.append(reads)
            if keep and grad_logits is not None:
                kept.append(matmul(grad_logits, matrix) if ctx.frozen else grad_logits)
            del grad_logits
        ctx.save_for_backward(states, weight, *kept)
        picked, correct, squares = _joined(chunks)
        ctx.mark_non_differentiable(correct, squares)
        return picked, correct, squares

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, *kept = ctx.saved_tensors
        factor = -grad[:, None]
        if ctx.frozen:
            return factor * torch.cat(kept), None, None, None, None
        matrix, directions = weight.to(states.dtype), []
        total = torch.zeros_like(weight) if ctx.accumulated is None else ensure_grad(ctx.accumulated)
        for index, own in enumerate(ctx.chunks):
            chunk = states[own]
            grad_logits = kept[index] if index < len(kept) else ctx.read(matmul(chunk, matrix.T), own, True)[1]
            directions.append(matmul(grad_logits, matrix))
            addmm_(total, grad_logits.T, (factor[own] * chunk).to(chunk.dtype))
        return factor * torch.cat(directions), total if ctx.accumulated is None else None, None, None, None

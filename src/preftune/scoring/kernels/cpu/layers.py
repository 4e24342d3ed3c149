"""Common layers in fp32 with hand-written backward passes. They keep less for backward and allocate less.

Each adds its weights' gradients straight into `.grad`, so they suit neither a sharded model nor `autograd.grad`.
Weights are passed to `apply` only so that autograd knows that a backward pass is wanted.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from preftune.core.tensors import ensure_grad
from preftune.scoring.kernels.cpu.matmul import addmm_, linear, matmul


def _add_gradient(weight: Tensor, left: Tensor, right: Tensor) -> None:
    if weight.requires_grad:
        weight.grad = matmul(left, right) if weight.grad is None else addmm_(weight.grad, left, right)


@dataclass(frozen=True)
class Projection:
    """A linear layer, with its LoRA factors if it has any."""

    weight: Tensor
    bias: Tensor | None = None
    factors: tuple[Tensor, Tensor] | None = None
    scale: float = 1.0

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the output, and the output of the adapter's first matrix, which `backward` needs."""
        output, middle = linear(inputs, self.weight), None
        if self.factors is not None:
            middle = matmul(inputs, self.factors[0].T).mul_(self.scale)
            output.addmm_(middle, self.factors[1].T)
        return output if self.bias is None else output.add_(self.bias), middle

    def backward(self, grad: Tensor, inputs: Tensor, middle: Tensor, total: Tensor | None = None) -> Tensor:
        """Add to the weights' gradients, and return the inputs' gradient, added to `total` if one is given."""
        _add_gradient(self.weight, grad.T, inputs)
        if self.bias is not None and self.bias.requires_grad:
            ensure_grad(self.bias).add_(grad.sum(0))
        total = matmul(grad, self.weight) if total is None else addmm_(total, grad, self.weight)
        if self.factors is not None:
            of_middle = matmul(grad, self.factors[1]).mul_(self.scale)
            _add_gradient(self.factors[1], grad.T, middle)
            _add_gradient(self.factors[0], of_middle.T, inputs)
            total.addmm_(of_middle, self.factors[0])
        return total


class Linear(torch.autograd.Function):
    """A linear layer, with or without LoRA."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, projection: Projection, *_: Tensor) -> Tensor:
        """Apply the projection."""
        output, middle = projection.forward(inputs)
        ctx.projection = projection
        ctx.save_for_backward(inputs, middle)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Add to the weights' gradients, and return that of the inputs."""
        return _of_inputs_alone(ctx, ctx.projection.backward(grad, *ctx.saved_tensors))


class GatedMLP(torch.autograd.Function):
    """Computes down(silu(gate(x)) * up(x)), and keeps only two of its four wide tensors for backward."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, projections: tuple[Projection, ...], *_: Tensor) -> Tensor:
        """Apply the three projections and the gate."""
        (gate, gate_middle), (up, up_middle) = (projection.forward(inputs) for projection in projections[:2])
        output, down_middle = projections[2].forward(F.silu(gate).mul_(up))
        ctx.projections = projections
        ctx.save_for_backward(inputs, gate, up, gate_middle, up_middle, down_middle)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Recompute the activation, add to the weights' gradients, and return that of the inputs."""
        inputs, gate, up, gate_middle, up_middle, down_middle = ctx.saved_tensors
        to_gate, to_up, down = ctx.projections
        active = F.silu(gate)
        of_hidden = down.backward(grad, active * up, down_middle)
        total = to_up.backward(active.mul_(of_hidden), inputs, up_middle)
        of_gate = torch.ops.aten.silu_backward.grad_input(of_hidden.mul_(up), gate, grad_input=of_hidden)
        return _of_inputs_alone(ctx, to_gate.backward(of_gate, inputs, gate_middle, total))


class RMSNorm(torch.autograd.Function):
    """Root mean square normalisation, which keeps only its inputs and one scale for each row."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, epsilon: float, weight: Tensor) -> Tensor:
        """Normalise each row, and multiply it by the weight."""
        squares = inputs.square()
        scale = squares.mean(1, keepdim=True).add_(epsilon).rsqrt_()
        ctx.weight = weight
        ctx.save_for_backward(inputs, scale)
        return torch.mul(inputs, scale, out=squares).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Add to the weight's gradient, and return that of the inputs."""
        (inputs, scale), weight = ctx.saved_tensors, ctx.weight
        overlap = grad * inputs
        if weight.requires_grad:
            ensure_grad(weight).addmv_(overlap.T, scale[:, 0])
        along = (overlap @ weight)[:, None] * scale.square() / len(weight)
        return _of_inputs_alone(ctx, torch.mul(grad, weight, out=overlap).addcmul_(inputs, -along).mul_(scale))


class Embedding(torch.autograd.Function):
    """An embedding lookup whose backward pass, unlike torch's, does not build a whole table of zeros."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, padding: int | None, weight: Tensor) -> Tensor:
        """Look up the ids."""
        ctx.weight, ctx.padding = weight, padding
        ctx.save_for_backward(ids)
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Add the gradient to the rows that were looked up, except that of the padding token."""
        (ids,) = ctx.saved_tensors
        learns = ids != (-1 if ctx.padding is None else ctx.padding)
        ensure_grad(ctx.weight).index_add_(0, ids[learns], grad[learns])
        return None, None, None


def _of_inputs_alone(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return gradient, *[None] * (len(ctx.needs_input_grad) - 1)

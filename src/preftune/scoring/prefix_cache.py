"""The keys, values and final states that a prefix's forward pass leaves for later passes, and their gradients."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

# For each attention module that has run, an empty key and an empty value of its shapes and dtype.
EmptyKeys = dict[nn.Module, tuple[Tensor, Tensor]]


class PrefixCache:
    """Gives one forward pass the keys and values of earlier prefixes, and keeps its own if it is a prefix.

    Tokens lie along the second-to-last dimension of each tensor.

    `sources` are the caches of earlier passes, each with the indices of the tokens that this pass reads from it.
    With `keeps`, this pass is a prefix, and holds its own tensors for later passes.
    """

    def __init__(
        self, empty_keys: EmptyKeys, sources: Sequence[tuple[PrefixCache, Tensor]] = (), *, keeps: bool = False
    ) -> None:
        self.empty_keys, self._sources, self._keeps = empty_keys, sources, keeps
        self._with_grad = torch.is_grad_enabled()
        self._tensors: dict[Hashable, Tensor] = {}
        self._gradients: dict[Hashable, Tensor] = {}

    def keys_and_values(self, module: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return an attention module's keys and values, with those of the carried tokens in front."""
        if module not in self.empty_keys:
            self.empty_keys[module] = key.detach()[:, :, :0].clone(), value.detach()[:, :, :0].clone()
        return self.joined((module, 0), key), self.joined((module, 1), value)

    def joined(self, name: Hashable, own: Tensor) -> Tensor:
        """Keep `own` if this pass is a prefix, and return it with the carried tokens' part in front."""
        self.keep(name, own)
        return torch.cat([*self.carried(name), own], -2) if self._sources else own

    def carried(self, name: Hashable) -> list[Tensor]:
        """Return each source's part of a tensor. Gradients that reach a part are added up in its source."""
        return [
            _Carried.apply(
                source._tensors[name].detach().requires_grad_(self._with_grad), index, source._gradients, name
            )
            for source, index in self._sources
        ]

    def keep(self, name: Hashable, own: Tensor) -> None:
        """Hold one of this pass's tensors, if it is a prefix whose forward pass is still running."""
        if not self._keeps:
            return
        if name in self._tensors:
            raise NotImplementedError("it runs an attention layer more than once in a forward pass")
        self._tensors[name] = own if self._with_grad else own.detach()

    def close(self) -> None:
        """Keep nothing more, since recomputed blocks repeat their calls in the backward pass."""
        self._keeps = False

    def backward(self, loss: Tensor | None) -> None:
        """Run this pass backward, from its loss and from the gradients that later passes have left for it."""
        roots: list[tuple[Tensor, Tensor | None]] = [] if loss is None else [(loss, None)]
        for name, tensor in self._tensors.items():
            if tensor.requires_grad and name in self._gradients:
                roots.append((tensor, self._gradients.pop(name).to(tensor.dtype)))
        if roots:
            torch.autograd.backward([root for root, _ in roots], [gradient for _, gradient in roots])
        self.release()

    def release(self) -> None:
        """Free this pass's tensors and their gradients.

        A recomputed block's graph refers back to this cache, in a cycle that the garbage collector cannot see.
        """
        self._tensors.clear()
        self._gradients.clear()


class _Carried(torch.autograd.Function):
    """Select tokens of a prefix's tensor. Their gradients are summed in fp32, since many packs may add to them."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, index: Tensor, gradients: dict[Hashable, Tensor], name: Hashable) -> Tensor:
        ctx.index, ctx.gradients, ctx.name, ctx.shape = index, gradients, name, tensor.shape
        return tensor.view_as(tensor) if len(index) == tensor.shape[-2] else tensor.index_select(-2, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        dtype = torch.promote_types(grad.dtype, torch.float32)
        if ctx.name not in ctx.gradients:
            ctx.gradients[ctx.name] = grad.new_zeros(ctx.shape, dtype=dtype)
        if grad.shape == ctx.shape:
            ctx.gradients[ctx.name].add_(grad)
        else:
            ctx.gradients[ctx.name].index_add_(-2, ctx.index, grad.to(dtype))
        return None, None, None, None

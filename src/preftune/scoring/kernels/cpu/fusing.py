"""Put the hand-written layers in place of those that are known to compute the same. All others stay as they are."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from preftune.models.private.torch import has_hooks
from preftune.scoring.blocks import replace_forwards
from preftune.scoring.kernels.cpu import layers
from preftune.scoring.kernels.cpu.layers import Projection

Forward = Callable[[Tensor], Tensor]
_TOLERANCE = 1e-4


def fuse_layers(model: nn.Module) -> Callable[[], None]:
    """Replace each known layer's forward by its hand-written version, and return a function that undoes it."""
    return replace_forwards(dict(_fusible(model)))


def fusion_fault(model: nn.Module) -> str | None:
    """Return how a fused layer's values or gradients differ from the model's own, or None. It tries one of a kind."""
    kinds = {tuple(map(type, module.modules())): module for module, _ in reversed(list(_fusible(model)))}
    generator = torch.Generator().manual_seed(0)
    for original in kinds.values():
        if type(original) in (nn.Linear, nn.Embedding):
            continue  # torch's own, and the largest to copy
        module = copy.deepcopy(original)
        weights = [weight for weight in module.parameters() if weight.requires_grad]
        for weight in weights:
            if not weight.any():  # a new adapter's zeros would hide it
                weight.data.normal_(std=0.05, generator=generator)
        inputs = torch.randn(1, 3, next(module.parameters()).shape[-1], generator=generator, requires_grad=True)
        results = []
        for forward in (module.forward, _fused_forward(module)):
            assert forward is not None
            with torch.enable_grad():
                output = forward(inputs)
                # A gradient that depended on the output would multiply its rounding by a real layer's large values.
                output.backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(1)))
            results.append([output.detach(), *(tensor.grad for tensor in (inputs, *weights))])
            module.zero_grad()
            inputs.grad = None
        for expected, found in zip(*results, strict=True):
            if not (found - expected).norm() <= _TOLERANCE * expected.norm():
                return f"{type(module).__name__} computes something else"
    return None


def _fusible(module: nn.Module) -> Iterator[tuple[nn.Module, Forward]]:
    if forward := _fused_forward(module):
        yield module, forward
    else:
        for child in module.children():
            yield from _fusible(child)


def _fused_forward(module: Any) -> Forward | None:
    if _written_as(module, LlamaRMSNorm) and _untouched(module):
        return partial(_by_rows, layers.RMSNorm, (module.variance_epsilon, module.weight))
    if _written_as(module, LlamaMLP) and type(module.act_fn) in (SiLUActivation, nn.SiLU) and _untouched(module):
        found = [_projection(part) for part in (module.gate_proj, module.up_proj, module.down_proj)]
        if len(projections := tuple(filter(None, found))) == len(found):
            return partial(_by_rows, layers.GatedMLP, (projections, *module.parameters()))
    if type(module) is nn.Embedding and module.weight.requires_grad and _untouched(module):
        unusual = module.max_norm or module.scale_grad_by_freq or module.sparse
        return None if unusual else lambda ids: layers.Embedding.apply(ids, module.padding_idx, module.weight)
    if (projection := _projection(module)) and _untouched(module):
        return partial(_by_rows, layers.Linear, (projection, *module.parameters()))
    return None


def _projection(module: Any) -> Projection | None:
    if type(module) is nn.Linear:
        return Projection(module.weight, module.bias)
    if (type(module).__module__, type(module).__name__) != ("peft.tuners.lora.layer", "Linear"):
        return None
    names, base = module.active_adapters, module.base_layer
    unusual = module.merged or module.disable_adapters or module.lora_variant or type(base) is not nn.Linear
    if unusual or len(names) != 1 or names[0] not in module.lora_A or module.lora_B[names[0]].bias is not None:
        return None
    if type(module.lora_A[names[0]]) is not nn.Linear or type(module.lora_dropout[names[0]]) is not nn.Identity:
        return None
    factors = module.lora_A[names[0]].weight, module.lora_B[names[0]].weight
    return Projection(base.weight, base.bias, factors, module.scaling[names[0]])


def _written_as(module: nn.Module, known: type[nn.Module]) -> bool:
    """Return whether the module's forward has the same code as `known`'s, which many model families copy."""
    own, other = (getattr(kind.forward, "__code__", None) for kind in (type(module), known))
    return own is not None and all(
        getattr(own, part) == getattr(other, part) for part in ("co_code", "co_names", "co_consts")
    )


def _untouched(module: nn.Module) -> bool:
    """Return whether the module has no hooks, no replaced forward, and only plain fp32 weights."""
    watched = any("forward" in vars(part) or has_hooks(part) for part in module.modules())
    return not watched and all(
        type(weight) is nn.Parameter and weight.dtype == torch.float32 and not has_hooks(weight)
        for weight in module.parameters()
    )


def _by_rows(function: Any, arguments: tuple[Any, ...], inputs: Tensor) -> Tensor:
    # Reshaped out here: a view made inside the function could not be changed in place by the model.
    rows = function.apply(inputs.reshape(-1, inputs.shape[-1]), *arguments)
    return rows.view(*inputs.shape[:-1], rows.shape[-1])

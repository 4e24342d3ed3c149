"""torch's private names."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
cpu_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
multiply_all_ = torch._foreach_mul_


def mark_dynamic(tensor: Tensor, dims: int | list[int]) -> None:
    """Hint to `torch.compile` that these dimensions vary in size."""
    torch._dynamo.maybe_mark_dynamic(tensor, dims)


def compile_error() -> type[Exception]:
    """Return the base class of `torch.compile`'s errors."""
    return torch._dynamo.exc.TorchDynamoException


@contextmanager
def compiling_backward_too(most_graphs: int) -> Iterator[None]:
    """Compile the backward pass along with the forward pass in this context, with `most_graphs` as the recompile
    limit.
    """
    with (
        torch._dynamo.config.patch(recompile_limit=most_graphs),
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
    ):
        yield


def onednn_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """Return `inputs @ weight.T`, computed by oneDNN."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")


def softmax_backward_(grad: Tensor, probabilities: Tensor) -> Tensor:
    """Turn the gradient of a softmax over the last dimension into that of its input, in place."""
    return torch.ops.aten._softmax_backward_data.out(grad, probabilities, -1, grad.dtype, grad_input=grad)


def onednn_reordered(weight: Tensor, rows: int) -> Tensor:
    """Return a copy of `weight` in oneDNN's layout for inputs of `rows` rows. Only `onednn_linear` can read it."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, rows)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Return the module's internal dict of parameters, which also accepts plain tensors."""
    return module._parameters


def has_hooks(part: nn.Module | Tensor) -> bool:
    """Return whether a module or a tensor has forward or backward hooks."""
    if isinstance(part, Tensor):
        return bool(part._backward_hooks)
    return any((part._forward_hooks, part._forward_pre_hooks, part._backward_hooks, part._backward_pre_hooks))


@contextmanager
def without_fsdp_hooks(root: nn.Module) -> Iterator[None]:
    """Take FSDP2's forward hooks off a model whose weights are gathered, for passes without gradient.

    They then have nothing to do, yet they wait on streams of their own, which a CUDA graph cannot capture.
    """
    tables = [table for module in root.modules() for table in (module._forward_pre_hooks, module._forward_hooks)]
    before = [(table, table.copy()) for table in tables if any(map(_is_fsdp_hook, table.values()))]
    for table, hooks in before:
        for key in (key for key, hook in hooks.items() if _is_fsdp_hook(hook)):
            del table[key]
    try:
        yield
    finally:
        for table, hooks in before:  # in their old order
            table.clear()
            table.update(hooks)


def _is_fsdp_hook(hook: Any) -> bool:
    return type(getattr(hook, "__self__", None)).__module__.startswith("torch.distributed.fsdp")


def local_slices(sharded: Any) -> tuple[slice, ...]:
    """Return the slices of a DTensor that this process holds, as torch's checkpoints compute them."""
    (chunk,) = sharded.__create_chunk_list__()
    return tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))


def set_collective_timeout(timeout: timedelta) -> None:
    """Set the timeout of the default process group."""
    torch.distributed.distributed_c10d._set_pg_timeout(timeout)


class InputsKept(TorchDispatchMode):
    """A dispatch mode that keeps a reference to each tensor that is read inside it but was created before it."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []
        self._made: set[int] = set()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def tensors(values: Any) -> list[Tensor]:
            return [value for value in pytree.tree_leaves(values) if isinstance(value, Tensor)]

        self.tensors += [x for x in tensors((args, kwargs)) if x.untyped_storage().data_ptr() not in self._made]
        result = function(*args, **(kwargs or {}))
        self._made.update(x.untyped_storage().data_ptr() for x in tensors(result))
        return result

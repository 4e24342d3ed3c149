"""Builds a model without weights, to be sharded first and filled afterwards, so that no process holds all of it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Container, Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from preftune.core.errors import InputError
from preftune.core.tensors import to_local
from preftune.models import residuals
from preftune.models.loading import ModelSpec, read_generation_config, with_trainable_weights
from preftune.models.private.torch import local_slices
from preftune.models.private.transformers import names_kept_in_fp32, set_conversions
from preftune.models.reward_head import HEAD_WEIGHT, new_head
from preftune.models.source import ModelSource, explained
from preftune.models.stored import StoredWeights
from preftune.models.tied_adapters import Transposed

Reader = Callable[[Container[str]], Iterator[tuple[str, Tensor]]]
# With any other `init_lora_weights`, such as PiSSA, peft rewrites the base's weights as the adapter loads.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class MetaModel:
    """A model without weights, and the means to fill its shards from the checkpoint.

    `model` has real buffers, and parameters on the meta device with the dtypes that `load_model` gives.
    """

    def __init__(self, spec: ModelSpec) -> None:
        self._source = source = spec.source
        self._has_residuals = spec.has_residuals
        # Not on the meta device yet: the model would lose its computed buffers, and peft the adapter's values.
        dtype = spec.base_dtype
        base, self._read = _blank(source, dtype, spec.seed) if source.loaded is None else _blank_copy(spec)
        stored_as: dict[nn.Parameter, list[str]] = {}
        for name, weight in base.named_parameters(remove_duplicate=False):
            stored_as.setdefault(weight, []).append(name)

        torch.manual_seed(spec.seed)
        self.model = with_trainable_weights(base, spec)
        if source.adapter is not None:
            start = getattr(self.model.active_peft_config, "init_lora_weights", True)
            if start not in _PLAIN_STARTS:
                raise InputError(
                    f"{source.key}: a {start} adapter changes its base as it loads, which needs the whole "
                    "model. Set parallel.replicate to the number of processes."
                )

        if any(isinstance(module, Transposed) for module in self.model.modules()):
            raise InputError(
                f"{source.key}: an adapter that ties its head to its embedding needs the whole model. "
                "Set parallel.replicate to the number of processes."
            )

        weights = dict(self.model.named_parameters())
        for name in getattr(self.model, "carried_weights", ()):  # the adapter's own, in place of the base's
            stored_as.pop(self.model.state_dict(keep_vars=True)[name], None)
        self._stored_as = {name: stored_as[weight] for name, weight in weights.items() if weight in stored_as}
        self._adapter = {name: weight.data for name, weight in weights.items() if weight not in stored_as}
        self._new_dora = _dora_lengths(self.model) if spec.lora.variant == "dora" else {}
        for name, _ in self._new_dora.values():
            del self._adapter[name]
        first_name = {weight: name for name, weight in weights.items()}
        # A new adapter's `modules_to_save` were copied from blank weights. Map each original's name to its copies'.
        self._copies: dict[str, list[str]] = {}
        for wrapper in self.model.modules() if spec.lora.rank else ():
            for whole in wrapper.modules_to_save.values() if hasattr(wrapper, "original_module") else ():
                for original, copied in zip(wrapper.original_module.parameters(), whole.parameters(), strict=True):
                    self._copies.setdefault(first_name[original], []).append(first_name[copied])
                    del self._adapter[first_name[copied]]
        # One name for each parameter, however the model is split: a tied head has the embedding's.
        self.names = {name: first_name[weight] for name, weight in self.model.named_parameters(remove_duplicate=False)}
        on_meta = {weight: _on_meta(weight, spec.precision.of_weight(weight)) for weight in weights.values()}
        for module in self.model.modules():
            for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                setattr(module, name, on_meta.get(weight, weight))

    @torch.no_grad()
    def fill(self, model: nn.Module, device_of: Callable[[nn.Parameter], torch.device]) -> None:
        """Load this process's part of each weight into `model`, a sharded copy of `self.model`."""
        weights = {self.names[name]: weight for name, weight in model.named_parameters()}
        for weight in weights.values():
            real = nn.Parameter(torch.empty_like(weight, device=device_of(weight)), weight.requires_grad)
            torch.utils.swap_tensors(weight, real)
        for name, whole in self._wholes(weights):
            if name not in weights:
                continue  # another stage's, or a tied weight that is stored twice
            weight = weights.pop(name)
            if whole.shape != weight.shape:
                raise InputError(
                    f"{self._source.key}: {name} is stored as {list(whole.shape)}, but the config makes it "
                    f"{list(weight.shape)}. Check that config.json belongs to these weights."
                )
            # A view, so that the rest is never read from disk.
            own, part = to_local(weight), whole[local_slices(weight)] if isinstance(weight, DTensor) else whole
            if self._has_residuals and weight.requires_grad:
                residuals.split(part.to(own.device).contiguous(), own, to_local(residuals.add_residual(weight)))
            else:
                own.copy_(part)
        if weights:
            raise InputError(
                f"{self._source.key}: {self._source.base} lacks some of the model's weights, such as "
                f"{min(weights)}, which would start out random. Name a whole causal language model."
            )

    def _wholes(self, names: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
        wanted = {stored: name for name in names for stored in self._stored_as.get(name, ())}
        yield from self._adapter.items()
        with explained(f"{self._source.key}: cannot load the weights of {self._source.base}"):
            for stored, whole in self._read(wanted):
                yield wanted[stored], whole
                yield from ((name, whole) for name in self._copies.get(wanted[stored], ()))
                if wanted[stored] in self._new_dora:
                    name, dim = self._new_dora[wanted[stored]]
                    yield name, whole.float().norm(dim=dim)


def _dora_lengths(model: Any) -> dict[str, tuple[str, int]]:
    """Map each base weight's name to its DoRA magnitude's name and the dimension of the norm that initialises it."""
    names = {weight: name for name, weight in model.named_parameters()}
    return {
        names[layer.base_layer.weight]: (
            names[magnitude.weight],
            0 if layer.fan_in_fan_out or isinstance(layer.base_layer, nn.Embedding) else 1,
        )
        for layer in model.modules()
        for magnitude in getattr(layer, "lora_magnitude_vector", {}).values()
    }


def _on_meta(weight: nn.Parameter, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(torch.empty(weight.shape, dtype=dtype, device="meta"), weight.requires_grad)


def _blank(source: ModelSource, dtype: torch.dtype, seed: int) -> tuple[Any, Reader]:
    with explained(f"{source.key}: cannot load the weights of {source.base}"), torch.no_grad():
        model = source.without_weights(dtype)
        model.name_or_path = model.config.name_or_path = source.portable_base
        read_generation_config(model, source)
        tensors = model.state_dict(keep_vars=True)
        for key in names_kept_in_fp32(model, dtype):
            tensors[key].data = torch.empty_like(tensors[key], dtype=torch.float32)
        stored = StoredWeights(source.weight_files, model)
        set_conversions(model, stored.conversions)
        for key, value in stored.read(tensors.keys() & dict(model.named_buffers())):
            tensors[key].copy_(value)
        if not _stored_apart(stored, model.all_tied_weights_keys):
            model.tie_weights()
        if not source.rewards:
            return model, stored.read
        # Filled now, since an adapter starts from a copy of it.
        head = model.score.weight.data
        head.copy_(dict(stored.read([HEAD_WEIGHT])).get(HEAD_WEIGHT, new_head(head, seed)))
    return model, lambda wanted: chain([(HEAD_WEIGHT, head)], stored.read(wanted))


def _stored_apart(stored: StoredWeights, ties: Mapping[str, str]) -> bool:
    """Return whether the files hold different values for tied weights, which transformers then leaves untied."""
    pairs = ([tensor for _, tensor in stored.read(tie)] for tie in ties.items())
    return any(len(pair) == 2 and not torch.equal(*pair) for pair in pairs)


def _blank_copy(spec: ModelSpec) -> tuple[Any, Reader]:
    """Return a blank copy of the caller's own model, and a reader of its weights. The original is never changed."""
    loaded = spec.source.loaded

    def blank(weight: nn.Parameter) -> nn.Parameter:
        held = spec.precision.of_loaded(weight, spec.adapted)
        return nn.Parameter(torch.empty(weight.shape, dtype=held), weight.requires_grad)

    def read(wanted: Container[str]) -> Iterator[tuple[str, Tensor]]:
        return ((name, weight.data) for name, weight in loaded.named_parameters() if name in wanted)

    return copy.deepcopy(loaded, {id(weight): blank(weight) for weight in loaded.parameters()}), read

"""A model without its weights, to be split first and filled after, so that no process holds it whole."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.initialization import no_init_weights

from preftune.core.errors import InputError
from preftune.parallel.parts import own_part
from preftune.parallel.stored import StoredWeights
from preftune.scoring.engine import Blueprint
from preftune.scoring.lora import attach_adapter
from preftune.scoring.saving import local_part
from preftune.scoring.source import ModelSource, explained

Reader = Callable[[Container[str]], Iterator[tuple[str, Tensor]]]
_HALVES = (torch.bfloat16, torch.float16)
# As an adapter of any other kind loads, peft derives it from the base's weights and rewrites them.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class HollowModel:
    """`model` has real buffers, and parameters on the meta device with the dtypes that `load_model` gives."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._source = source = blueprint.source
        adapted = source.trains_adapter(blueprint.lora)
        dtype = blueprint.dtype if adapted else torch.float32
        # The base's weights are allocated here but never touched, so they take no memory. On the meta device
        # the model would lose its computed buffers, and peft would drop the adapter's values.
        base, self._read = _blank(source, dtype) if source.loaded is None else _blank_copy(source.loaded, dtype)
        stored_as: dict[nn.Parameter, list[str]] = {}
        for name, weight in base.named_parameters(remove_duplicate=False):
            stored_as.setdefault(weight, []).append(name)

        torch.manual_seed(blueprint.seed)
        self.model = attach_adapter(base, source, blueprint.lora)
        if source.adapter is not None:
            start = getattr(self.model.active_peft_config, "init_lora_weights", True)
            if start not in _PLAIN_STARTS:
                raise InputError(
                    f"{source.key}: a {start} adapter changes its base as it loads, which needs the whole "
                    "model. Set parallel.replicate to the number of processes."
                )

        weights = dict(self.model.named_parameters())
        self._stored_as = {name: stored_as[weight] for name, weight in weights.items() if weight in stored_as}
        self._adapter = {name: weight.data for name, weight in weights.items() if weight not in stored_as}
        first_name = {weight: name for name, weight in weights.items()}
        # Each parameter's name under every layout: a tied head has the embedding's.
        self.names = {name: first_name[weight] for name, weight in self.model.named_parameters(remove_duplicate=False)}
        hollow = {weight: _on_meta(weight) for weight in weights.values()}
        for module in self.model.modules():
            for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                setattr(module, name, hollow.get(weight, weight))

    @torch.no_grad()
    def fill(self, model: nn.Module, device_of: Callable[[nn.Parameter], torch.device]) -> None:
        """Give a split copy of `self.model` this process's part of each weight."""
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
            local_part(weight).copy_(own_part(whole, weight))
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


def _on_meta(weight: nn.Parameter) -> nn.Parameter:
    dtype = torch.float32 if weight.requires_grad and weight.dtype in _HALVES else weight.dtype
    return nn.Parameter(torch.empty(weight.shape, dtype=dtype, device="meta"), weight.requires_grad)


def _blank(source: ModelSource, dtype: torch.dtype) -> tuple[Any, Reader]:
    assert source.base is not None
    config = copy.deepcopy(source.config)
    with explained(f"{source.key}: cannot load the weights of {source.base}"), torch.no_grad():
        with no_init_weights():
            model = AutoModelForCausalLM.from_config(
                config, dtype=dtype, trust_remote_code=source.settings.trust_remote_code
            )
        # An adapter records this name, and must find its base from any folder.
        name = str(Path(source.base).resolve()) if Path(source.base).is_dir() else source.base
        model.name_or_path = model.config.name_or_path = name
        with suppress(OSError):  # not every model comes with one
            model.generation_config = GenerationConfig.from_pretrained(name, revision=source.base_revision)

        tensors = model.state_dict(keep_vars=True)
        for pattern, wider in model._get_dtype_plan(dtype).items():
            for key in filter(re.compile(pattern.replace("*", ".*")).search, tensors):
                tensors[key].data = torch.empty_like(tensors[key], dtype=wider)
        stored = StoredWeights(source.weight_files, model)
        model._weight_conversions = stored.conversions
        for key, value in stored.read(tensors.keys() & dict(model.named_buffers())):
            tensors[key].copy_(value)
        if not _stored_apart(stored, model.all_tied_weights_keys):
            model.tie_weights()
    return model, stored.read


def _stored_apart(stored: StoredWeights, ties: Mapping[str, str]) -> bool:
    """transformers leaves weights untied, whatever the config says, where the files hold different ones."""
    pairs = ([tensor for _, tensor in stored.read(tie)] for tie in ties.items())
    return any(len(pair) == 2 and not torch.equal(*pair) for pair in pairs)


def _blank_copy(loaded: Any, dtype: torch.dtype) -> tuple[Any, Reader]:
    """The caller's own model is read and never changed."""

    def blank(weight: nn.Parameter) -> nn.Parameter:
        held = torch.float32 if weight.dtype in _HALVES and dtype == torch.float32 else weight.dtype
        return nn.Parameter(torch.empty(weight.shape, dtype=held), weight.requires_grad)

    def read(wanted: Container[str]) -> Iterator[tuple[str, Tensor]]:
        return ((name, weight.data) for name, weight in loaded.named_parameters() if name in wanted)

    return copy.deepcopy(loaded, {id(weight): blank(weight) for weight in loaded.parameters()}), read

"""Loads a model's weights into memory, ready to train or to score."""

from __future__ import annotations

from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.utils import logging as transformers_logging

from preftune.core.console import log
from preftune.core.errors import InputError
from preftune.models import architecture, quantized, residuals
from preftune.models.config import LoraConfig
from preftune.models.lora import attach_adapter
from preftune.models.lora_targets import target_modules, target_parameters, vision_names, whole_modules
from preftune.models.precision import Precision
from preftune.models.reward_head import HEAD_WEIGHT, new_head
from preftune.models.source import ModelSource, explained
from preftune.models.tied_adapters import tie_adapters


@dataclass(frozen=True)
class ModelSpec:
    """A description of which model to load, and on which device and in which dtypes to hold it."""

    source: ModelSource
    lora: LoraConfig
    device: torch.device
    precision: Precision
    seed: int = field(default=0, kw_only=True)  # of a new adapter's starting values
    trains: bool = field(default=True, kw_only=True)  # False for a model that is only scored
    # Whether it is held in the compute dtype, as the base of an adapter is. None: if it has an adapter.
    frozen_base: bool | None = field(default=None, kw_only=True)

    for_merging: bool = field(default=False, kw_only=True)  # dequantise a quantised base after loading it

    @property
    def adapted(self) -> bool:
        """Return whether the model will have an adapter, new or loaded."""
        return self.source.trains_adapter(self.lora)

    @property
    def base_dtype(self) -> torch.dtype:
        """Return the dtype to load the checkpoint in.

        A reference uses the policy's, so that equal weights score equally.
        """
        return self.precision.of_base(self.adapted if self.frozen_base is None else self.frozen_base)

    @property
    def stored_as_computed(self) -> bool:
        """Return whether the checkpoint is stored in the compute dtype, so that a frozen copy in it loses nothing."""
        return self.source.stored_dtype == self.precision.compute

    @property
    def dequantizes(self) -> bool:
        """Return whether a quantised checkpoint must be dequantised as it loads."""
        source = self.source
        stays = self.adapted or not self.trains
        return source.loaded is None and quantized.must_dequantize(source.config, adapted=stays, key=source.key)

    @property
    def has_residuals(self) -> bool:
        """Return whether trained weights are held as bf16 plus a residual.

        A caller's own model gets residuals even if it is only scored, since it must be returned with all of its bits.
        """
        return self.precision.lean and (self.trains or self.source.loaded is not None)


def load_model(spec: ModelSpec) -> Any:
    """Load the model onto its device, with any adapter attached and its trainable weights in their training dtype."""
    model = spec.source.loaded
    if model is None:
        dtype = spec.base_dtype
        if spec.has_residuals and not spec.adapted and spec.source.stored_dtype != dtype:
            dtype = torch.float32  # so that the residuals get what bf16 cannot hold
        model = _load_base(spec, dtype)
        if spec.for_merging and getattr(model, "is_quantized", False) and not spec.dequantizes:
            with explained("--merge: cannot dequantise the base", "Export the adapter without --merge."):
                quantized.dequantize(model, spec.source.on_meta(), dtype)
    else:
        for weight in model.parameters():
            weight.data = weight.data.to(spec.precision.of_loaded(weight, spec.adapted))
    quantized.keep_differentiable(model)
    torch.manual_seed(spec.seed)
    model = with_trainable_weights(model, spec)
    for weight in model.parameters():
        if weight.requires_grad:  # fused optimisers and checkpoints need it contiguous
            stored, weight.data = (
                weight.data,
                weight.data.to(spec.device, spec.precision.of_weight(weight)).contiguous(),
            )
            if spec.has_residuals:
                residuals.split(stored.to(spec.device), weight.data, residuals.add_residual(weight))
    return model if getattr(model, "is_quantized", False) else model.to(spec.device)


def with_trainable_weights(base: Any, spec: ModelSpec) -> Any:
    """Attach any adapter, freeze what should not train, and return the model.

    Towers are frozen unless `model.tune_vision` names them. Even without a gradient, they would get optimiser state and
    weight decay.
    """
    model = attach_adapter(base, spec.source, spec.lora)
    tie_adapters(model)
    if spec.frozen_base and not spec.adapted and spec.source.loaded is None:
        model.requires_grad_(False)  # so that it is held as a frozen base is
    tuned = {
        w for part in architecture.vision_parts(model, spec.source.settings.tune_vision) for w in part.parameters()
    }
    for tower in architecture.towers(model):
        for weight in tower.parameters():
            weight.requires_grad &= weight in tuned
    return model


def blank_model(spec: ModelSpec, stored: Container[str]) -> Any:
    """Build the model with uninitialised weights, to be filled from a checkpoint that holds those named in `stored`."""
    model = spec.source.without_weights(spec.precision.trained)
    model.tie_weights()
    # A config may claim a tie that the starting weights did not have.
    distinct = dict(model.named_parameters())
    for name, weight in list(model.named_parameters(remove_duplicate=False)):
        if name not in distinct and name in stored:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, torch.nn.Parameter(torch.empty_like(weight)))
    read_generation_config(model, spec.source)
    return model


def read_generation_config(model: Any, source: ModelSource) -> None:
    """Give the model its source's generation config, if there is one. A reward model gets none."""
    if source.rewards:
        return
    with suppress(OSError):  # not every model comes with one
        model.generation_config = GenerationConfig.from_pretrained(source.base, revision=source.base_revision)


def _load_base(spec: ModelSpec, dtype: torch.dtype) -> Any:
    source, dequantize = spec.source, spec.dequantizes
    transformers_logging.disable_progress_bar()
    with explained(f"{source.key}: cannot load the weights of {source.base}"), _unreported(source.rewards):
        model, loading = source.auto_class.from_pretrained(
            source.portable_base,
            revision=source.base_revision,
            dtype=dtype,
            trust_remote_code=source.settings.trust_remote_code,
            use_safetensors=source.weight_files[0].suffix == ".safetensors",
            use_kernels=False,  # or it would fetch code from the Hub, some of it with no backward pass
            output_loading_info=True,
            **({"config": deepcopy(source.config)} if source.rewards else {}),
            **quantized.loading_arguments(source.config, spec.lora, spec.device, dtype, dequantize=dequantize),
        )
    missing = sorted(loading["missing_keys"])
    if source.rewards and HEAD_WEIGHT in missing and not architecture.stores_classifier(source.config):
        missing.remove(HEAD_WEIGHT)
        model.score.weight.data = new_head(model.score.weight.data, spec.seed)
    if missing:
        raise InputError(
            f"{source.key}: {source.base} lacks {len(missing)} of {type(model).__name__}'s weights, such as "
            f"{missing[0]}, which would start out random. Name a whole causal language model."
        )
    return model


@contextmanager
def _unreported(quiet: bool) -> Iterator[None]:
    """Silence transformers' warnings if `quiet`.

    It would report a new reward head, and the one it replaces, as faults.
    """
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity(transformers_logging.ERROR if quiet else verbosity)
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)


def check_trainable(spec: ModelSpec) -> None:
    """Raise `InputError` if the model cannot be trained with these settings, and log any caveats."""
    source, lora = spec.source, spec.lora
    if generation := getattr(source.loaded, "generation_config", None):
        with explained("model: its generation_config could not be saved", "Set do_sample=True, or unset the rest."):
            generation.validate(strict=True)
    if spec.dequantizes:
        log.info(f"The model's {quantized.method_of(source.config)} weights are dequantised, so that they can train.")
    if source.settings.tune_vision != "none":
        if source.processor is None:
            raise InputError("model.tune_vision: the data has no images to tune on. Remove it.")
        if source.adapter and not any(
            key.removeprefix("base_model.model.").startswith(f"{name}.")
            for name in vision_names(source.on_meta(), source.settings.tune_vision)
            for key in source.adapter_tensors
        ):
            raise InputError("model.tune_vision: the adapter has no layers there. Merge it, and start a new one.")
    if source.text_only:
        log.warning(
            f"This {'adapter' if source.own_class else 'run'} was made for the decoder alone, and stays so. "
            "Load its result with AutoModelForCausalLM."
        )
    if lora.quantize and (stacks := architecture.stacked_experts(source.on_meta())):
        size = sum(weight.numel() for experts in stacks.values() for weight in experts.parameters())
        log.warning(f"lora.quantize cannot quantise stacked experts, so {size:,} weights stay in 16 bits or more.")
    if lora.rank is not None:
        if lora.targets is not None or lora.experts or lora.also_train:
            model = source.on_meta() if source.loaded is None else source.loaded
            whole_modules(model, lora)
            target_modules(model, lora)
            adapted = architecture.stacked_experts(model).values() if target_parameters(model, lora) else ()
            if spec.precision.compute != torch.float32 and not all(map(architecture.is_grouped, adapted)):
                raise InputError(
                    f"lora.experts: {type(model).__name__} adds the adapter to its experts, and 16 bits would round "
                    "it away. Set model.precision=fp32, or remove lora.experts."
                )
    elif source.loaded is not None and quantized.stored_quantization(source.config) and not source.has_adapter:
        raise InputError("The model is quantised, so only an adapter on it can train: set lora.rank, such as 16.")
    elif source.loaded is not None and not any(weight.requires_grad for weight in source.loaded.parameters()):
        raise InputError("Every weight of the loaded model is frozen. Load an adapter with is_trainable=True.")


def mention_limits(source: ModelSource) -> None:
    """Log how training this architecture differs from what its users may assume."""
    config = source.config.get_text_config()
    if architecture.has_experts(config):
        log.info(
            "The experts' load-balancing loss is not applied: the result would then depend on how a batch is split."
        )

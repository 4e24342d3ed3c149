"""Which layers and stacked experts a new adapter goes on, under names by which peft finds those and no others."""

from __future__ import annotations

import re
from collections.abc import Collection

from torch import nn

from preftune.core.errors import InputError, did_you_mean
from preftune.models import architecture
from preftune.models.config import LoraConfig
from preftune.models.private.peft import peft_refuses_mamba_layer

_ALL_LINEAR = "all-linear"
_PLAIN_NAME = re.compile(r"[\w.-]+")


def target_modules(model: nn.Module, lora: LoraConfig) -> list[str]:
    """Return the full names of the layers that `lora.targets` selects.

    Every target must match, since peft ignores a misspelt one when another matches.
    """
    wanted = [lora.targets] if isinstance(lora.targets, str) else lora.targets
    layers = {name: module for name, module in architecture.text_modules(model).items() if hasattr(module, "weight")}
    targets: set[str] = set()
    for target in wanted or [_ALL_LINEAR]:
        found = _usual_targets(model, layers) if target == _ALL_LINEAR else _matching(target, layers)
        if not found and target != _ALL_LINEAR:
            raise InputError(f"lora.targets: {_why_unmatched(model, target, layers)}")
        targets.update(found)
    if targets and not (targets := targets.difference(whole_modules(model, lora))):
        raise InputError("lora.also_train names every layer of lora.targets, so none is left to adapt. Name fewer.")
    return sorted(targets)


def whole_modules(model: nn.Module, lora: LoraConfig) -> list[str]:
    """Return the full names of the layers that `lora.also_train` selects."""
    modules = {
        name: module
        for name, module in architecture.text_modules(model).items()
        if any(True for _ in module.parameters())
    }
    names: set[str] = set()
    for wanted in [lora.also_train] if isinstance(lora.also_train, str) else lora.also_train:
        if not (found := _matching(wanted, modules, "lora.also_train")):
            leaves = {name.rpartition(".")[2] for name, module in modules.items() if hasattr(module, "weight")}
            raise InputError(f"lora.also_train: the model has no layer {wanted!r}. {did_you_mean(wanted, leaves)}")
        names.update(found)
    if container := next((name for name in sorted(names) if not hasattr(modules[name], "weight")), None):
        raise InputError(f"lora.also_train: {container} is no single layer. Name the layers in it.")
    if lora.quantize and any(
        isinstance(modules[name], nn.Linear) and modules[name] is not architecture.output_layer(model) for name in names
    ):
        raise InputError(
            "lora.also_train: lora.quantize freezes linear layers. Name only the head, embeddings or norms."
        )
    return sorted(names)


def vision_names(model: nn.Module, which: str) -> list[str]:
    """Return the names of the modules that a value of `model.tune_vision` selects."""
    parts = architecture.vision_parts(model, which)
    return [name for name, module in model.named_modules() if module in parts]


def vision_targets(model: nn.Module, which: str) -> tuple[list[str], list[str]]:
    """Return the linear layers that `model.tune_vision` adapts, and the parts that have none and so train in full."""
    inside = {
        part: [
            name for name, layer in model.get_submodule(part).named_modules(prefix=part) if isinstance(layer, nn.Linear)
        ]
        for part in vision_names(model, which)
    }
    return [name for names in inside.values() for name in names], [part for part in inside if not inside[part]]


def target_parameters(model: nn.Module, lora: LoraConfig) -> list[str]:
    """Return the names of the stacked expert weights to adapt, if `lora.experts` is on."""
    if not lora.experts:
        return []
    if not (stacks := _expert_stacks(model)):
        raise InputError(
            f"lora.experts: {type(model).__name__} has no stacked experts. Remove it: lora.targets reaches every "
            "other layer."
        )
    return stacks


def shortened(names: Collection[str], model: nn.Module) -> list[str]:
    """Return the shortest suffixes by which peft matches `names` and nothing else in the model.

    peft takes `down_proj` to mean the stacked experts' weight too.
    """
    others = {name for name, _ in model.named_modules()} | set(_expert_stacks(model))
    others |= {
        name.replace("gate_up_proj", part) for name in others.difference(names) for part in ("gate_proj", "up_proj")
    }
    return unique_endings(names, others.difference(names))


def unique_endings(names: Collection[str], others: Collection[str]) -> list[str]:
    """Return, for each name, its shortest dotted suffix that no name in `others` ends with.

    The result is deduplicated.
    """
    taken = {ending for other in others for ending in _endings(other)}
    return sorted({next((ending for ending in _endings(name) if ending not in taken), name) for name in names})


def _endings(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[start:]) for start in reversed(range(len(parts)))]


def _expert_stacks(model: nn.Module) -> list[str]:
    return [
        f"{owner}.{name}"
        for owner, experts in architecture.stacked_experts(model).items()
        for name, weight in experts.named_parameters(recurse=False)
        if weight.ndim == 3
    ]


def _matching(target: str, names: Collection[str], key: str = "lora.targets") -> list[str]:
    if _PLAIN_NAME.fullmatch(target):
        return [name for name in names if f".{name}".endswith(f".{target}")]
    try:
        return list(filter(re.compile(target).fullmatch, names))
    except re.error as error:
        raise InputError(f"{key}: {target!r} is neither a name nor a regular expression: {error}.") from error


def _usual_targets(model: nn.Module, layers: dict[str, nn.Module]) -> list[str]:
    """Return the linear layers, except the head, routers (which return more than a matmul), and those peft refuses."""
    head = architecture.output_layer(model)
    return [
        name
        for name, module in layers.items()
        if (isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D")
        and module is not head
        and not type(module).__name__.endswith("Router")
        and not _in_fused_scan(model, name)
    ]


def _in_fused_scan(model: nn.Module, name: str) -> bool:
    """Return whether peft refuses this layer, because Mamba's fused kernel reads its weight and would skip an
    adapter.
    """
    owner, _, leaf = name.rpartition(".")
    if leaf != "out_proj" or not hasattr(model.get_submodule(owner), "A_log"):
        return False
    return peft_refuses_mamba_layer(model, leaf)


def _why_unmatched(model: nn.Module, target: str, layers: dict[str, nn.Module]) -> str:
    stacks = _expert_stacks(model)
    if _matching(target, stacks) or (stacks and target in ("gate_proj", "up_proj", "experts", "w1", "w2", "w3")):
        return f"{target!r} is among the stacked experts here. Remove it, and set lora.experts=true."
    if _matching(target, [name for name, module in model.named_modules() if hasattr(module, "weight")]):
        return f"{target!r} is only in a tower for images or sound. Remove it: model.tune_vision adapts those."
    if not _PLAIN_NAME.fullmatch(target):
        example = list(layers)[len(layers) // 2]
        return f"the regular expression {target!r} matches no layer. It must match a whole name, such as {example}."
    leaves = {name.rpartition(".")[2] for name, module in layers.items() if getattr(module.weight, "ndim", 0) == 2}
    return f"the model has no layer {target!r}. {did_you_mean(target, {*leaves, _ALL_LINEAR})}"

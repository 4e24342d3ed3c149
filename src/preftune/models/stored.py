"""A checkpoint's tensors, one at a time and mapped from disk, so that a process reads only what it keeps."""

from __future__ import annotations

import copy
from collections.abc import Callable, Container, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

Reader = Callable[[], Tensor]


class StoredWeights:
    """A reader of a checkpoint's tensors under the model's names. transformers' own rules rename old keys and fuse
    experts.
    """

    def __init__(self, files: list[Path], model: Any) -> None:
        self._model = model
        self._direct: dict[str, Reader] = {}
        self._converted: dict[str, Any] = {}
        self.extra: dict[str, Reader] = {}  # the tensors that the model does not load
        readers = {key: reader for file in files for key, reader in tensor_readers(file).items()}
        self.keys = sorted(readers, key=dot_natural_key)
        rules = get_model_conversion_mapping(model)
        for key, name, converter, pattern in _placed(self.keys, rules, model):
            if name is None:
                self.extra[key] = readers[key]
            elif converter is None:
                self._direct[name] = readers[key]
            else:
                if name not in self._converted:
                    self._converted[name] = copy.deepcopy(converter)
                self._converted[name].add_tensor(name, key, pattern, readers[key])
        # Saving undoes these, so that the result has the source's keys.
        self.conversions = [rule for rule in rules if rule.was_used()]

    def read(self, wanted: Container[str]) -> Iterator[tuple[str, Tensor]]:
        """Yield the name and value of each wanted tensor that the checkpoint holds."""
        yield from ((name, reader()) for name, reader in self._direct.items() if name in wanted)
        for first_name, converter in self._converted.items():
            if first_name in wanted:
                # A converter forgets its sources as it runs.
                results = copy.deepcopy(converter).convert(first_name, self._model, self._model.config)
                for name, result in results.items():
                    if name in wanted:
                        yield name, result[0] if isinstance(result, list) else result


def conversions_for(keys: list[str], model: Any) -> list[Any]:
    """Return what `StoredWeights.conversions` would be, given only the stored names."""
    rules = get_model_conversion_mapping(model)
    _placed(keys, rules, model)
    return [rule for rule in rules if rule.was_used()]


def _placed(keys: list[str], rules: list[Any], model: Any) -> list[tuple[str, str | None, Any, str | None]]:
    """Return each key with the model's name for it (or None), its converter, and the pattern that it matched."""
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    expected, placed = dict.fromkeys(model.state_dict(), True), []
    for key in keys:
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, expected)
        if name not in expected:
            name, pattern = key if key in expected else None, None
        placed.append((key, name, by_pattern.get(pattern), pattern))
    return placed


def tensor_bytes(file: Path) -> dict[str, int]:
    """Return the size in bytes of each tensor in a weight file."""
    return {key: read().nbytes for key, read in tensor_readers(file).items()}


def tensor_readers(file: Path) -> dict[str, Reader]:
    """Return a function to read each tensor in a weight file, by name."""
    if file.suffix != ".safetensors":
        tensors = torch.load(file, map_location="cpu", mmap=True, weights_only=True)
        return {key: (lambda key=key: tensors[key]) for key in tensors}  # type: ignore[misc]
    with safe_open(file, "pt") as opened:
        return {key: partial(_read, file, key) for key in opened.keys()}  # noqa: SIM118 (not a dict)


def _read(file: Path, key: str) -> Tensor:
    """Read one tensor through a memory map of its own, so that its pages are freed along with it."""
    with safe_open(file, "pt") as opened:
        return opened.get_slice(key)[...]

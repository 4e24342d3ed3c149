"""Checkpoints through torch.distributed.checkpoint, as safetensors and JSON: whole or absent, and no pickles."""

from __future__ import annotations

import json
import os
import re
import shutil
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import safe_open
from torch import Tensor

from preftune.core import world
from preftune.core.console import log
from preftune.core.errors import InputError, RunError, first_line
from preftune.core.paths import file_digest, sync_folder, unused_name, write_atomically
from preftune.models import residuals
from preftune.training.config import HARMED, CheckpointConfig, goal_sign

FORMAT_VERSION = 1
_MANIFEST = "checkpoint.json"
# The writer builds each file in memory.
_FILE_BYTES = 2**27


@dataclass(frozen=True)
class Checkpoint:
    """One saved step of a run."""

    folder: Path
    step: int

    def manifest(self) -> dict[str, Any]:
        """Read the manifest, and raise ValueError or OSError if it is damaged."""
        manifest = json.loads((self.folder / _MANIFEST).read_bytes())
        if not isinstance(manifest, dict):
            raise ValueError(f"{_MANIFEST} holds no object")
        if isinstance(manifest.get("version"), int) and manifest["version"] > FORMAT_VERSION:
            raise InputError(f"{self.folder} has format version {manifest['version']}. Upgrade preftune to read it.")
        if manifest.pop("digest", None) != _json_digest(manifest):
            raise ValueError(f"{_MANIFEST} has changed")
        if manifest["step"] != self.step:
            raise ValueError(f"it holds step {manifest['step']}")
        return manifest

    def has_manifest(self) -> bool:
        """Return whether it was written as a checkpoint, even if it has been damaged since."""
        return (self.folder / _MANIFEST).is_file()

    def is_healthy(self) -> bool:
        """Return whether its weights are known to give finite results.

        The first release did not test that, so for its checkpoints this means that the last step was not skipped.
        """
        try:
            state = self.manifest()["state"]
        except (OSError, ValueError):
            return False
        return bool(state["condition"] == "healthy" if "condition" in state else not state["skipped_in_a_row"])

    def damage(self) -> str | None:
        """Check the files against their digests, and return what is wrong, or None. The processes share the work."""
        found = None
        try:
            for name, digest in sorted(self.manifest()["files"].items())[world.rank() :: world.size()]:
                if file_digest(self.folder / Path(name).name) != digest:
                    raise ValueError(f"{name} has changed since it was written")
        except InputError:
            raise
        except (OSError, ValueError) as error:
            found = first_line(error)
        return next(filter(None, world.all_gather(found)), None)

    def tensor_names(self) -> set[str]:
        """Return the names of all stored tensors."""
        names: set[str] = set()
        for path in self.folder.glob("*.safetensors"):
            with safe_open(path, "pt") as file:
                names.update(file.keys())
        return names

    def load(self, tensors: dict[str, Tensor]) -> dict[str, Any]:
        """Load into `tensors` in place, however the model is split, and return the stored JSON state."""
        manifest = self.manifest()
        _transfer(
            lambda dcp: dcp.load(
                tensors, storage_reader=dcp.HuggingFaceStorageReader(str(self.folder)), process_group=world.group
            ),
            f"Cannot load {self.folder}",
        )
        if len(steps := set(world.all_gather(manifest["step"]))) > 1:
            raise RunError(f"The processes loaded different steps ({sorted(steps)}). They must share one run folder.")
        return dict(manifest["state"])

    def load_weights(self, weights: Mapping[str, Tensor]) -> dict[str, Any]:
        """Load only the weights, into fp32 tensors. Weights stored in bf16 are joined with their residuals."""
        stored, tensors = self.tensor_names(), {f"weights/{name}": weight for name, weight in weights.items()}
        lean = [name for name in weights if f"residuals/{name}" in stored]
        for name in lean:
            tensors[f"weights/{name}"] = torch.empty_like(weights[name], dtype=torch.bfloat16)
            tensors[f"residuals/{name}"] = torch.empty_like(weights[name], dtype=torch.int16)
        state = self.load(tensors)
        for name in lean:
            weights[name].copy_(residuals.join(tensors.pop(f"weights/{name}"), tensors.pop(f"residuals/{name}")))
        return state


class Checkpoints:
    """The `checkpoints` folder of a run."""

    def __init__(self, folder: Path, config: CheckpointConfig) -> None:
        self.folder, self._config = folder, config

    def all(self) -> list[Checkpoint]:
        """Return all checkpoints, the oldest first."""
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self.folder.glob("step-*"))
        found = [Checkpoint(self.folder / name[0], int(name[1])) for name in names if name]
        return sorted(found, key=lambda checkpoint: checkpoint.step)

    def newest_whole(self, *, set_aside: bool) -> Checkpoint | None:
        """Return the newest undamaged checkpoint. With `set_aside`, rename the damaged ones after it."""
        for checkpoint in reversed(world.on_main(self.all)):
            if (damage := checkpoint.damage()) is None:
                return checkpoint
            log.warning(f"{checkpoint.folder} is damaged, so it is skipped: {damage}.")
            if set_aside:
                world.on_main(partial(_set_aside, checkpoint, "damaged"))
        return None

    def back_to_healthy(self, before: int) -> Checkpoint | None:
        """Return the newest healthy checkpoint before a step, and rename later ones so that none is resumed."""
        for checkpoint in reversed(self.all()):
            if checkpoint.step < before and checkpoint.is_healthy():
                return checkpoint
            _set_aside(checkpoint, "diverged")
        return None

    def ranked(self) -> list[tuple[tuple[int, float], Checkpoint]]:
        """Return the checkpoints that have a validation, the best first, each with a score where higher is better."""
        found = []
        for checkpoint in self.all():
            try:
                merit = self._merit(checkpoint.manifest()["state"]["validation"])
            except (OSError, ValueError):
                continue  # named as damaged when someone wants to load it
            if merit is not None:
                found.append((merit, checkpoint))
        return sorted(found, key=lambda pair: (pair[1].is_healthy(), pair[0]), reverse=True)

    def choose(self, which: str) -> Checkpoint:
        """Return the checkpoint that `which` names: `last`, `best` or a step."""
        every = self.all()
        if not every:
            raise InputError(f"{self.folder} holds no checkpoint. A finished run's result is its model folder.")
        if which == "last":
            if found := self.newest_whole(set_aside=False):
                return found
            raise InputError(f"Every checkpoint in {self.folder} is damaged.")
        if which == "best":
            candidates = [checkpoint for _, checkpoint in self.ranked()]
            problem = f"no checkpoint has a validation {self._config.metric}. Train with checkpoint.keep_best"
        else:
            candidates = [checkpoint for checkpoint in every if which in (str(checkpoint.step), checkpoint.folder.name)]
            problem = f"there is no checkpoint {which!r}. Name last, best"
        if not candidates:
            raise InputError(f"--checkpoint: {problem}, or name a step: {', '.join(str(c.step) for c in every)}.")
        if damage := candidates[0].damage():
            raise InputError(f"{candidates[0].folder} is damaged: {damage}. Name another with --checkpoint.")
        return candidates[0]

    def is_among_best(self, validation: Mapping[str, float]) -> bool:
        """Return whether these validation metrics would rank within `checkpoint.keep_best`."""
        merit, kept = self._merit(validation), self._config.keep_best
        if not kept or merit is None:
            return False
        return sum(other >= merit for other, _ in world.on_main(self.ranked)) < kept

    def save(self, step: int, tensors: dict[str, Tensor], state: dict[str, Any], way_on: str = "") -> None:
        """Write a checkpoint, and then delete those that need no longer be kept.

        A healthy checkpoint is deleted only when there is a newer healthy one.
        """
        draft, final = self.folder / f".step-{step}.partial", self.folder / f"step-{step}"
        failure = f"Cannot write {final}"
        try:
            world.on_main(lambda: draft.mkdir(parents=True))
            files = _file_numbers(tensors)
            _transfer(
                lambda dcp: dcp.save(
                    tensors,
                    storage_writer=dcp.HuggingFaceStorageWriter(str(draft), files, save_distributed=True),
                    process_group=world.group,
                ),
                failure,
            )
            mine = world.on_main(lambda: sorted(draft.iterdir()))[world.rank() :: world.size()]
            digests = world.all_gather({path.name: file_digest(path) for path in mine})
            manifest = {"version": FORMAT_VERSION, "step": step, "state": state}
            manifest["files"] = {name: digest for part in digests for name, digest in part.items()}
            world.on_main(lambda: self._commit(draft, final, manifest))
        except (OSError, RunError) as error:
            if world.rank() == 0:
                shutil.rmtree(draft, ignore_errors=True)
            cause = str(error) if isinstance(error, RunError) else f"{failure}: {error.strerror}."
            way_on = way_on or f"add --resume, {self.restart_point()}"
            raise RunError(f"{cause} Free some disk space, then {way_on}.") from error

    def restart_point(self) -> str:
        """Return a clause that says where `--resume` would start, for use in a message."""
        every = self.all()
        if every:
            return f"which goes on from {every[-1].folder}"
        return "which starts from the first step, since there is no checkpoint"

    def amend(self, step: int, state: dict[str, Any]) -> None:
        """Replace a checkpoint's JSON state, as when its step is validated after it was saved."""
        checkpoint = Checkpoint(self.folder / f"step-{step}", step)
        world.on_main(lambda: _write_manifest(checkpoint.folder, checkpoint.manifest() | {"state": state}))

    def clear_leftovers(self) -> None:
        """Remove the folders of checkpoints that were only partly written or deleted."""
        for path in sorted(self.folder.glob(".step-*")):
            if path.suffix == ".partial":
                log.info(f"Removing {path}, a checkpoint that was never finished.")
            shutil.rmtree(path)

    def _commit(self, draft: Path, final: Path, manifest: dict[str, Any]) -> None:
        _write_manifest(draft, manifest)
        sync_folder(draft)
        os.rename(draft, final)
        sync_folder(self.folder)
        every, count = self.all(), max(self._config.keep_last, 1)
        healthy = [checkpoint for checkpoint in every if checkpoint.is_healthy()]
        kept = every[-count:] + healthy[-count:] + [c for _, c in self.ranked()[: self._config.keep_best]]
        for checkpoint in every:
            if checkpoint not in kept:
                # Renamed first, so that a crash cannot leave half of it under a checkpoint's name.
                shutil.rmtree(checkpoint.folder.rename(self.folder / f".{checkpoint.folder.name}.old"))

    def _merit(self, validation: Mapping[str, float] | None) -> tuple[int, float] | None:
        """Return a sort key for a validation: first by whether the checks found harm, and then by the metric."""
        if validation is None or (value := validation.get(self._config.metric)) is None:
            return None
        harmed = validation.get(HARMED)
        return 0 if harmed is None else -1 if harmed else 1, value * goal_sign(self._config.metric, self._config.goal)


def _set_aside(checkpoint: Checkpoint, reason: str) -> None:
    checkpoint.folder.rename(unused_name(checkpoint.folder.with_name(f"{checkpoint.folder.name}.{reason}")))


def _write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    write_atomically(folder / _MANIFEST, json.dumps(manifest | {"digest": _json_digest(manifest)}, indent=1))


def _json_digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(json.loads(json.dumps(value)), sort_keys=True).encode())


def _file_numbers(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Assign each tensor to a file. It covers all processes' tensors, since pipeline stages hold different ones."""
    parts = world.all_gather({name: tensor.numel() * tensor.element_size() for name, tensor in tensors.items()})
    numbers, total = {}, 0
    for name, size in sorted({name: size for part in parts for name, size in part.items()}.items()):
        numbers[name] = 1 + total // (_FILE_BYTES * world.size())
        total += size
    return numbers


def _transfer(call: Callable[[Any], object], failure: str) -> None:
    import torch.distributed.checkpoint as dcp  # slow to import

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="torch.distributed is (disabled|unavailable)")
            call(dcp)
    except dcp.CheckpointException as error:  # not an Exception
        cause = next(iter(error.failures.values()))[0]
        raise RunError(f"{failure}: {first_line(cause).rstrip('.')}.") from error

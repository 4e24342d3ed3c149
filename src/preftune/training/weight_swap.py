"""Lets a run's one engine stand in for the starting model, and for the model as it is saved."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from preftune.core import world
from preftune.core.errors import RunError
from preftune.core.tensors import to_local
from preftune.models.rounding import Rounding
from preftune.models.saving import trained_as_saved
from preftune.scoring.engine import Engine

Version = Literal["start", "trained"] | Rounding  # the last stands for the trained weights, rounded that way


class WeightSwap:
    """Swaps other weights into the model in place, and keeps the absent ones on disk, so no second model is held.

    Build it while the engine holds the starting weights. Every process makes each call.
    """

    def __init__(self, engine: Engine, folder: Path) -> None:
        self._engine, self._folder = engine, folder
        self._start = _Snapshot(engine, folder)
        self._trained: _Snapshot | None = None
        self._held: Version = "trained"

    @contextmanager
    def holding(self, version: Version) -> Iterator[Engine]:
        """Give the engine with these weights. It keeps them until others are asked for, or `restore` is called."""
        if version != self._held:
            self._trained = self._trained or _Snapshot(self._engine, self._folder)
            was, self._held = self._held, version  # first, so that `restore` mends a swap that fails halfway
            if version == "start":
                self._start.load()
            elif was != "trained":
                self._trained.load()
            if isinstance(version, Rounding):
                self._round(version)
        yield self._engine

    def restore(self) -> None:
        """Put the trained weights back, exactly. It needs no other process, so it can follow a failure."""
        if self._trained is not None:
            if self._held != "trained":
                self._trained.load()
            self._trained.close()
        self._trained, self._held = None, "trained"

    def close(self) -> None:
        """Restore the trained weights, and delete the copy of the starting ones."""
        self.restore()
        self._start.close()

    @torch.no_grad()
    def _round(self, rounding: Rounding) -> None:
        """Round each weight whole, as saving does, since stochastic rounding depends on a value's index."""
        engine = self._engine
        saved = trained_as_saved(engine.whole_weights()[0], rounding)
        for name, weight in engine.trainable().items():
            held = weight.detach()
            if isinstance(held, DTensor) and isinstance(on_device := held.to(engine.device), DTensor):
                whole = saved(name, on_device.full_tensor()).to(engine.device)
                rounded: Tensor = distribute_tensor(whole, held.device_mesh, held.placements, src_data_rank=None)
            else:
                rounded = saved(name, held)
            to_local(held).copy_(to_local(rounded))


class _Snapshot:
    """A copy of this process's trainable weights, in an unnamed temporary file that a kill cannot leave behind."""

    def __init__(self, engine: Engine, folder: Path) -> None:
        self._engine, self._dtypes, failure = engine, list[torch.dtype](), None
        try:
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            for weight in self._weights():
                narrow = weight.to(torch.bfloat16)  # which most starting weights are, even when held in fp32
                stored = narrow if torch.equal(narrow.to(weight.dtype), weight) else weight
                self._dtypes.append(stored.dtype)
                self._file.write(_as_bytes(stored.cpu().contiguous()))
            self._file.flush()
        except OSError as error:
            failure = error.strerror
        if failure := next(filter(None, world.all_gather(failure)), None):
            raise RunError(
                f"Cannot set weights aside in {folder}, to compare them: {failure}. Make room, and add --resume."
            )

    def load(self) -> None:
        self._file.seek(0)
        for weight, dtype in zip(self._weights(), self._dtypes, strict=True):
            stored = torch.empty(weight.shape, dtype=dtype)
            self._file.readinto(_as_bytes(stored))
            weight.copy_(stored)

    def close(self) -> None:
        self._file.close()

    def _weights(self) -> list[Tensor]:
        return [to_local(weight.detach()) for weight in self._engine.trainable().values()]


def _as_bytes(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data

"""The process group's lifetime."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from preftune.core import world
from preftune.core.errors import InputError
from preftune.models.private.torch import set_collective_timeout
from preftune.parallel.mesh import make_mesh
from preftune.parallel.watch import watched

_TIME_TO_JOIN = timedelta(minutes=10)
# One process may tokenise or save for hours while the rest wait. The watch finds failures, not this limit.
_TIME_TO_WAIT = timedelta(days=7)


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Join the other processes under torchrun, unless the caller already has, and end all if one fails."""
    joined = dist.is_available() and dist.is_initialized()
    if (dist.get_world_size() if joined else int(os.environ.get("WORLD_SIZE", 1))) == 1:
        yield
        return
    if device.type not in ("cpu", "cuda"):
        raise InputError(
            f"model.device: several processes cannot work together on {device.type}. "
            "Start one process, or set model.device=cpu."
        )

    if not joined:
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=_TIME_TO_JOIN)
        set_collective_timeout(_TIME_TO_WAIT)
    # A caller's own group may have a short time limit, and NCCL would wait on the GPU.
    own = dist.new_group(backend="gloo", timeout=_TIME_TO_WAIT)

    def leave() -> None:
        dist.destroy_process_group(own)
        if not joined:
            make_mesh.cache_clear()
            dist.destroy_process_group()

    outer, world.group = world.group, own
    try:
        with watched(on_leaving_together=leave):
            yield
    finally:
        world.group = outer

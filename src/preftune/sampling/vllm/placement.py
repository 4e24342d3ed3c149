"""Which process runs which vLLM server, on which GPUs, and with what share of their memory."""

from __future__ import annotations

import os
import socket
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor

from preftune.core import world
from preftune.core.errors import InputError
from preftune.models.device import free_memory
from preftune.sampling.config import VllmConfig
from preftune.scoring.engine import Engine

_MARGIN = 0.08  # of a GPU's memory, for the server's CUDA context and for gaps between the trainer's allocations
_MOST_SHARE = 0.9
_ADAM_BYTES = 8


class Placement(NamedTuple):
    """Where one server runs."""

    rank: int  # of the process that starts it and sends it requests
    gpus: tuple[str, ...]  # as CUDA_VISIBLE_DEVICES names them. Empty on a CPU


def place_servers(settings: VllmConfig, device: torch.device) -> list[Placement]:
    """Return every server's placement. This is a collective: every process must call it.

    On shared GPUs, each process runs the server on its own GPU. The first process runs all servers with GPUs of their
    own, so that it can send them weights over NCCL and sample while the others train.
    """
    size = settings.gpus_per_server
    own_gpu = _visible_name(device.index or 0) if device.type == "cuda" else None
    trainers = world.all_gather((socket.gethostname(), own_gpu))
    if settings.devices:
        taken = [gpu for host, gpu in trainers if host == trainers[0][0]]
        gpus = world.on_main(lambda: [_dedicated_gpu(index, taken, device) for index in settings.devices])
        return [Placement(0, tuple(gpus[start : start + size])) for start in range(0, len(gpus), size)]
    placements = []
    for rank in range(0, len(trainers), size):
        hosts, names = zip(*trainers[rank : rank + size], strict=True)
        if len(hosts) < size or len(set(hosts)) > 1:
            raise InputError(
                f"sample.vllm.args splits the model over {size} GPUs. Start a multiple of {size} processes on each "
                "machine, or set sample.vllm.devices."
            )
        placements.append(Placement(rank, tuple(filter(None, names))))
    return placements


def _visible_gpus() -> list[str] | None:
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return None if named is None else [name.strip() for name in named.split(",") if name.strip()]


def _visible_name(index: int) -> str:
    """Return the name by which another process knows the GPU that is `cuda:index` here."""
    return str(index) if (visible := _visible_gpus()) is None else visible[index]


def _dedicated_gpu(index: int, taken: Sequence[str | None], device: torch.device) -> str:
    visible = _visible_gpus()
    count = torch.cuda.device_count() if device.type == "cuda" else None if visible is None else len(visible)
    if count is not None and index >= count:
        raise InputError(
            f"sample.vllm.devices: there is no GPU {index}; this process sees {count}, numbered from 0. "
            "Name others, or add it to CUDA_VISIBLE_DEVICES."
        )
    if _visible_name(index) in taken:
        raise InputError(
            f"sample.vllm.devices: GPU {index} trains. Name others, or remove the key to share the trainer's GPUs."
        )
    return _visible_name(index)


def resident_bytes(engine: Engine) -> int:
    """Estimate what a trainer holds on its device between steps: weights, gradients and AdamW's state."""
    total = 0
    for weight in engine.scorer.model.parameters():
        count = (weight.to_local() if isinstance(weight, DTensor) else weight).numel()
        trains = weight.requires_grad and engine.spec.trains
        total += count * (weight.element_size() + trains * (weight.element_size() + _ADAM_BYTES))
    return total


def memory_share(device: torch.device, resident: int) -> float:
    """Return the share of a GPU that every trainer leaves between its steps. Every process must call it.

    vLLM sizes its cache once, when the optimiser may have no state yet, so `resident` is what the trainer will hold.
    """
    free_memory()
    free, total = torch.cuda.mem_get_info(device)
    to_come = max(resident - torch.cuda.memory_allocated(device), 0)
    return round(min(_MOST_SHARE, *world.all_gather((free - to_come) / total - _MARGIN)), 3)

"""The device, and its memory."""

from __future__ import annotations

import gc
import os
import sys

import psutil
import torch

from preftune.core.errors import InputError


def choose_device(name: str) -> torch.device:
    """Return the device that `model.device` names, and make it current if it is a CUDA GPU."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    kinds = [kind for kind, available in present.items() if available]
    kind, _, index = (kinds[0] if name == "auto" else name).partition(":")
    if kind not in kinds or not (index == "" or (kind == "cuda" and index.isdigit())):
        raise InputError(f"model.device: there is no {name!r} here. Choose from: auto, {', '.join(kinds)}.")
    if kind != "cuda":
        return torch.device(kind)
    number = int(index or os.environ.get("LOCAL_RANK", "0"))
    if number >= torch.cuda.device_count():
        raise InputError(
            f"model.device: there is no cuda:{number}; this machine has {torch.cuda.device_count()} GPUs. "
            "Name one of them, or start at most one process for each."
        )
    torch.cuda.set_device(number)
    return torch.device("cuda", number)


def has_bf16(device: torch.device) -> bool:
    """Return whether the device is a GPU with native bf16."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def available_memory(device: torch.device) -> float:
    """Return the bytes that this process may use, including what it holds.

    On a CPU, local processes split RAM and swap.
    """
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return (psutil.virtual_memory().total + psutil.swap_memory().total) / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def free_memory() -> None:
    """Collect garbage, and release CUDA's cached memory."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def peak_memory(device: torch.device) -> int | None:
    """Return the peak bytes allocated on a CUDA GPU, or else resident in this process.

    On Windows the latter is None.
    """
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

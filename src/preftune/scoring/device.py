"""The device, the precision and the pack size, where the user leaves them to us."""

from __future__ import annotations

import os
import sys
from typing import Any

import torch

from preftune.core.errors import InputError
from preftune.scoring.packing import Budget

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# Longer packs make a CPU's matrix products no faster, and cost memory.
_CPU_PACK_TOKENS = 768
_GPU_PACK_TOKENS = range(1024, 16385)


def choose_device(name: str) -> torch.device:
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


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Emulated bf16 is several times slower than fp32, so `auto` takes it only where the GPU has it."""
    if precision != "auto":
        return DTYPES[precision]
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float32


def choose_budget(
    pack_tokens: int | str, device: torch.device, config: Any, recompute: bool, reserved: float
) -> Budget:
    """On a GPU, an estimate from free memory less `reserved` bytes. A step that proves it too large shrinks it."""
    if isinstance(pack_tokens, int):
        return Budget(pack_tokens, pack_tokens)
    if device.type != "cuda":
        return Budget(_CPU_PACK_TOKENS, 2 * _CPU_PACK_TOKENS)
    width, layers = getattr(config, "hidden_size", 4096), getattr(config, "num_hidden_layers", 32)
    block_bytes = 32 * width + 10 * (getattr(config, "intermediate_size", None) or 4 * width)
    token_bytes = 2 * block_bytes + 4 * width * layers if recompute else block_bytes * layers
    torch.cuda.empty_cache()  # what the self-check used counts as free
    room = torch.cuda.mem_get_info(device)[0] - reserved
    tokens = min(max(int(0.6 * room / token_bytes), _GPU_PACK_TOKENS[0]), _GPU_PACK_TOKENS[-1])
    return Budget(tokens, tokens)


def peak_memory(device: torch.device) -> int | None:
    """Bytes: allocated on a GPU, else resident in this process. None where the system does not say."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

"""The size of packs, where the user leaves it to us."""

from __future__ import annotations

from typing import Any

import torch

from preftune.scoring.packing import Budget

# Longer packs make a CPU's matrix products no faster, and cost memory.
_CPU_PACK_TOKENS = 768
_GPU_PACK_TOKENS = range(1024, 16385)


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

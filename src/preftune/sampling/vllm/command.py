"""The command line and the environment that start vLLM for a model, and the models that it cannot serve."""

from __future__ import annotations

import json
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from preftune.models.config import LoraConfig
from preftune.models.device import has_bf16
from preftune.models.precision import dtype_name
from preftune.models.source import ModelSource
from preftune.sampling.config import VllmConfig

MODEL_NAME = "policy"
_LORA_RANKS = 8, 16, 32, 64, 128, 256, 320, 512  # the values that --max-lora-rank takes
# With torchrun's variables, vLLM's own process group would wait for the trainer's store. The allocator's are tuned for
# training, and sleep mode cannot work with expandable segments. The client sends no key.
_DROPPED = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE"),
    *("ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "VLLM_API_KEY"),
)


def serve_command(settings: VllmConfig) -> list[str] | None:
    """Return the command that stands for `vllm serve`, or None if its program is not installed."""
    program, *rest = settings.command or ["vllm", "serve"]
    path = shutil.which(os.path.expanduser(program), path=_search_path())
    return None if path is None else [path, *rest]


def obstacle(source: ModelSource, lora: LoraConfig) -> str | None:
    """Return why vLLM cannot sample from this model as it is trained, or None if no reason is known."""
    adapted = source.trains_adapter(lora)
    obstacles = {
        "vLLM does not run on Windows": sys.platform == "win32",
        "images are not sent to a server": source.processor is not None,
        "vLLM would not round the weights as lora.quantize does": lora.quantize,
        "vLLM takes no DoRA adapter (lora.variant)": lora.variant == "dora",
        "vLLM takes no adapter with whole modules (lora.also_train)": lora.also_train,
        "vLLM is not known to read this adapter on stacked experts (lora.experts)": lora.experts,
        f"vLLM takes no lora.rank above {_LORA_RANKS[-1]}": (lora.rank or 0) > _LORA_RANKS[-1],
        "vLLM reads an adapter's base from its files, so pass the model's path": adapted and source.base is None,
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)


def served_dtype(compute: torch.dtype, device: torch.device, adapted: bool) -> torch.dtype:
    """Return the trainer's compute dtype, unless that is fp32 with an adapter. vLLM's LoRA kernels need 16 bits."""
    if not adapted or compute != torch.float32:
        return compute
    return torch.float16 if device.type == "cuda" and not has_bf16(device) else torch.bfloat16


def model_flags(source: ModelSource, dtype: torch.dtype, tokenizer: Path, adapter: Path | None) -> dict[str, Any]:
    """Return the flags that make vLLM sample from the trainer's distribution. `adapter` is a saved one's folder."""
    flags: dict[str, Any] = {
        "--served-model-name": MODEL_NAME,
        "--tokenizer": tokenizer,
        "--dtype": dtype_name(dtype),
        "--logprobs-mode": "processed_logprobs",
        "--generation-config": "vllm",  # the model's own may limit the length, or change the filters
        "--revision": source.base_revision,
        "--trust-remote-code": source.settings.trust_remote_code,
        "--disable-uvicorn-access-log": True,
    }
    if adapter is not None:
        described = json.loads((adapter / "adapter_config.json").read_bytes())
        rank = max([described["r"], *(described.get("rank_pattern") or {}).values()])
        flags |= {"--enable-lora": True, "--max-lora-rank": min((n for n in _LORA_RANKS if n >= rank), default=rank)}
    return flags


def arguments(flags: dict[str, Any], settings: VllmConfig) -> list[str]:
    """Return `flags` as words, followed by the user's, which replace those of the same name."""
    words = []
    for name, value in flags.items():
        if value and name not in settings.flags:
            words += [name] if value is True else [name, str(value)]
    return [*words, *settings.args]


def server_variables(gpus: Sequence[str], index: int) -> dict[str, str]:
    """Return the environment of the server with this index, which sees only `gpus` if there are any."""
    own = {
        name: value
        for name, value in os.environ.items()
        if name not in _DROPPED and not name.startswith("TORCHELASTIC")
    }
    own = {"VLLM_NO_USAGE_STATS": "1"} | own | {"PATH": _search_path(), "PYTHONUNBUFFERED": "1"}
    own |= {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    own |= {"VLLM_HOST_IP": "127.0.0.1"} | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    if gpus:
        own["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    if index:  # each server is rank 0 of its own world, so all would compile into one folder at once
        cache = Path(own.get("XDG_CACHE_HOME", "~/.cache"), "vllm").expanduser()
        own["VLLM_CACHE_ROOT"] = str(Path(own.get("VLLM_CACHE_ROOT", cache), f"server-{index}"))
    return own


def _search_path() -> str:
    """Return PATH behind this Python's own folder, since its environment may not have been activated."""
    return os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])

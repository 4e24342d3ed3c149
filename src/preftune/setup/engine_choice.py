"""Decide `sample.engine`, and describe the run's own vLLM servers where it is `vllm`."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import torch

from preftune.core import world
from preftune.core.errors import InputError
from preftune.models.config import LoraConfig
from preftune.models.device import has_bf16
from preftune.models.precision import Precision
from preftune.models.source import ModelSource
from preftune.sampling.config import VLLM_DEFAULTS, SampleConfig
from preftune.sampling.vllm.command import obstacle, serve_command, served_dtype
from preftune.sampling.vllm.placement import place_servers
from preftune.sampling.vllm.servers import Servers


class EngineChoice(NamedTuple):
    """The engine that samples, and the reason for it, written to follow the word "since"."""

    is_vllm: bool
    reason: str


def choose_engine(settings: SampleConfig, source: ModelSource, lora: LoraConfig, device: torch.device) -> EngineChoice:
    """Return the engine for this model, or refuse a `vllm` that cannot work. Every process must call it."""
    if settings.engine == "builtin":
        return EngineChoice(False, "sample.engine is builtin")
    is_installed = all(world.all_gather(serve_command(settings.vllm) is not None))
    if not is_installed and settings.vllm.command:
        raise InputError(f"sample.vllm.command: there is no program {settings.vllm.command[0]!r}. Give its whole path.")
    adapted, problem = source.trains_adapter(lora), obstacle(source, lora)
    if settings.engine == "vllm":
        if problem:
            raise InputError(f"sample.engine=vllm: {problem}. Change that, or set sample.engine=builtin.")
        if not is_installed:
            raise InputError(
                "sample.engine=vllm: vLLM is not installed. Run `pip install vllm`, or name one in another "
                "environment with sample.vllm.command."
            )
        if adapted and settings.weight_transfer == "nccl":
            raise InputError("sample.weight_transfer: vLLM takes an adapter from its file alone. Remove that key.")
        return EngineChoice(True, "sample.engine is vllm")
    if device.type != "cuda":
        return EngineChoice(False, f"the model is on {device.type}, and sample.engine=auto takes vLLM only on CUDA")
    compute = Precision.of(source.settings, has_bf16=has_bf16(device)).compute
    if not problem and served_dtype(compute, device, adapted) != compute:
        problem = "vLLM takes no adapter in fp32"
    if not problem and not is_installed:
        problem = "vLLM is not installed. For long answers, try `pip install vllm`"
    return EngineChoice(not problem, problem or "it is installed and the model is on CUDA (sample.engine=auto)")


def vllm_servers(
    settings: SampleConfig,
    source: ModelSource,
    lora: LoraConfig,
    device: torch.device,
    tokenizer: Any,
    stops: Collection[int],
    *,
    reason: str,
    served: Path | None,
    log_file: Path | None,
) -> Servers:
    """Return servers that have not started yet. With `served`, they take new weights through that folder."""
    log_file = (log_file or (served or Path("served")).with_name("vllm.log")).expanduser().absolute()
    command = serve_command(settings.vllm)
    assert command is not None
    return Servers(
        settings=settings if settings.engine == "vllm" else settings.with_values(**VLLM_DEFAULTS),
        command=command,
        placements=place_servers(settings.vllm, device),
        rank=world.rank(),
        source=source,
        tokenizer=tokenizer,
        stops=stops,
        device=device,
        adapted=source.trains_adapter(lora),
        takes_weights=served is not None or source.has_adapter or source.base is None,
        folder=served.expanduser().absolute() if served else log_file.with_suffix(".served"),
        log_file=log_file,
        reason=reason,
    )

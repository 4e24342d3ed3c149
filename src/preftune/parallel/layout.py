"""Which layouts can work, judged before any weight loads."""

from __future__ import annotations

from typing import TYPE_CHECKING

from preftune.errors import InputError
from preftune.parallel.config import ParallelConfig

if TYPE_CHECKING:
    from preftune.scoring.config import LoraConfig
    from preftune.scoring.source import ModelSource


def check_layout(config: ParallelConfig, source: ModelSource, lora: LoraConfig, processes: int) -> None:
    needed = config.replicate * (config.shard or 1) * config.tensor * config.context * config.pipeline
    if processes % needed:
        raise InputError(f"parallel: this layout needs {needed} processes: start it with torchrun.")

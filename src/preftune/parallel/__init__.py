"""Many processes: the mesh, and one file for each way of splitting a model. Importing this loads no torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from preftune.parallel.config import ParallelConfig
from preftune.parallel.job import processes
from preftune.parallel.layout import Layout, check_layout

if TYPE_CHECKING:
    from preftune.scoring.engine import Blueprint, Engine

__all__ = ["ParallelConfig", "build_engine", "check_layout", "processes"]


def build_engine(blueprint: Blueprint, config: ParallelConfig) -> Engine:
    """The engine for this job's processes. All of them call this together."""
    from preftune.core import world
    from preftune.scoring import engine

    check_layout(config, blueprint.source, blueprint.lora, world.size())
    if world.size() == 1:
        return engine.build_engine(blueprint)

    from preftune.parallel.build import build_parallel_engine

    return build_parallel_engine(blueprint, Layout.of(config, world.size()))

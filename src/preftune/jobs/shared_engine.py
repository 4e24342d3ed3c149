"""The one engine with which a job samples, and on which each of its runs builds a Trainer."""

from __future__ import annotations

from preftune.models.device import free_memory
from preftune.parallel.build import build_engine
from preftune.parallel.config import ParallelConfig
from preftune.scoring.engine import Engine, EngineSpec


class SharedEngine:
    """Keeps one model in memory, and loads again only where that does not hold the weights that are wanted."""

    def __init__(self, parallel: ParallelConfig) -> None:
        self._parallel = parallel
        self._engine: Engine | None = None
        self.fingerprint = ""  # of the engine's weights. Whoever trains them sets it anew

    def get(self, spec: EngineSpec) -> Engine:
        """Return the engine with the weights of `spec`, and that spec's plan."""
        wanted = spec.source.fingerprint, _loaded_as(spec)
        if not self._engine or (self.fingerprint, _loaded_as(self._engine.spec)) != wanted:
            self.release()
            self._engine, self.fingerprint = build_engine(spec, self._parallel), spec.source.fingerprint
        self._engine.follow_plan(spec)
        return self._engine

    def release(self) -> None:
        """Free the model's memory."""
        if self._engine is not None:
            self._engine.release()
            self._engine = None
            free_memory()


def _loaded_as(spec: EngineSpec) -> object:
    return spec.precision, spec.source.settings.compile, spec.source.settings.recompute

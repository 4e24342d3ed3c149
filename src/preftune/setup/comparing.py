"""From a config to what `compare` takes: its settings, and each model as a subject."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self, TypeVar

from preftune.config import Config
from preftune.core.paths import cache_root
from preftune.evaluation.held_out import HeldOut
from preftune.evaluation.settings import Sampling, Settings
from preftune.objectives.traits import Traits
from preftune.sampling.config import as_list
from preftune.sampling.sampler import Weights
from preftune.scoring.engine import Engine, EngineSpec
from preftune.setup.policy import loaded_engine
from preftune.setup.sampling import continues
from preftune.training import rehearsal
from preftune.training.config import REHEARSAL, MixConfig

T = TypeVar("T")
_NO_PROMPTS_TOKENS = 64


def comparison_settings(config: Config, held_out: HeldOut | None, traits: Traits, online: bool) -> Settings:
    """Return the settings of a run's own comparison, which `eval` repeats. `online` is whether it had a judge."""
    asked, own = config.eval, config.sample
    usual_tokens = own.max_tokens if online else held_out.answer_tokens if held_out else _NO_PROMPTS_TOKENS
    usual_temperature = own.temperature if online else 1.0
    # Without training's top_p and min_p, so that runs which differ in those can be compared.
    sampling = Sampling(
        max_tokens=asked.sample_tokens or usual_tokens,
        temperature=usual_temperature if asked.temperature is None else asked.temperature,
        seed=asked.holdout_seed(config.train),
        stop=tuple(as_list(own.stop)),
        is_fixed=asked.sample_tokens is not None,
        continues=continues(held_out.corpus if held_out else None),
        plays=True,
    )
    return Settings(sampling, traits, config.optim.lr, rehearsal_weight=_rehearsal_weight(config))


def job_settings(config: Config, is_text: bool, traits: Traits, lr: float | None) -> Settings:
    """Return the settings of a job's comparison, in which held-out prompts are answered as all others are."""
    own = config.sample
    keys = own.model_dump(include={"max_tokens", "temperature", "seed", "top_p", "min_p"})
    sampling = Sampling(**keys, stop=tuple(as_list(own.stop)), continues=is_text)
    return Settings(sampling, traits, lr, "sample.max_tokens", _rehearsal_weight(config))


def _rehearsal_weight(config: Config) -> float | None:
    return (config.mix.get(REHEARSAL, MixConfig()).weight or rehearsal.WEIGHT) if config.train.rehearse else None


def answer_cache(config: Config) -> Path | None:
    """Return the folder in which the starting model's answers to the checks are cached, or None."""
    return cache_root() / "checks" if config.reference.cache else None


class OneAtATime:
    """Keeps one model open, as an engine or a server, and closes it before it opens another."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._key: Hashable = None
        self._opened: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def get(self, key: Hashable, opener: Callable[[], AbstractContextManager[T]]) -> T:
        """Return the model for `key`. If another is open, close that and call `opener`."""
        if key != self._key:
            self.close()
            self._opened, self._key = self._stack.enter_context(opener()), key
        return self._opened

    def close(self) -> None:
        """Close the model that is open."""
        self._key = self._opened = None
        self._stack.close()

    def weights(self, version: Any, spec: EngineSpec) -> Weights:
        """Return weights that load from `spec` when they are needed."""

        @contextmanager
        def engine() -> Iterator[Engine]:
            yield self.get(version, lambda: loaded_engine(spec))

        return Weights(version, engine)

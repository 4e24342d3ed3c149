"""The two sides of `preftune eval`, where they are loaded in this process, one at a time."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from preftune.config import Config
from preftune.core.console import log
from preftune.evaluation.subject import StartCache, Subject
from preftune.models.config import LoraConfig
from preftune.models.source import ModelSource
from preftune.sampling.journal import Journal
from preftune.sampling.sampler import Sampler
from preftune.scoring.cache import cache_folder
from preftune.setup.comparing import OneAtATime, answer_cache
from preftune.setup.policy import engine_spec


@contextmanager
def local_subjects(
    asked: Config, config: Config, start: ModelSource, policy: ModelSource, sampler: Sampler, journal: Journal
) -> Iterator[tuple[Subject, Subject]]:
    """Yield the starting and the tuned model as the sides of a comparison."""
    # Both are held as the tuned one is, so that equal weights would score alike.
    frozen = policy.has_adapter or all(engine_spec(config, one).stored_as_computed for one in (policy, start))
    first, second = (
        replace(engine_spec(config, one), lora=LoraConfig(quantize=config.lora.quantize), frozen_base=frozen)
        for one in (start, policy)
    )
    cache = StartCache(start.fingerprint, first, answer_cache(config), cache_for(asked, config))
    with OneAtATime() as memory:
        yield (
            Subject(lambda: sampler, memory.weights((start.fingerprint, 0), first), journal, cache, memory.close),
            Subject(
                lambda: sampler, memory.weights((policy.fingerprint, "tuned"), second), journal, None, memory.close
            ),
        )


def cache_for(asked: Config, config: Config) -> Path | None:
    """Return the folder of cached scores. A run from another machine does not get to make folders on this one."""
    cache = config.reference.cache
    # os.path, since pathlib raises for the home of a user who is unknown here.
    if isinstance(cache, str) and cache != asked.reference.cache and not os.path.isdir(os.path.expanduser(cache)):
        log.info(f"The run's reference.cache, {cache}, is not here, so the usual cache is used.")
        cache = True
    return cache_folder(cache)

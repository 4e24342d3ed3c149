"""Two saved models compared in one process. Only one is in memory at a time."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch

from preftune.core.console import log
from preftune.core.types import Example, Needs
from preftune.evaluation.held_out import HeldOut, TokenLogps
from preftune.evaluation.samples import Sample, Samples
from preftune.scoring.engine import Blueprint, Engine, build_engine
from preftune.scoring.readout import Readout
from preftune.scoring.reference import PrecomputedReference


def measure(
    policy: Blueprint, reference: Blueprint, held_out: HeldOut, cache: Path | None
) -> tuple[TokenLogps, TokenLogps, Samples | None]:
    """The reference's scores, the policy's, and their samples."""
    before, first_samples, first_logps = _ask_reference(reference, held_out, cache)
    free_memory()
    after, samples = _ask_policy(policy, held_out, first_samples, first_logps)
    return before, after, samples


def _ask_reference(
    blueprint: Blueprint, held_out: HeldOut, cache: Path | None
) -> tuple[TokenLogps, list[Sample], list[float]]:
    fingerprint = blueprint.source.fingerprint
    with _loaded(blueprint) as engine, closing(PrecomputedReference(engine, Needs(), fingerprint, cache)) as known:

        def score(batch: list[Example]) -> list[Readout]:
            known.fill(engine, batch)
            return known.score(batch)

        logps = held_out.token_logps(lambda batch: score(list(batch)), "reference")
        if not held_out.prompts:
            return logps, [], []
        log.info(f"Sampling the reference's answers to {len(held_out.prompts)} prompts (eval.samples).")
        samples = held_out.sample(engine)
        return logps, samples, held_out.sample_logps(partial(engine.score, needs=Needs()), samples)


def _ask_policy(
    blueprint: Blueprint, held_out: HeldOut, first_samples: list[Sample], first_logps: list[float]
) -> tuple[TokenLogps, Samples | None]:
    with _loaded(blueprint) as engine:
        score = partial(engine.score, needs=Needs())
        logps = held_out.token_logps(score, "model")
        if not first_samples:
            return logps, None
        log.info("Sampling the model's answers.")
        ratios = np.subtract(first_logps, held_out.sample_logps(score, first_samples))
        return logps, Samples(first_samples, held_out.sample(engine), ratios.tolist())


@contextmanager
def _loaded(blueprint: Blueprint) -> Iterator[Engine]:
    engine = build_engine(blueprint)
    try:
        yield engine
    finally:
        engine.release()


def free_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()

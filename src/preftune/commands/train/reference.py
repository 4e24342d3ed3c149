"""The reference that a run's settings ask for, with its scores precomputed where they can be."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import chain

from preftune.commands.train.inputs import Inputs
from preftune.core.console import log, progress
from preftune.core.types import Example
from preftune.parallel.build import build_engine
from preftune.scoring.cache import cache_folder
from preftune.scoring.engine import Engine
from preftune.scoring.memory import within_memory
from preftune.scoring.reference import DataReference, LiveReference, PrecomputedReference, Reference
from preftune.training.stopping import Interruption

_SYNC_ALPHA = 0.6


def build_reference(
    inputs: Inputs, policy: Engine, fingerprints: dict[str, str], interruption: Interruption
) -> Reference | None:
    """The policy must still hold its starting weights, also in a resumed run."""
    settings, needs = inputs.config.reference, inputs.objective.needs
    if not needs.reference:
        return None
    if settings.mode == "data":
        return DataReference()
    engine = policy if inputs.reference is None else build_engine(inputs.reference, inputs.config.parallel)
    if settings.mode == "live":
        every, alpha = settings.sync_every, settings.sync_alpha or _SYNC_ALPHA
        return LiveReference(engine, needs, is_policy=engine is policy, sync_every=every, sync_alpha=alpha)

    fingerprint = fingerprints["reference"] or fingerprints["model"]
    reference = PrecomputedReference(engine, needs, fingerprint, cache_folder(settings.cache))
    held_out = [batches for batches in (inputs.validation, inputs.test) if batches]
    # From step 1 even on resuming: scores depend, by round-off, on the batch in which they are first computed.
    batches = chain(map(inputs.batches.batch, range(1, inputs.batches.steps + 1)), *held_out)
    total, computed = inputs.batches.steps + sum(map(len, held_out)), 0
    try:
        with progress("reference", total) as advance:
            for batch in batches:
                interruption.check()
                parts = _with_probes(inputs, batch)
                computed += max(within_memory(engine, part, partial(reference.fill, engine, part)) for part in parts)
                advance()
    except BaseException:
        reference.close()
        raise
    finally:
        if engine is not policy:
            engine.release()  # its hooks would keep its weights alive
    log.info(f"Reference log-probabilities: {computed:,} batches computed, {total - computed:,} read from the cache.")
    return reference


def _with_probes(inputs: Inputs, batch: list[Example]) -> Iterator[list[Example]]:
    yield batch
    if probes := inputs.objective.probes(batch, inputs.batches.corpus.max_tokens):
        yield probes

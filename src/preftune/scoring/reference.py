"""The reference: precomputed, live, or supplied with the data."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor

from preftune.core import world
from preftune.core.errors import RunError
from preftune.core.types import Example, Needs
from preftune.models.precision import autocast
from preftune.scoring.cache import ScoreCache, content_key
from preftune.scoring.engine import Engine
from preftune.scoring.output import ScorerOutput


class Reference(ABC):
    engine: Engine | None = None  # the one that `score` runs, if any

    @abstractmethod
    def score(self, batch: Sequence[Example]) -> list[ScorerOutput]:
        """Each example's output, on the CPU and on every process."""

    def after_step(self, step: int) -> None:  # noqa: B027 (only a moving reference changes)
        """The policy has had `step` updates."""

    def weights(self) -> dict[str, Tensor]:
        """What a checkpoint must hold, because the starting model does not give it."""
        return {}

    def close(self) -> None:  # noqa: B027 (one from the data holds nothing)
        """Let go of any files, and of a model of its own."""


class DataReference(Reference):
    def score(self, batch: Sequence[Example]) -> list[ScorerOutput]:
        sums = ([answer.ref_logp for answer in example.answers] for example in batch)
        return [ScorerOutput(logps=torch.tensor(values, dtype=torch.float32)) for values in sums]


class LiveReference(Reference):
    """Another model, or else a copy of the policy's trainable weights that is swapped in for each pass.

    The copy is sharded as the policy is and runs through its compiled blocks. Under LoRA it is the adapter alone.
    """

    engine: Engine

    def __init__(
        self,
        engine: Engine,
        needs: Needs,
        *,
        is_policy: bool,
        sync_every: int | None = None,
        sync_alpha: float = 0.6,
    ) -> None:
        self.engine, self._needs = engine, Needs(logits=needs.logits, filters=needs.filters)
        self._sync_every, self._sync_alpha, self._is_policy = sync_every, sync_alpha, is_policy
        trainable = engine.trainable() if is_policy else {}
        self._frozen = {name: weight.detach().clone() for name, weight in trainable.items()}

    def score(self, batch: Sequence[Example]) -> list[ScorerOutput]:
        with self._swapped_in() if self._frozen else nullcontext():
            return self.engine.score(batch, self._needs)

    @torch.no_grad()
    def after_step(self, step: int) -> None:
        if self._sync_every and step % self._sync_every == 0:
            for name, weight in self.engine.trainable().items():
                self._frozen[name].lerp_(weight, self._sync_alpha)

    def weights(self) -> dict[str, Tensor]:
        return self._frozen if self._sync_every else {}

    def close(self) -> None:
        if not self._is_policy:
            self.engine.release()

    @contextmanager
    def _swapped_in(self) -> Iterator[None]:
        pairs = [(weight, self._frozen[name]) for name, weight in self.engine.trainable().items()]
        swapped = 0
        try:
            for pair in pairs:
                _swap(*pair)
                swapped += 1
            yield
        finally:
            for pair in pairs[:swapped]:
                _swap(*pair)


@torch.no_grad()
def _swap(first: Tensor, second: Tensor) -> None:
    held = first.detach().clone()
    first.copy_(second)
    second.copy_(held)


class PrecomputedReference(Reference):
    """Scored before training. For logit rows it keeps each prompt's last state and the starting head."""

    def __init__(self, engine: Engine, needs: Needs, fingerprint: str, folder: Path | None) -> None:
        spec = engine.spec
        # A frozen base is held in the compute precision, which rounds otherwise than fp32 under autocast.
        held = sorted({str(weight.dtype) for weight in engine.scorer.parameters()})
        separable = engine.scorer.path != "forward"
        parts: tuple[object, ...] = (
            fingerprint,
            spec.precision.compute,
            spec.lora.quantize,
            spec.device.type,
            held,
            separable,
        )
        if engine.blocks.activations is not None:
            parts += (engine.blocks.activations,)
        if engine.scorer.rope:  # earlier releases cached scores that depended on the pack
            parts += ("rope by sequence",)
        model_key = xxhash.xxh3_128_hexdigest(repr(parts).encode())
        self._cache = world.on_main(lambda: ScoreCache(folder, model_key), share=False)
        self._needs, self._device = Needs(logits=needs.logits), engine.device
        self._head = engine.frozen_head() if needs.logits else None
        self._dtype = spec.precision.compute

    def fill(self, engine: Engine, batch: Sequence[Example]) -> bool:
        """Score what the cache lacks of the batch, and say whether there was any.

        Called with the batches of training, it packs as training will, so the first rewards are exactly 0.
        """
        known = self._fetch(batch)
        lacking = []
        for example in batch:
            answers = tuple(a for a in example.answers if content_key(example.prompt, a) not in known)
            if self._head is not None and content_key(example.prompt, None) not in known:
                answers = example.answers
            if answers:
                lacking.append(replace(example, answers=answers))
        if not lacking:
            return False
        values = {}
        for example, output in zip(lacking, engine.score(lacking, self._needs), strict=True):
            assert output.token_logps is not None
            parts = output.token_logps.split([answer.length for answer in example.answers])
            for answer, part in zip(example.answers, parts, strict=True):
                values[content_key(example.prompt, answer)] = part.numpy()
            if output.prompt_states is not None:
                values[content_key(example.prompt, None)] = output.prompt_states[0].float().numpy()
        world.on_main(lambda: self._cache.put(values))
        return True

    @torch.no_grad()
    def score(self, batch: Sequence[Example]) -> list[ScorerOutput]:
        known = self._fetch(batch)
        if not known.keys() >= set(self._keys(batch)):
            raise RunError("The reference cache was damaged while in use. Add --resume, which rebuilds it.")
        outputs = [
            ScorerOutput(torch.from_numpy(np.concatenate([known[content_key(e.prompt, a)] for a in e.answers])))
            for e in batch
        ]
        if self._head is None:
            return outputs
        states = torch.from_numpy(np.stack([known[content_key(example.prompt, None)] for example in batch]))
        with autocast(self._device, self._dtype):
            rows = self._head(states.to(self._device)).cpu().split(1)
        return [output._replace(logits=row) for output, row in zip(outputs, rows, strict=True)]

    def close(self) -> None:
        if self._cache is not None:
            self._cache.close()

    def _fetch(self, batch: Sequence[Example]) -> dict[bytes, np.ndarray]:
        return world.on_main(lambda: self._cache.get(self._keys(batch)))

    def _keys(self, batch: Sequence[Example]) -> Iterable[bytes]:
        for example in batch:
            yield from (content_key(example.prompt, answer) for answer in example.answers)
            if self._head is not None:
                yield content_key(example.prompt, None)

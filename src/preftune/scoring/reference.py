"""The reference: precomputed, live, or supplied with the data."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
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
from preftune.scoring.output import ScorerOutput, token_count

SYNC_ALPHA = 0.6  # the default of `reference.sync_alpha`


class Reference(ABC):
    """A source of the reference model's scores."""

    engine: Engine | None = None  # the one that `score` runs, if any

    @abstractmethod
    def score(self, batch: Sequence[Example]) -> list[ScorerOutput]:
        """Return each example's output, on the CPU and on every process."""

    def after_step(self, step: int) -> None:  # noqa: B027 (only a moving reference changes)
        """Tell the reference that the policy has had `step` updates. Only a moving reference acts on that."""

    def weights(self) -> dict[str, Tensor]:
        """Return the reference's weights that a checkpoint must save, because the starting model lacks them."""
        return {}


class DataReference(Reference):
    """Reads the reference's log-probabilities from the data."""

    def score(self, batch: Sequence[Example]) -> list[ScorerOutput]:
        """Return each answer's `ref_logp`."""
        sums = ([answer.ref_logp for answer in example.answers] for example in batch)
        return [ScorerOutput(logps=torch.tensor(values, dtype=torch.float32)) for values in sums]


class LiveReference(Reference):
    """Scores each batch when it is needed, with another model or with a frozen copy of the policy's weights.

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
        sync_alpha: float = SYNC_ALPHA,
    ) -> None:
        self.engine, self._needs = engine, _of_reference(needs)
        self._sync_every, self._sync_alpha = sync_every, sync_alpha
        trainable = engine.trainable() if is_policy else {}
        self._frozen = {name: weight.detach().clone() for name, weight in trainable.items()}

    def score(self, batch: Sequence[Example]) -> list[ScorerOutput]:
        """Run the batch through the reference's weights."""
        with self.holding() as engine:
            return engine.score(batch, self._needs)

    def reading(self, needs: Needs) -> LiveReference:
        """Return a reference on the same weights that reads other values. It takes no more memory."""
        other = copy.copy(self)
        other._needs = _of_reference(needs)
        return other

    @torch.no_grad()
    def after_step(self, step: int) -> None:
        """Move the frozen weights towards the policy's, if that is due at this step."""
        if self._sync_every and step % self._sync_every == 0:
            for name, weight in self.engine.trainable().items():
                self._frozen[name].lerp_(weight, self._sync_alpha)

    def weights(self) -> dict[str, Tensor]:
        """Return the frozen weights if they move, and else nothing."""
        return self._frozen if self._sync_every else {}

    @contextmanager
    def holding(self) -> Iterator[Engine]:
        """Give the engine with the reference's weights in it."""
        pairs = [(weight, self._frozen[name]) for name, weight in self.engine.trainable().items() if self._frozen]
        swapped = 0
        try:
            for pair in pairs:
                _swap(*pair)
                swapped += 1
            yield self.engine
        finally:
            for pair in pairs[:swapped]:
                _swap(*pair)


def _of_reference(needs: Needs) -> Needs:
    return Needs(logits=needs.logits, filters=needs.filters, states=needs.states)


@torch.no_grad()
def _swap(first: Tensor, second: Tensor) -> None:
    held = first.detach().clone()
    first.copy_(second)
    second.copy_(held)


class PrecomputedReference(Reference):
    """Scores the data once before training, and then reads the scores from a cache.

    If whole rows of logits are needed, it keeps each prompt's last state and the starting head.

    With `needs.states`, it keeps each scored token's state in place of its log-probability.
    """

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
        # The cache holds 32-bit words. Two 16-bit entries of a state share one, which halves the file.
        is_even = getattr(spec.source.config.get_text_config(), "hidden_size", 1) % 2 == 0
        self._stored = spec.precision.compute if needs.states and is_even else torch.float32
        if needs.states:
            parts += ("states",) if self._stored == torch.float32 else ("states in 16 bits",)
        model_key = xxhash.xxh3_128_hexdigest(repr(parts).encode())
        self._cache = world.on_main(lambda: ScoreCache(folder, model_key), share=False)
        self._needs, self._device = Needs(logits=needs.logits, states=needs.states), engine.device
        self._head = engine.frozen_head().logits if needs.logits else None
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
            by_token = output.token_states if self._needs.states else output.token_logps
            assert by_token is not None
            words = by_token.to(self._stored).contiguous().view(torch.float32)
            parts = words.split([answer.length for answer in example.answers])
            for answer, part in zip(example.answers, parts, strict=True):
                values[content_key(example.prompt, answer)] = part.numpy()
            if output.prompt_states is not None:
                values[content_key(example.prompt, None)] = output.prompt_states[0].float().numpy()
        world.on_main(lambda: self._cache.put(values))
        return True

    @torch.no_grad()
    def score(self, batch: Sequence[Example]) -> list[ScorerOutput]:
        """Read the batch's scores from the cache, which `fill` must have been called on."""
        known = self._fetch(batch)
        if not known.keys() >= set(self._keys(batch)):
            raise RunError("The reference cache was damaged while in use. Add --resume, which rebuilds it.")
        values = [torch.from_numpy(np.concatenate([known[content_key(e.prompt, a)] for a in e.answers])) for e in batch]
        if self._needs.states:
            rows_of = (own.view(token_count(example), -1) for example, own in zip(batch, values, strict=True))
            return [ScorerOutput(token_states=own.view(self._stored).to(self._dtype)) for own in rows_of]
        outputs = list(map(ScorerOutput, values))
        if self._head is None:
            return outputs
        states = torch.from_numpy(np.stack([known[content_key(example.prompt, None)] for example in batch]))
        with autocast(self._device, self._dtype):
            rows = self._head(states.to(self._device)).cpu().split(1)
        return [output._replace(logits=row) for output, row in zip(outputs, rows, strict=True)]

    def close(self) -> None:
        """Close the cache."""
        if self._cache is not None:
            self._cache.close()

    def _fetch(self, batch: Sequence[Example]) -> dict[bytes, np.ndarray]:
        return world.on_main(lambda: self._cache.get(self._keys(batch)))

    def _keys(self, batch: Sequence[Example]) -> Iterable[bytes]:
        for example in batch:
            yield from (content_key(example.prompt, answer) for answer in example.answers)
            if self._head is not None:
                yield content_key(example.prompt, None)

"""Decoding through the model's own forward, for hybrids and for models that cannot share prefixes."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from preftune.core.images import model_ids
from preftune.core.types import Example
from preftune.models.architecture import dimensions
from preftune.sampling.decoding import MOST_ROWS, Decoder, DecoderRow
from preftune.sampling.decoding.cache import cache_budget
from preftune.scoring.engine import Engine

_MOST_ROWS, _MOST_CACHED_TOKENS = 32, 32768  # where the free memory is not known
_MOST_PROMPT_TOKENS = 32768  # in the one pass that computes all prompts
_CACHE_NAMES = "cache", "past_key_values", "cache_params"


def keeps_a_cache(model: Any) -> bool:
    """Return whether the model's forward takes a key-value cache and an attention mask."""
    accepted = inspect.signature(model.forward).parameters.keys()
    return bool(accepted & {*_CACHE_NAMES}) and "attention_mask" in accepted and hasattr(model, "generate")


class _Batched(Decoder):
    """A decoder for one padded batch. Rows may leave at any step, and new ones join only when all have left."""

    def __init__(self, model: Any, engine: Engine) -> None:
        super().__init__()
        self._model, self._device, self._images = model, engine.device, engine.scorer.images
        self._most_rows, self._most_tokens = _MOST_ROWS, _MOST_CACHED_TOKENS
        if self._device.type == "cuda":
            # Every layer counts as attention. In a hybrid, that leaves most of the budget to the recurrent states.
            size = dimensions(engine.spec.source.config)
            for_a_token = 2 * size.layers * size.key_width * engine.scorer.dtype.itemsize
            self._most_rows = MOST_ROWS["cuda"]
            self._most_tokens = max(cache_budget(engine) // for_a_token, _MOST_CACHED_TOKENS)

    def _shown(self, prompts: Sequence[Example], ids: Tensor) -> dict[str, Any]:
        images = [image for example in prompts for image in example.images]
        return self._images.plain_inputs(images, ids) if self._images and images else {}

    def can_admit(self, groups: Sequence[Sequence[DecoderRow]], most_tokens: int) -> bool:
        longest = max(len(group[0].prompt.prompt) for group in groups)
        if self.rows or len(groups) * longest > _MOST_PROMPT_TOKENS:
            return False
        return sum(map(len, groups)) <= min(self._most_rows, self._most_tokens // (longest + most_tokens))


class CachedDecoder(_Batched):
    """Decodes with transformers' own cache. Each prompt is computed once, and its cache is copied for its answers."""

    rewinds = False  # a recurrent state cannot go back

    def __init__(self, model: Any, engine: Engine) -> None:
        super().__init__(model, engine)
        self._accepted = inspect.signature(model.forward).parameters.keys()
        self._cache: Any = None
        self._mask = self._offsets = torch.empty(0)  # the offsets are of positions from depths, after images

    def admit(self, groups: Sequence[Sequence[DecoderRow]]) -> Tensor:
        """Compute the prompts, padded on the left, and return the logits that follow each."""
        prompts = [model_ids(group[0].prompt).tolist() for group in groups]
        width = max(map(len, prompts))
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        self._cache, self._mask = None, torch.tensor(mask, device=self._device)
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=self._device)
        examples, depths = [group[0].prompt for group in groups], (self._mask.cumsum(1) - 1).clamp(min=0)
        positions = depths.repeat(4, 1, 1)  # the depths, and then an image's three axes
        for row, example in enumerate(examples):
            if self._images and (own := self._images.positions(example)) is not None:
                positions[1:, row, -own.shape[1] :] = own.to(self._device)
        self._offsets = positions[1:].amax((0, 2)) - depths[:, -1]
        logits = self._feed(ids, depths if (positions == depths).all() else positions, **self._shown(examples, ids))
        self.rows = [row for group in groups for row in group]
        self._select([number for number, group in enumerate(groups) for _ in group])
        return logits

    def step(self) -> Tensor:
        """Feed each row's last token, and return the logits that follow."""
        self._mask = F.pad(self._mask, (0, 1), value=1)
        ids = torch.tensor([row.tokens[-1:] for row in self.rows], device=self._device)
        return self._feed(ids, (self._mask.sum(1) - 1 + self._offsets)[:, None])

    def clear(self) -> None:
        """Remove all rows, and free the cache."""
        self.rows, self._cache = [], None

    def drop(self, rows: Sequence[DecoderRow]) -> None:
        """Remove these rows, with their part of the cache."""
        if rows and (kept := [index for index, row in enumerate(self.rows) if row not in rows]):
            self._select(kept)
        super().drop(rows)

    def _select(self, positions: list[int]) -> None:
        index = torch.tensor(positions, device=self._device)
        self._cache.reorder_cache(index)
        self._mask, self._offsets = self._mask[index], self._offsets[index]

    def _feed(self, ids: Tensor, positions: Tensor, **shown: Any) -> Tensor:
        name = next(name for name in _CACHE_NAMES if name in self._accepted)
        inputs = {name: self._cache, "position_ids": positions, "logits_to_keep": 1}
        inputs = {key: value for key, value in inputs.items() if key in self._accepted}
        output = self._model(ids, attention_mask=self._mask, use_cache=True, **inputs, **shown)
        self._cache = next(output[key] for key in _CACHE_NAMES if key in output)
        return output["logits"][:, -1]


class UncachedDecoder(_Batched):
    """Decodes a model that has no cache, by running each whole sequence again for every token."""

    def admit(self, groups: Sequence[Sequence[DecoderRow]]) -> Tensor:
        """Add the rows, and return the logits that follow each group's prompt."""
        self.rows = [row for group in groups for row in group]
        return torch.stack([self._last_logits(group[0]) for group in groups])

    def step(self) -> Tensor:
        """Run each row's whole sequence, and return the logits that follow it."""
        return torch.stack([self._last_logits(row) for row in self.rows])

    def _last_logits(self, row: DecoderRow) -> Tensor:
        ids = torch.tensor([model_ids(row.prompt).tolist() + row.tokens], device=self._device)
        output = self._model(ids, **self._shown([row.prompt], ids))
        logits = output if isinstance(output, Tensor) else output["logits"] if isinstance(output, dict) else output[0]
        return logits[0, -1].clone()

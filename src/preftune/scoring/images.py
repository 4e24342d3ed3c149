"""A pack's images as the model's inputs. In a tree each passes through the tower once, whatever follows it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from preftune.core.images import model_ids, open_image
from preftune.core.types import Example, PromptImage, common_prefix
from preftune.models import architecture
from preftune.models.processor import TOKEN_TYPES, ImageProcessor
from preftune.scoring.features import FeatureCache
from preftune.scoring.kernels.attention.two_way import attend_both_ways
from preftune.scoring.pack import Pack, fed_sequences

_DECODING_THREADS = 4
_GRID = "image_grid_thw"


class ImageFeed:
    """Decodes and encodes a pack's images, and turns them into inputs of the model."""

    def __init__(self, model: Any, processor: ImageProcessor) -> None:
        self.processor, self._model = processor, model
        self.two_way = architecture.two_way_layers(architecture.unwrapped(model).config)
        self._frozen = not any(w.requires_grad for tower in architecture.towers(model) for w in tower.parameters())
        self._cache, self._pool = FeatureCache(), ThreadPoolExecutor(_DECODING_THREADS)
        self._grids: dict[int, Tensor] = {}  # of a model with three axes of positions
        self._form: tuple[type, bool] | None = None  # the tower's kind of output, and whether it holds a list

    @property
    def _decoder(self) -> Any:
        return architecture.decoder(self._model)

    def decode_ahead(self, pack: Pack) -> None:
        """Start decoding the pack's images in threads. The pack holds the pixels, so they are freed with it."""
        images = [image for image, _ in pack.images]
        if pack.tree is None:
            pack.pixels = {0: self._pool.submit(self._tensors, images)}
        else:
            lacking = {image.key: image for image in images if image.key not in self._cache}
            pack.pixels = {key: self._pool.submit(self._tensors, [image]) for key, image in lacking.items()}

    def _tensors(self, images: Sequence[PromptImage], ahead: Future[dict[str, Any]] | None = None) -> dict[str, Any]:
        return ahead.result() if ahead else self.processor.tensors([open_image(image) for image in images])

    def plain_inputs(
        self, images: Sequence[PromptImage], tokens: Tensor, ahead: Future[dict[str, Any]] | None = None
    ) -> dict[str, Any]:
        """Return the image inputs of the model's own forward, for rows that hold the images in this order."""
        inputs = {key: value.to(tokens.device) for key, value in self._tensors(images, ahead).items()}
        return inputs | {key: (tokens == self.processor.token).long() for key in TOKEN_TYPES if key in inputs}

    def tree_inputs(self, pack: Pack) -> dict[str, Any]:
        """Return the image inputs of the decoder, for a pack that is a tree."""
        distinct = {image.key: image for image, _ in pack.images}
        encoded = {key: self._features(one, pack.pixels.get(key), pack.tokens.device) for key, one in distinct.items()}
        assert self._form is not None
        (kind, is_list), ordered = self._form, [encoded[image.key] for image, _ in pack.images]
        first, *deeper = ([features[level] for features in ordered] for level in range(len(ordered[0])))
        output = kind(pooler_output=first if is_list else torch.cat(first))
        if deeper:
            output.deepstack_features = deeper
        inputs: dict[str, Any] = {"mm_encoder_outputs": {"image": output}}
        if self._grids:
            inputs["position_ids"] = self._tree_positions(pack)
        return inputs

    def _features(self, image: PromptImage, ahead: Future[dict[str, Any]] | None, device: torch.device) -> Tensor:
        """Return an image's encoding, as [levels, slots, width].

        Some models have more than one level, and add the later ones to the output of their first blocks.
        """
        if image.key in self._cache:
            return self._cache[image.key]["features"].to(device)
        tensors, encode = self._tensors([image], ahead), self._decoder.get_image_features
        if _GRID in tensors and hasattr(self._decoder, "get_rope_index"):
            self._grids[image.key] = tensors[_GRID]
        accepted = inspect.signature(encode).parameters
        output = encode(**{k: v.to(device) for k, v in tensors.items() if k in accepted}, return_dict=True)
        self._form = type(output), not isinstance(output.pooler_output, Tensor)
        levels = output.pooler_output, *(getattr(output, "deepstack_features", None) or ())
        features = torch.stack([torch.cat([part.flatten(0, -2) for part in level]) for level in levels])
        if self._frozen:
            self._cache.put(image.key, {"features": features})
        return features

    def positions(self, example: Example) -> Tensor | None:
        """Return the prompt's positions in time, height and width, as [3, tokens], or None if the model has none."""
        if not example.images or not hasattr(self._decoder, "get_rope_index"):
            return None
        grids = [self._grids[p.key] if p.key in self._grids else self._tensors([p])[_GRID] for p in example.images]
        ids, types = (torch.from_numpy(row[None].astype(np.int64)) for row in (model_ids(example), example.prompt < 0))
        return self._decoder.get_rope_index(ids, mm_token_type_ids=types, image_grid_thw=torch.cat(grids))[0][:, 0]

    def position_offset(self, example: Example) -> int:
        """Return what to add to the depth of an answer's token to get its position id."""
        positions = self.positions(example)
        return 0 if positions is None else int(positions.max()) + 1 - len(example.prompt)

    def _tree_positions(self, pack: Pack) -> Tensor:
        """Return the row's position ids: its depths, and then its positions in time, height and width."""
        assert pack.tree is not None
        table, paths = torch.from_numpy(pack.tree.positions).repeat(4, 1), iter(pack.tree.paths)
        for example in pack.examples:
            in_prompt = self.positions(example)
            for sequence, path in [(sequence, next(paths)) for sequence in fed_sequences(example)]:
                if in_prompt is not None:
                    shared = in_prompt[:, : common_prefix(example.prompt, sequence)]
                    after = shared.max() + 1 + torch.arange(len(path) - shared.shape[1])
                    table[1:, path] = torch.cat([shared, after.expand(3, -1)], 1)
        return table[:, None].to(pack.tokens.device)

    def attention(self, attend: Callable[..., Tensor], pack: Pack) -> Callable[..., Tensor]:
        """Return `attend`, wrapped if this model lets an image's tokens attend to each other in both directions."""
        if self.two_way is None:
            return attend
        # An image that the processor has cut into crops is several runs of slots.
        runs = [run for _, slots in pack.images for run in np.split(slots, np.flatnonzero(np.diff(slots) > 1) + 1)]
        return partial(attend_both_ways, attend, runs, self.two_way == "sliding")

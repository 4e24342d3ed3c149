"""The self-check's probe with an image, which tests its features, its positions and the attention within it."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from preftune.core.images import encode, pillow, pixels_key, slot_ids
from preftune.core.types import Answer, Example, Needs, PromptImage
from preftune.scoring.packing import PackGroup
from preftune.scoring.scorer import Scorer


@torch.no_grad()
def image_scores(scorer: Scorer, text: Example, device: torch.device) -> Tensor:
    """Return the log-probabilities of an answer about a test image, for the self-check.

    If the scorer shares prefixes, the tree also holds `text`, so that indices in the row differ from depths.
    """
    assert scorer.images is not None
    processor = scorer.images.processor
    drawn = pillow().fromarray(np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)).resize((96, 64))
    with processor.untiled():
        ids = processor.tensors([drawn], with_ids=True)["input_ids"][0].numpy().astype(np.int32)
        slots, key = ids == processor.token, pixels_key(drawn)
        ids[slots] = slot_ids(key, int(slots.sum()), "")
        image = PromptImage(key, "the self-check's image", encode(drawn), int(slots.sum()), processor.token)
        words = text.answers[0].tokens
        prompt = np.concatenate([text.prompt[:1], text.prompt[1:2] + 1, ids, words[:1]])
        batch = [Example(prompt, (Answer(words),), images=(image,)), *([text] if scorer.shares else [])]
        pack = scorer.pack(batch, PackGroup(scorer.shares).plus(batch, range(len(batch))), device)
        return scorer(pack, Needs()).token_logps[: len(words)]

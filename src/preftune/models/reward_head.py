"""A language model as a sequence classifier with one output, which is how transformers holds a reward model."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from preftune.core.errors import InputError
from preftune.models import architecture
from preftune.models.private.transformers import model_class
from preftune.models.source import ModelSource

HEAD_WEIGHT = "score.weight"


def as_reward_model(source: ModelSource, tokenizer: Any) -> tuple[ModelSource, Any]:
    """Return a copy of the source that loads with a reward head, and the tokenizer to save with it."""
    loaded = architecture.unwrapped(source.loaded)
    config = copy.deepcopy(source.config) if loaded is None else source.config  # a loaded model is tuned in place
    if loaded is not None and not architecture.is_classifier(loaded):
        raise InputError(
            "model: a reward model needs a `score` head. Pass the model's path, or load it with "
            "AutoModelForSequenceClassification and num_labels=1."
        )
    if (loaded is not None or architecture.stores_classifier(config)) and config.num_labels != 1:
        raise InputError(
            f"{source.key}: it is a classifier with {config.num_labels} outputs, and a reward model has one. "
            "Start from a language model or a reward model."
        )
    config.num_labels, source = 1, replace(source, config=config, rewards=True)
    has_class = model_class(config, AutoModelForSequenceClassification) is not None
    if loaded is None and not (has_class and architecture.is_classifier(source.on_meta())):
        raise InputError(
            f"{source.key}: transformers has no sequence classifier with a `score` head for {config.model_type}, "
            "so a reward model of it could not be loaded again. Start from a model of another family."
        )
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad := _unused_token(source, tokenizer))
    config.get_text_config().pad_token_id = pad
    return source, tokenizer


def _unused_token(source: ModelSource, tokenizer: Any) -> int:
    """Return a token that chats do not use, to serve as padding.

    transformers reads the score at the last non-padding token, so padding with the end token would misplace it.
    """
    in_use = {tokenizer.bos_token_id, tokenizer.eos_token_id, *source.stop_tokens}
    special = [index for index, token in tokenizer.added_tokens_decoder.items() if token.special]
    last = min(len(tokenizer), source.vocab_size) - 1
    for index in (tokenizer.pad_token_id, tokenizer.unk_token_id, *reversed(special), *range(last, -1, -1)):
        is_free = index is not None and index <= last and index not in in_use
        if is_free and tokenizer.convert_ids_to_tokens(index) not in str(tokenizer.chat_template):
            return int(index)
    raise InputError("The tokenizer has no token to spare for padding. Add one as its pad_token.")


def new_head(weight: Tensor, seed: int) -> Tensor:
    """Return random initial weights for a reward head.

    They are small, so that the first loss is near log 2, but not zero, which would hide faults from the self-check.
    """
    values = torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed))
    return (0.1 * weight.shape[1] ** -0.5 * values).to(weight)

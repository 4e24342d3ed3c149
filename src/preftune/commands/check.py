"""`preftune check`: how the data reads. Without a model, it does not import torch."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from preftune import data
from preftune.commands.arguments import InMemory
from preftune.commands.attempts import with_attempts_for
from preftune.commands.train.settings import is_online
from preftune.config import Config
from preftune.core.errors import InputError


def check(config: Config, objects: InMemory, dump: Path | None) -> dict[str, Any]:
    tokenizer, context, vocab_size = objects.tokenizer, None, None
    stop_tokens: list[int] = []
    processor = None
    if config.model.path or objects.model is not None:
        from preftune.models.processor import find_processor
        from preftune.models.source import find_model, load_tokenizer

        source = find_model(config.model, objects.model, processor=objects.processor)
        tokenizer = load_tokenizer(source) if tokenizer is None else tokenizer
        context, vocab_size, stop_tokens = source.context, source.vocab_size, source.answer_stop_tokens
        processor = find_processor(source, tokenizer, config.data.processor)
    elif config.model.tokenizer:
        raise InputError("model.tokenizer has no effect without a model. Pass --model too; no weights are loaded.")
    settings = with_attempts_for(config.objective, config.data)
    return data.check(
        settings,
        tokenizer,
        context=context,
        vocab_size=vocab_size,
        stop_tokens=stop_tokens,
        rows=objects.rows,
        validation=settings.held_out(config.eval.data) if config.eval.data else None,
        test=settings.held_out(config.eval.test_data) if config.eval.test_data else None,
        held_rows={"validation": objects.validation_rows, "test": objects.test_rows},
        processor=processor,
        judged=is_online(config, objects),
        tasks=bool(config.env.factory),
        rewards=isinstance(config.objective, dict) and config.objective.get("name") == "reward_model",
        dump=None if dump is None else dump.expanduser(),
    )

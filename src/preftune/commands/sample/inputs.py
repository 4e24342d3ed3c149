"""The prompts that a config names, and a writer for a model. Every command that samples starts here."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from preftune.commands.evaluate.session import loaded_engine
from preftune.commands.setup import engine_spec, read_for
from preftune.config import Config
from preftune.core.errors import InputError
from preftune.data.prompts import Prompts, read_prompts
from preftune.models.config import LoraConfig
from preftune.models.source import ModelSource
from preftune.sampling.answers import stop_tokens
from preftune.sampling.writers import LocalWriter

_ENOUGH_ENDINGS = 64


def find_prompts(
    config: Config, source: ModelSource | None, tokenizer: Any, name: str, path: Any = None, rows: Any = None
) -> Prompts:
    """The prompts of `data` or, with `path`, others under the same settings."""
    settings = config.data if path is None else config.data.held_out(path)
    rows = list(rows) if isinstance(rows, Iterator) else rows
    if source is None:
        return read_prompts(settings, tokenizer, context=None, rows=rows, name=name)
    return read_for([source], read_prompts, settings, tokenizer, rows=rows, name=name)


def local_writer(
    config: Config,
    source: ModelSource,
    tokenizer: Any,
    prompts: Prompts,
    must_stop: Callable[[], object] = lambda: None,
) -> LocalWriter:
    """It loads the weights only when it has something to write, and lets go of them afterwards."""
    if source.is_reward_model:
        raise InputError("The model is a reward model, which writes no text. Use it as judge.model.")
    settings = source.settings.model_copy(update={"recompute": False, "compile": False})
    spec = replace(
        engine_spec(config, replace(source, settings=settings)), lora=LoraConfig(quantize=config.lora.quantize)
    )
    spec = replace(spec, frozen_base=spec.adapted or spec.stored_as_computed)
    stops = stop_tokens(source.stop_tokens, tokenizer, prompts.corpus[:_ENOUGH_ENDINGS])
    weights = source.fingerprint, config.lora.quantize
    load = partial(loaded_engine, spec)
    return LocalWriter(load, weights, config.sample, tokenizer, stops, prompts.are_continued, must_stop)

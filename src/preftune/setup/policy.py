"""The model and the data that a config names, found and checked before any weights load."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from preftune import data
from preftune.config import Config
from preftune.core.errors import InputError
from preftune.core.moved import moved_path
from preftune.core.run_folder import RunFolder
from preftune.core.yaml_text import read_yaml
from preftune.data import Corpus, DataConfig
from preftune.data.prompts import Prompts
from preftune.folders.stored_runs import as_recorded
from preftune.models.config import ModelConfig
from preftune.models.device import choose_device, free_memory, has_bf16
from preftune.models.lora import check_lora
from preftune.models.precision import Precision
from preftune.models.processor import find_processor
from preftune.models.reward_head import as_reward_model
from preftune.models.source import ModelSource, find_model, load_tokenizer
from preftune.parallel.build import build_engine
from preftune.parallel.config import ParallelConfig
from preftune.parallel.dims import check_dims
from preftune.scoring.engine import Engine, EngineSpec, whole_engine
from preftune.setup.arguments import InMemory
from preftune.setup.peft_config import peft_targets

Read = TypeVar("Read", Corpus, Prompts)


def engine_spec(config: Config, source: ModelSource) -> EngineSpec:
    """Return the spec for a model's engine, with the device and the precision that the config asks for."""
    device = choose_device(config.model.device)
    precision = Precision.of(config.model, has_bf16=has_bf16(device))
    return EngineSpec(source, config.lora, device, precision, config.train.pack_tokens, seed=config.train.seed)


@contextmanager
def loaded_engine(spec: EngineSpec) -> Iterator[Engine]:
    """Load a whole model for scoring or sampling, and release it when this context ends."""
    free_memory()
    engine = whole_engine(replace(spec, trains=False))
    try:
        yield engine
    finally:
        engine.release()


@contextmanager
def built_engine(spec: EngineSpec, parallel: ParallelConfig) -> Iterator[Engine]:
    """Load a model, split over the processes as `parallel` says, for the length of a `with` block."""
    engine = build_engine(spec, parallel)
    try:
        yield engine
    finally:
        engine.release()  # its hooks would keep its weights alive


def find_policy(config: Config, objects: InMemory, processes: int, rewards: bool = False) -> tuple[EngineSpec, Any]:
    """Find the model to load, as a reward model if asked, and its tokenizer. The spec has the resolved `lora`."""
    source = find_model(config.model, objects.model, processor=objects.processor)
    tokenizer = load_tokenizer(source) if objects.tokenizer is None else objects.tokenizer
    if rewards:
        source, tokenizer = as_reward_model(source, tokenizer)
    elif source.is_reward_model and (source.loaded is not None or source.adapter):
        raise InputError(
            "The model is a reward model, which writes no text. Train it with objective.name=reward_model, "
            "or use it as judge.model."
        )
    if objects.lora is not None and config.lora.targets is None:
        config = config.with_values(lora={"targets": peft_targets(source.config)})
    check_lora(source, config.lora)
    check_dims(config.parallel, source, config.lora, processes)
    return engine_spec(config, source), tokenizer


def find_moved_model(settings: ModelConfig, run: RunFolder, loaded: Any = None, key: str = "model.path") -> ModelSource:
    """Look up a model that a run names, as `find_model` does, allowing for a base that moved with the run."""
    named = None
    if settings.path:
        with suppress(OSError, ValueError, LookupError, TypeError):  # no adapter, or one that find_model will refuse
            described = json.loads(Path(settings.path, "adapter_config.json").expanduser().read_bytes())
            named = described["base_model_name_or_path"]
    base = moved_path(named, read_yaml(run.config_file).get("out"), run.path)
    return as_recorded(find_model(settings, loaded, key, adapter_base=None if base == named else base), run.record())


def read_corpus(
    config: Config, source: ModelSource, tokenizer: Any, name: str, path: Any = None, rows: Any = None
) -> Corpus:
    """Read the training data or, with `path`, other data under the same settings, and log its audit."""
    settings = config.data if path is None else config.data.held_out(path)
    corpus = read_for([source], data.prepare, settings, tokenizer, rows=rows)
    data.announce(corpus, name)
    return corpus


def rendering_keys(settings: DataConfig) -> dict[str, Any]:
    """Return the data settings that decide how rows become tokens, and so apply to every file of a run."""
    return settings.model_dump(include={"template", "processor", "max_pixels", "version"})


def read_for(
    models: Sequence[ModelSource], read: Callable[..., Read], settings: DataConfig, tokenizer: Any, **options: Any
) -> Read:
    """Call `read` to get examples or prompts, with the context length and the vocabulary that these models allow."""
    first = models[0]
    processor = first.processor or find_processor(first, tokenizer, settings.processor)
    context = min(filter(None, (model.context for model in models)), default=None)
    limits = {"context": context, "vocab_size": first.vocab_size, "stop_tokens": first.answer_stop_tokens}
    return read(settings, tokenizer, **limits, processor=processor, rewards=first.rewards, **options)


def with_images(source: ModelSource, settings: DataConfig, tokenizer: Any, *corpora: Corpus) -> ModelSource:
    """Return the source with its image processor, if any of the data has images."""
    if not any(corpus.has_images for corpus in corpora):
        return source
    return replace(source, processor=find_processor(source, tokenizer, settings.processor))

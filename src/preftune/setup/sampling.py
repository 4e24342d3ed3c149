"""The prompts that a config names, and a sampler for a model. Every command that samples starts here."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from preftune import data
from preftune.config import Config
from preftune.core.console import log
from preftune.core.errors import InputError
from preftune.core.section import parse_section
from preftune.core.types import prompt_key
from preftune.data import Corpus, DataConfig
from preftune.data.prompts import Prompts, end_of_turn, read_prompts
from preftune.data.tokenization.chat_template import ChatTemplate
from preftune.evaluation.verdict import FEWEST_PROMPTS
from preftune.models.config import LoraConfig
from preftune.models.device import choose_device
from preftune.models.source import ModelSource
from preftune.parallel.dims import ParallelDims
from preftune.sampling.broadcasting import Broadcaster
from preftune.sampling.client import Client
from preftune.sampling.config import SampleConfig
from preftune.sampling.episodes.environment import Environment
from preftune.sampling.episodes.turn_format import TurnFormat
from preftune.sampling.local import LocalSampler
from preftune.sampling.protocols import protocol_of
from preftune.sampling.reloading import Reloader
from preftune.sampling.sampler import Sampler, Weights
from preftune.sampling.server import ServerSampler
from preftune.sampling.thinking import ThoughtSplitter
from preftune.sampling.vllm.sampler import VllmSampler
from preftune.setup.arguments import InMemory
from preftune.setup.engine_choice import choose_engine, vllm_servers
from preftune.setup.policy import engine_spec, loaded_engine, read_for

_HOLDOUT, _MOST_HELD_OUT = 0.2, 500
THINKING_TOKENS = 8192  # the default of sample.max_tokens for a thinking model
_PROBED_PROMPTS = 64


def find_prompts(
    config: Config, source: ModelSource | None, tokenizer: Any, name: str, path: Any = None, rows: Any = None
) -> Prompts:
    """Read the prompts that `data` names or, with `path`, other prompts under the same settings."""
    settings = config.data if path is None else config.data.held_out(path)
    rows = list(rows) if isinstance(rows, Iterator) else rows
    if source is None:
        return read_prompts(settings, tokenizer, context=None, rows=rows, name=name)
    if source.is_reward_model:
        raise InputError("The model is a reward model, which writes no text. Use it as judge.model.")
    return read_for([source], read_prompts, settings, tokenizer, rows=rows, name=name, tasks=bool(config.env.factory))


def without(prompts: Prompts, held_out: Prompts, key: str) -> Prompts:
    """Return the prompts that are not in `held_out`, and warn of any that are. `key` names the held-out data."""
    shared = np.isin(prompts.corpus.prompt_keys, held_out.corpus.prompt_keys)
    if (tasks := prompts.corpus.tasks).any():
        shared |= np.isin(tasks, np.array([prompt_key(one.prompt) for one in held_out.corpus], np.uint64))
    if shared.all():
        raise InputError(f"Every prompt is also in {key}, so none is left to train on. Name other prompts.")
    if shared.any():
        log.warning(f"Not training on {shared.sum():,} of the prompts, which are also in {key}.")
    return prompts.within(prompts.corpus.select(~shared))


def split_prompts(
    config: Config, objects: InMemory, source: ModelSource, tokenizer: Any, prompts: Prompts | None = None
) -> tuple[Config, Prompts, Prompts]:
    """Return the config with the share that is held out, the prompts to train on, and those to hold out."""
    settings, prompts = config.eval, prompts or find_prompts(config, source, tokenizer, "prompts", rows=objects.rows)
    if settings.data or objects.validation_rows is not None:
        if settings.holdout:
            raise InputError("eval.data and eval.holdout both give held-out prompts: keep one.")
        rows = objects.validation_rows
        held_out = find_prompts(config, source, tokenizer, "held-out prompts", settings.data or [], rows)
        prompts = without(prompts, held_out, "eval.data")
    elif settings.holdout == 0 or len(prompts) < 2:
        raise InputError("The result is measured on held-out prompts. Set eval.holdout above 0, or eval.data.")
    else:
        enough = min(FEWEST_PROMPTS / len(prompts), 0.5)
        share = settings.holdout or max(min(_HOLDOUT, _MOST_HELD_OUT / len(prompts)), enough)
        prompts, held_out = map(
            prompts.within, data.split_holdout(prompts.corpus, share, settings.holdout_seed(config.train))
        )
        config = config.with_values(eval={"holdout": share})
        log.info(f"Holding out {len(held_out):,} prompts to measure the result on (eval.holdout).")
    if len(held_out) < FEWEST_PROMPTS:
        log.warning(
            f"There will be no verdict: it takes {FEWEST_PROMPTS} held-out prompts, and there are {len(held_out)}. "
            "Add prompts, or raise eval.holdout."
        )
    return config, prompts, held_out


def stop_tokens(settings: DataConfig, source: ModelSource, tokenizer: Any) -> set[int]:
    """Return the ids that end an answer: the model's own, and the chat template's end of turn."""
    stops = {*source.stop_tokens, tokenizer.eos_token_id, end_of_turn(settings, tokenizer, source.processor)}
    return {int(token) for token in stops if token is not None}


def thought_splitter(settings: DataConfig, source: ModelSource, tokenizer: Any) -> ThoughtSplitter:
    """Build the object that separates this model's thinking from its answer."""
    template = data.custom_template(settings) or getattr(source.processor, "chat_template", None)
    return ThoughtSplitter(tokenizer, template, stop_tokens(settings, source, tokenizer))


def with_token_budget(
    config: Config, source: ModelSource | None, tokenizer: Any, prompts: Prompts, stored: int | None = None
) -> SampleConfig:
    """Return the `sample` section, with a default of `max_tokens` in which a thinking model can finish.

    `stored` is the value that a resumed run began with, which it keeps.
    """
    settings = config.sample
    if "max_tokens" in settings.model_fields_set or source is None:
        return settings
    if stored is not None:
        return settings.model_copy(update={"max_tokens": stored})
    splitter = thought_splitter(config.data, source, tokenizer)
    spread = range(0, len(prompts), -(-len(prompts) // _PROBED_PROMPTS))  # a row may turn thinking on or off
    lengths = [
        len(ids) for ids in (prompts.corpus[at].prompt.tolist() for at in spread) if splitter.expects_thought(ids)
    ]
    budget = min(THINKING_TOKENS, (source.context or 2**31) - min(lengths)) if lengths else 0
    if budget <= settings.max_tokens:
        return settings
    log.info(f"The model thinks before it answers, so an answer may have {budget:,} tokens (sample.max_tokens).")
    return settings.model_copy(update={"max_tokens": budget})


def find_environment(
    config: Config, objects: InMemory, source: ModelSource | None, tokenizer: Any
) -> Environment | None:
    """Build the environment for episodes, or return None if the config names none."""
    if not config.env.named:
        return None
    if source is None:
        raise InputError("Episodes need the model's tokenizer and chat template. Pass --model too.")
    template = data.custom_template(config.data)
    if config.data.template == "none" or not (template or tokenizer.chat_template):
        raise InputError("Episodes need a chat template. Set data.template to a Jinja file.")
    form = TurnFormat(tokenizer, ChatTemplate(tokenizer, template), stop_tokens(config.data, source, tokenizer))
    return Environment(config.env, objects.env, form)


def check_can_sample(config: Config, processes: int) -> None:
    """Raise `InputError` if the model is split so that no process can sample, and there is no server."""
    if not (dims := ParallelDims.of(config.parallel, processes)).can_unshard and not config.sample.is_served:
        raise InputError(
            f"With {dims}, no process holds a model that it could sample from. Set sample.server or "
            "sample.engine=vllm, or use only parallel.shard and parallel.replicate."
        )


def find_sampler(
    config: Config,
    source: ModelSource | None,
    tokenizer: Any,
    corpus: Corpus | None,
    must_stop: Callable[[], object] = lambda: None,
    served: Path | None = None,
    environment: Environment | None = None,
    log_file: Path | None = None,
) -> Sampler:
    """Build the sampler that `config.sample` asks for. The caller must close it. Every process must call this.

    With `served`, a folder of our own to save them in, a server must take on new weights. The run's own vLLM writes
    to `log_file`, which by default lies beside that folder.
    """
    stops = stop_tokens(config.data, source, tokenizer) if source else set()
    context = source.context if source else None
    common = config.sample, tokenizer, stops, continues(corpus), context, must_stop, environment
    splitter = thought_splitter(config.data, source, tokenizer) if source else None
    if not config.sample.server:
        assert source is not None
        lora = config.lora if served else LoraConfig(quantize=config.lora.quantize)
        model = config.sample, source, lora, choose_device(config.model.device)
        is_vllm, reason = choose_engine(*model)
        if not is_vllm:
            announce = cache(lambda: log.info(f"Sampling with the built-in decoder, since {reason}."))
            return LocalSampler(*common, splitter=splitter, announce=announce)
        servers = vllm_servers(*model, tokenizer, stops, reason=reason, served=served, log_file=log_file)
        return VllmSampler(*common, splitter=splitter, servers=servers, may_fall_back=config.sample.engine == "auto")
    protocol = protocol_of(Client(config.sample, "sample"), tokenizer, stops)
    name, reloader = str(config.sample.server_model or config.model.path), None
    if served and source:
        adapted, broadcaster = source.trains_adapter(config.lora), None
        if config.sample.weight_transfer == "nccl":
            broadcaster = Broadcaster(protocol.client, choose_device(config.model.device), adapted)
        reloader = Reloader(protocol, name, adapted, served.expanduser().absolute(), broadcaster)
    return ServerSampler(*common, splitter=splitter, protocol=protocol, model=name, reloader=reloader)


def continues(corpus: Corpus | None) -> bool:
    """Return whether answers go on from the prompts' own text, with no chat template between them."""
    return corpus is not None and "text" in corpus.audit.readings


def saved_weights(config: Config, source: ModelSource) -> Weights:
    """Return a saved model's weights for a sampler. They are loaded only while there is something to sample."""
    source = replace(source, settings=source.settings.model_copy(update={"recompute": False, "compile": False}))
    spec = replace(engine_spec(config, source), lora=LoraConfig(quantize=config.lora.quantize))
    spec = replace(spec, frozen_base=spec.adapted or spec.stored_as_computed)
    return Weights((source.fingerprint, config.lora.quantize), partial(loaded_engine, spec))


def plain_sampler(
    config: Config,
    source: ModelSource,
    tokenizer: Any,
    must_stop: Callable[[], object] = lambda: None,
    environment: Environment | None = None,
    through: Sampler | None = None,
    **own: Any,
) -> Sampler:
    """Return a sampler for a comparison, which brings its own settings. `own` are the `sample` keys of a server.

    With `through`, it shares that sampler's server, the weights that are loaded there, and its environment.
    """
    seed = {"seed": config.eval.holdout_seed(config.train)}
    if through is not None:
        return replace(through, settings=through.settings.model_copy(update=seed), must_stop=must_stop)
    engine = {} if own.get("server") else {"engine": "builtin"}
    config = config.model_copy(update={"sample": parse_section(SampleConfig, seed | engine | own)})
    sampler = find_sampler(config, source, tokenizer, None, must_stop, environment=environment)
    return replace(sampler, announce=lambda: None)  # no setting chooses a comparison's engine

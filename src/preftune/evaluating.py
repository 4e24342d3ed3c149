"""`preftune eval`: from a run or two models, and the user's settings, to the result."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from preftune import data
from preftune.config import Config, load_config, load_run_config
from preftune.core.console import log
from preftune.core.errors import InputError
from preftune.core.run_folder import RunFolder
from preftune.data import Corpus
from preftune.evaluation import subjects
from preftune.evaluation.assessment import assess
from preftune.evaluation.held_out import HOLDOUT_NAME, HeldOut
from preftune.evaluation.history import EVALUATION, REPORT, History, store
from preftune.evaluation.judge import find_judge, try_out, win_rate
from preftune.evaluation.models import measure
from preftune.evaluation.report import write_report
from preftune.evaluation.reward import Reward
from preftune.given import Given
from preftune.objectives import build_objective
from preftune.scoring.cache import cache_folder
from preftune.scoring.config import LoraConfig
from preftune.scoring.device import choose_device, choose_dtype
from preftune.scoring.engine import Blueprint
from preftune.scoring.source import ModelSource, find_model, load_tokenizer

_KEYS = ("model", "data", "objective", "eval.samples", "eval.sample_tokens", "reference.cache", "train.pack_tokens")
# However the run held its reference, here it is scored once and may be cached.
_PRECOMPUTED = ("reference.mode=precompute", "reference.sync_every=null", "reference.sync_alpha=null")
_BATCH_SIZE = 32


def evaluate(
    run: Path | None, settings: dict[str, Any], overrides: Sequence[str], given: Given, reference: Any, judge: Any
) -> dict[str, Any]:
    """`settings` and `overrides` are the user's own. A model or data in them replaces the run's."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("preftune eval runs in one process. Start it without torchrun.")
    asked = load_config(None, settings, overrides)
    names_model, names_data = asked.model.path or given.model is not None, asked.data.path or given.rows is not None
    _check_keys(asked, bool(names_model))
    if run is None and not (names_model and names_data and reference is not None):
        raise InputError("Name a run folder, or else all of --model, --reference and --data.")
    folder = None if run is None else RunFolder(run.expanduser())
    history = None if folder is None else History.read(folder)
    config = asked if folder is None else load_run_config(folder.config_file, settings, [*_PRECOMPUTED, *overrides])
    reward = _reward(asked.objective, history)
    # The run's model and data as it had them. Its opt-ins to run code count only as the user has repeated them.
    trained = asked if folder is None else load_config(folder.config_file)
    opt_ins = asked.model.model_dump(include={"imports", "trust_remote_code", "allow_pickle"})
    loading = config.model.model_copy(update=opt_ins | {"compile": asked.model.compile, "recompute": False})

    if folder is None or history is None or names_model:
        policy = find_model(loading.model_copy(update={"revision": asked.model.revision}), given.model, "--model")
    else:
        policy = subjects.tuned_model(folder, history, loading)
    tokenizer = load_tokenizer(policy) if given.tokenizer is None else given.tokenizer
    if history is None or reference is not None:
        other = subjects.named_reference(reference, policy, tokenizer)
    else:
        start = loading.model_copy(update=trained.model.model_dump(include={"path", "revision"}))
        other = subjects.starting_model(history, start)
        if names_model:
            subjects.check_same_tokens(other, policy, tokenizer)

    models = [policy, other]
    split = None if history is None else subjects.training_split(history, trained.data, models, tokenizer)
    path = asked.data.path if names_data else config.eval.test_data or config.eval.data
    if path or names_data:
        reading = config.data.model_copy(update={"path": path, "limit": asked.data.limit})
        corpus = subjects.read_examples(reading, models, tokenizer, given.rows)
        data.announce(corpus, "held-out data")
        name = ", ".join(corpus.audit.names)
    elif asked.data.model_fields_set:
        raise InputError(f"data.{min(asked.data.model_fields_set)} applies to other data. Pass --data too.")
    elif split is None or not len(split[1]):
        raise InputError(f"{run} has no held-out data to be found. Pass --data with prompts that it did not train on.")
    else:
        corpus, name = split[1], HOLDOUT_NAME

    held_out = HeldOut(
        name,
        corpus,
        _batches(corpus),
        tokenizer,
        samples=config.eval.samples,
        sample_tokens=config.eval.sample_tokens,
        seed=config.train.seed,
    )
    blueprints = [_blueprint(config, source) for source in models]
    if judge is not None:
        if not held_out.prompts:
            raise InputError("--judge compares sampled answers. Set eval.samples above 0.")
        judge = find_judge(judge, blueprints[0].device)
        try_out(judge, held_out.written_prompt(held_out.prompts[0]))

    before, after, samples = measure(blueprints[0], blueprints[1], held_out, _cache_folder(asked, config))
    prompts = [held_out.written_prompt(prompt) for prompt in held_out.prompts]
    evaluation = assess(
        held_out,
        before,
        after,
        samples,
        reward,
        history=None if names_model else history,
        trained_prompts=data.shared_prompts(split[0], corpus) if split else 0,
        judged=win_rate(judge, prompts, samples) if judge is not None and samples else None,
    )
    if folder is not None and not names_model and reference is None:
        _keep(folder, evaluation)
    return dict(evaluation["result"])


def _check_keys(asked: Config, names_model: bool) -> None:
    for key in _dotted(asked.model_dump(exclude_unset=True)):
        if not any(f"{key}.".startswith(f"{known}.") for known in _KEYS):
            raise InputError(f"{key} has no effect on an evaluation. It takes: {', '.join(_KEYS)}.")
    if asked.model.recompute:
        raise InputError("model.recompute has no effect on an evaluation, which takes no gradients. Remove it.")
    for key in ("revision", "tokenizer"):
        if getattr(asked.model, key) and not names_model:
            raise InputError(f"model.{key} applies to another model than the run's. Pass --model too, or remove it.")


def _reward(objective: Any, history: History | None) -> Reward:
    """Settings that name no objective amend the run's reward. The run's objective is never built: it may be code."""
    if history is None or not isinstance(objective, dict) or "name" in objective:
        return Reward.of(build_objective(objective).spec())
    fields = {"beta": "beta", "length_average": "per_token"}
    if idle := objective.keys() - fields.keys():
        raise InputError(f"objective.{min(idle)} has no effect on an evaluation. It takes: name, {', '.join(fields)}.")
    asked = Reward.of(build_objective(objective).spec())
    return replace(history.reward, **{fields[key]: getattr(asked, fields[key]) for key in objective})


def _dotted(sections: Mapping[str, Any]) -> Iterator[str]:
    for name, section in sections.items():
        yield from (f"{name}.{key}" for key in section) if isinstance(section, dict) else [name]


def _batches(corpus: Corpus) -> Iterator[list[Any]]:
    order = data.epoch_order(corpus, "prompts", 0, 0)
    for start in range(0, len(order), _BATCH_SIZE):
        yield [corpus[int(row)] for row in order[start : start + _BATCH_SIZE]]


def _blueprint(config: Config, source: ModelSource) -> Blueprint:
    device = choose_device(config.model.device)
    lora = LoraConfig(rank=None, alpha=None, quantize=config.lora.quantize)  # judged as it was trained
    return Blueprint(source, lora, device, choose_dtype(config.model.precision, device), config.train.pack_tokens)


def _cache_folder(asked: Config, config: Config) -> Path | None:
    """A run from another machine does not get to make folders on this one."""
    cache = config.reference.cache
    # os.path, since pathlib raises for the home of a user who is unknown here.
    if isinstance(cache, str) and cache != asked.reference.cache and not os.path.isdir(os.path.expanduser(cache)):
        log.info(f"The run's reference.cache, {cache}, is not here, so the usual cache is used.")
        cache = True
    return cache_folder(cache)


def _keep(folder: RunFolder, evaluation: dict[str, Any]) -> None:
    try:
        store(folder, EVALUATION, evaluation)
        write_report([folder], folder.path / REPORT)
    except (OSError, InputError) as error:
        log.warning(f"The run's report was not updated: {error}")
    else:
        log.info(f"Updated {folder.path / REPORT}.")

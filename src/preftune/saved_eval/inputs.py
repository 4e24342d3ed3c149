"""What `preftune eval` compares, and on which data: all found and checked before any weights load."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from preftune import data
from preftune.config import Config, load_config
from preftune.core.console import log
from preftune.core.errors import InputError
from preftune.core.yaml_text import read_yaml
from preftune.data import Corpus, DataConfig
from preftune.data.prompt_rows import columns_of, holds_prompts_alone
from preftune.data.prompts import Prompts, read_prompts
from preftune.evaluation.held_out import HOLDOUT_NAME, HeldOut
from preftune.evaluation.history import History
from preftune.evaluation.trained_prompts import trained_prompts
from preftune.models.config import ModelConfig
from preftune.models.reward_head import as_reward_model
from preftune.models.source import ModelSource, find_model, find_reference, load_tokenizer
from preftune.setup.arguments import InMemory
from preftune.setup.policy import find_moved_model, read_for
from preftune.training.batches import EvalBatches
from preftune.training.config import TrainConfig

_BATCH_SIZE = 32


def find_models(
    asked: Config, config: Config, history: History | None, objects: InMemory, reference: Any
) -> tuple[ModelSource, ModelSource, Any]:
    """Return the tuned model, the one to compare it with, and their tokenizer."""
    # A run's opt-ins to run code count only as the user has repeated them.
    own = asked.model.model_dump(include={"imports", "trust_remote_code", "allow_pickle", "compile", "revision"})
    loading = config.model.model_copy(update=own | {"recompute": False})
    names_model = asked.model.path or objects.model is not None
    if history is None:
        policy = find_model(loading, objects.model, "--model")
    elif names_model:
        policy = find_moved_model(loading, history.folder, objects.model, "--model")
    else:
        policy = _tuned_model(history, loading)
    tokenizer = load_tokenizer(policy) if objects.tokenizer is None else objects.tokenizer
    policy = replace(policy, loaded_processor=objects.processor)
    if policy.is_reward_model:
        policy, _ = as_reward_model(policy, tokenizer)
    if history is None or reference is not None:
        start = _named_reference(reference, policy, tokenizer)
        if policy.rewards:
            start, _ = as_reward_model(start, tokenizer)
        return policy, start, tokenizer
    trained = load_config(history.folder.config_file).model
    start = starting_model(history, loading.model_copy(update=trained.model_dump(include={"path", "revision"})))
    if names_model and (
        start.vocab_size != policy.vocab_size or load_tokenizer(start).get_vocab() != tokenizer.get_vocab()
    ):
        raise InputError("--model has another tokenizer than the run's model. Name one that came from this run.")
    return policy, start, tokenizer


def find_held_out(
    asked: Config,
    config: Config,
    history: History | None,
    models: list[ModelSource],
    tokenizer: Any,
    rows: Any,
    judged: bool = False,
    no_judge: str = "Add --judge.",
) -> tuple[HeldOut, int | None]:
    """Return the data to compare on, and how many of its prompts the run trained on: none, all, or None if unknown.

    It is `judged` if a judge or a teacher can score answers, so that prompts alone will do.
    """
    names_data = asked.data.path or rows is not None
    path = asked.data.path if names_data else config.eval.test_data or config.eval.data
    trained = None if history is None else trained_prompts(history.folder)
    split = None
    if history is not None and (trained is None or not (path or names_data)):
        split = _training_split(history, models, tokenizer)
    if trained is None and split is not None:
        trained = split[0].prompt_keys
    online = history is not None and bool(history.record.get("online"))
    reading, has_answers, columns = config.data, not online, None
    if path or names_data:
        reading = config.data.model_copy(update={"path": path, "limit": asked.data.limit})
        rows = list(rows) if isinstance(rows, Iterator) else rows
        if has_answers := not (config.env.named or (online and judged) or holds_prompts_alone(reading, rows)):
            corpus = _read_examples(reading, models, tokenizer, rows)
            data.announce(corpus, "held-out data")
        elif judged:
            prompts = _read_prompts(config, reading, models, tokenizer, rows)
            corpus, columns = prompts.corpus, prompts.columns
        else:
            raise InputError(
                f"The data holds prompts and no answers, so it takes a judge to compare on it. {no_judge} If it does "
                "hold answers, `preftune check` says how to name their columns."
            )
        name = ", ".join(corpus.audit.names)
    elif asked.data.model_fields_set:
        raise InputError(f"data.{min(asked.data.model_fields_set)} applies to other data. Pass --data too.")
    elif split is None or not len(split[1]):
        raise InputError("The run has no held-out data to be found. Pass --data with prompts that it did not train on.")
    elif online and not judged:
        raise InputError("This run held out prompts and no answers. To run its judge again, name it with --judge.")
    else:
        corpus, name = split[1], HOLDOUT_NAME
    if trained is not None:
        corpus = corpus.unseen(trained)
    batches = EvalBatches(corpus, TrainConfig(batch_size=_BATCH_SIZE, shuffle="prompts")) if has_answers else ()
    held_out = HeldOut(name, corpus, batches, tokenizer, config.eval.samples)
    if judged:
        held_out.columns = columns or columns_of(corpus, reading, rows)
    held_out.read_from = reading, rows
    if trained is None:
        return held_out, 0 if history is None else None
    compared = corpus if has_answers else held_out.written_prompts.corpus
    return held_out, len(np.intersect1d(trained, compared.prompt_keys))


def _tuned_model(history: History, settings: ModelConfig) -> ModelSource:
    folder, status = history.folder, history.record["status"]
    lacks_only_a_verdict = history.record.get("model_step") == history.record["steps"]
    if not (status in ("finished", "stopped") or lacks_only_a_verdict) or not folder.model.is_dir():
        raise InputError(
            f"{folder.path} has no final model: its status is {status}. See its curves with `preftune report`, or "
            "write a checkpoint with `preftune export` and add that folder here as --model."
        )
    own = settings.model_copy(update={"path": str(folder.model), "revision": None, "tokenizer": None})
    return find_moved_model(own, folder, key=str(folder.path))


def starting_model(history: History, settings: ModelConfig) -> ModelSource:
    """Return the model that a run started from, or refuse one that has changed since."""
    if settings.path is None:
        raise InputError("This run's model was passed from Python. Name the model that it started from as --reference.")
    source = find_moved_model(settings, history.folder)
    if history.record.get("reward_model"):
        source, _ = as_reward_model(source, load_tokenizer(source))
    if source.fingerprint != history.record["fingerprints"]["model"]:
        raise InputError(
            f"{settings.path} is not the model that this run started from, or it has changed. "
            "To compare with it anyway, name it as --reference."
        )
    return source


def _named_reference(named: Any, policy: ModelSource, tokenizer: Any) -> ModelSource:
    """Look up the reference from a path or a loaded model, and check that it has the policy's vocabulary."""
    if isinstance(named, str):
        return find_reference(named, policy, tokenizer, key="--reference")
    source = find_model(policy.settings, named)
    if source.vocab_size != policy.vocab_size:
        raise InputError("reference: it has another tokenizer than the model. Pass one with the same vocabulary.")
    return source


def _read_examples(settings: DataConfig, models: list[ModelSource], tokenizer: Any, rows: Any = None) -> Corpus:
    return read_for(models, data.prepare, settings, tokenizer, rows=rows)


def _read_prompts(
    config: Config, settings: DataConfig, models: list[ModelSource], tokenizer: Any, rows: Any = None
) -> Prompts:
    return read_for(models, read_prompts, settings, tokenizer, rows=rows, tasks=bool(config.env.factory))


def _training_split(history: History, models: list[ModelSource], tokenizer: Any) -> tuple[Corpus, Corpus] | None:
    """Return the examples that the run trained on and those it held out, or None if they cannot be read again."""
    config = load_config(history.folder.config_file)
    settings = config.data.as_stored(read_yaml(history.folder.config_file)["data"])
    if not settings.path:
        log.info("The training data was passed from Python, so its prompts are not known here.")
        return None
    try:
        if history.record.get("online"):
            whole = _read_prompts(config, settings, models, tokenizer).corpus
        else:
            whole = _read_examples(settings, models, tokenizer)
    except InputError as error:
        log.warning(f"The training data cannot be read again, so its prompts are not known here. {error}")
        return None
    trained, held_out = data.split_holdout(whole, config.eval.holdout or 0.0, config.eval.holdout_seed(config.train))
    if history.record["fingerprints"]["data"] not in (trained.fingerprint, trained.unpaired().fingerprint):
        log.warning("The training data has changed since the run, so its prompts are not known here.")
        return None
    return trained, held_out

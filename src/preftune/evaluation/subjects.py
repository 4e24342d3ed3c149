"""What `preftune eval` compares, and on which data: all found and checked before any weights load."""

from __future__ import annotations

from typing import Any

from preftune import data
from preftune.core.console import log
from preftune.core.errors import InputError
from preftune.core.run_folder import RunFolder
from preftune.data import Corpus, DataConfig
from preftune.evaluation.history import History
from preftune.scoring.config import ModelConfig
from preftune.scoring.source import ModelSource, find_model, find_reference, load_tokenizer


def tuned_model(folder: RunFolder, history: History, settings: ModelConfig) -> ModelSource:
    status = history.record["status"]
    if status not in ("finished", "stopped") or not folder.model.is_dir():
        raise InputError(
            f"{folder.path} has no final model: its status is {status}. See its curves with `preftune report`, or "
            "write a checkpoint with `preftune export` and add that folder here as --model."
        )
    own = settings.model_copy(update={"path": str(folder.model), "revision": None, "tokenizer": None})
    return find_model(own, key=str(folder.path))


def starting_model(history: History, settings: ModelConfig) -> ModelSource:
    if settings.path is None:
        raise InputError("This run's model was passed from Python. Name the model that it started from as --reference.")
    source = find_model(settings)
    if source.fingerprint != history.record["fingerprints"]["model"]:
        raise InputError(
            f"{settings.path} is not the model that this run started from, or it has changed. "
            "To compare with it anyway, name it as --reference."
        )
    return source


def named_reference(named: Any, policy: ModelSource, tokenizer: Any) -> ModelSource:
    """From a path or a loaded model."""
    if isinstance(named, str):
        return find_reference(named, policy, tokenizer, key="--reference")
    source = find_model(policy.settings, named)
    if source.vocab_size != policy.vocab_size:
        raise InputError("reference: it has another tokenizer than the model. Pass one with the same vocabulary.")
    return source


def check_same_tokens(start: ModelSource, policy: ModelSource, tokenizer: Any) -> None:
    if start.vocab_size != policy.vocab_size or load_tokenizer(start).get_vocab() != tokenizer.get_vocab():
        raise InputError("--model has another tokenizer than the run's model. Name one that came from this run.")


def read_examples(settings: DataConfig, models: list[ModelSource], tokenizer: Any, rows: Any = None) -> Corpus:
    context = min(filter(None, (model.context for model in models)), default=None)
    return data.prepare(settings, tokenizer, context=context, vocab_size=models[0].vocab_size, rows=rows)


def training_split(
    history: History, settings: DataConfig, models: list[ModelSource], tokenizer: Any
) -> tuple[Corpus, Corpus] | None:
    """The examples that the run trained on and those it held out, or None where they cannot be had again."""
    if not settings.path:
        log.info("The training data was passed from Python, so its prompts are not known here.")
        return None
    try:
        whole = read_examples(settings, models, tokenizer)
    except InputError as error:
        log.warning(f"The training data cannot be read again, so its prompts are not known here. {error}")
        return None
    fraction, seed = history.settings["eval"]["holdout"] or 0.0, history.settings["train"]["seed"]
    trained, held_out = data.split_holdout(whole, fraction, seed)
    if history.record["fingerprints"]["data"] not in (trained.fingerprint, trained.unpaired().fingerprint):
        log.warning("The training data has changed since the run, so its prompts are not known here.")
        return None
    return trained, held_out

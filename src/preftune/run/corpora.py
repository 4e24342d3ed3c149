"""A run's training, validation and test examples, from files that hold answers."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from preftune import data
from preftune.config import Config, load_config
from preftune.core.console import log
from preftune.core.errors import InputError
from preftune.core.run_folder import RunFolder
from preftune.data import Corpus
from preftune.evaluation.verdict import FEWEST_PROMPTS
from preftune.models.source import ModelSource
from preftune.objectives import Objective
from preftune.setup.arguments import InMemory
from preftune.setup.attempts import with_attempts_for
from preftune.setup.policy import read_corpus

Counts = dict[str, dict[str, int]]  # by split


def read_corpora(
    config: Config, objects: InMemory, objective: Objective, source: ModelSource, tokenizer: Any, resumes: bool
) -> tuple[Config, dict[str, Corpus], Counts]:
    """Return the config with its reading and its holdout decided, the examples by split, and their counts."""
    config = config.with_values(data=with_attempts_for(objective, config.data))
    corpora = {"train": read_corpus(config, source, tokenizer, "training data", rows=objects.rows)}
    for split, name, path, rows in (
        ("val", "validation", config.eval.data, objects.validation_rows),
        ("test", "test", config.eval.test_data, objects.test_rows),
    ):
        if path or rows is not None:
            corpora[split] = read_corpus(config, source, tokenizer, f"{name} data", path or [], rows)
    counts = {split: dict(corpus.counts) for split, corpus in corpora.items()}
    for split, corpus in corpora.items():
        _check_suits(config, objective, corpus, warn=split == "train")
    if "val" in corpora and config.eval.holdout:
        raise InputError("eval.data and eval.holdout both give validation data: keep one.")
    if "val" not in corpora:
        config = config.with_values(eval={"holdout": _holdout(config, corpora["train"], resumes)})
        corpora |= _held_out(config, corpora["train"])
    for split, name in (("val", "validation"), ("test", "test")):
        if split in corpora and (common := data.shared_prompts(corpora["train"], corpora[split])):
            if split == "test" or config.data.version > 1:  # an older run stops and keeps checkpoints as it would have
                corpora[split] = corpora[split].unseen(corpora["train"].prompt_keys)
            if corpora[split].trained_prompts:
                log.info(f"{common} prompts of the {name} data are also trained on, and are left out of it.")
            else:
                log.warning(f"{common} prompts of the {name} data are also trained on, so it is not held out.")
    if objective.splits_pairs:
        corpora = {split: corpus.unpaired() for split, corpus in corpora.items()}
    return config, corpora, counts


def _check_suits(config: Config, objective: Objective, corpus: Corpus, warn: bool) -> None:
    profile, from_data = corpus.profile, config.reference.mode == "data"
    warnings = objective.check(profile, batch_size=config.train.batch_size, reference_from_data=from_data)
    if warn:
        for warning in warnings:
            log.warning(warning)
        if profile.counts.get("margin") and not objective.needs.reward_head:
            log.info("The data's margins are not used. Only objective.name=reward_model reads them.")
        if objective.needs.reference and not from_data and profile.counts.get("no_ref_logp", 0) < profile.size:
            log.info("The data's reference log-probabilities are not used. To use them, set reference.mode=data.")


def stored_config(config: Config) -> Config | None:
    """Return the config that is already stored in the run's folder, or None if there is none."""
    stored = RunFolder(Path(config.out or "").expanduser()).config_file
    return load_config(stored) if stored.exists() else None


def _holdout(config: Config, corpus: Corpus, resumes: bool) -> float:
    fraction = config.eval.holdout
    if fraction is None:
        # A run keeps the split that it began with, whatever the default was then.
        fraction = began.eval.holdout if resumes and (began := stored_config(config)) else None
        if fraction is None:
            fraction = data.default_holdout(corpus, FEWEST_PROMPTS)
        if not fraction:
            log.info("Too little data to hold some out. For validation and a verdict, set eval.holdout or eval.data.")
    return fraction


def _held_out(config: Config, corpus: Corpus) -> dict[str, Corpus]:
    if not (fraction := config.eval.holdout):
        return {}
    train, held_out = data.split_holdout(corpus, fraction, config.eval.holdout_seed(config.train))
    log.info(f"Holding out {len(held_out)} of {len(corpus)} examples for validation (eval.holdout).")
    return {"train": train, "val": held_out}

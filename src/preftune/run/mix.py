"""The further sources of a run, from `mix` and `train.rehearse`: read and checked before any weights load."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from preftune import data
from preftune.config import Config
from preftune.core.console import log
from preftune.core.errors import InputError
from preftune.core.types import prompt_key
from preftune.data import Corpus, DataConfig
from preftune.data.prompts import Prompts, read_prompts
from preftune.models.source import ModelSource
from preftune.objectives import Objective, build_objective
from preftune.run.settings import mix_data, mix_objective, named_for
from preftune.setup.arguments import InMemory
from preftune.setup.policy import read_for
from preftune.setup.sampling import thought_splitter
from preftune.training import rehearsal
from preftune.training.batches import CorpusBatches
from preftune.training.config import REHEARSAL, MixConfig, TrainConfig
from preftune.training.rehearsal import RehearsalBatches


@dataclass(frozen=True)
class MixInputs:
    """One further source, with every default decided."""

    objective: Objective
    corpus: Corpus
    weight: float
    batch_size: int
    data: DataConfig
    prompts: Prompts | None = None  # rehearsal's, which the starting model is yet to answer
    answer_tokens: int = 0  # the most in such an answer

    def batches(self, train: TrainConfig, steps: int) -> CorpusBatches:
        """Return a batch for each of the run's steps. The source starts again when it runs out."""
        own = train.with_values(batch_size=self.batch_size, limit=None, epochs=None, max_steps=steps)
        if self.prompts is not None:
            return RehearsalBatches(self.prompts, own, self.answer_tokens)
        return CorpusBatches(self.corpus, own)


def read_mix(
    config: Config, objects: InMemory, source: ModelSource, tokenizer: Any, held_out: list[Corpus]
) -> dict[str, MixInputs]:
    """Read each source by its name. Prompts of `held_out` are left out, or the verdict would be on seen data."""
    keys = (
        [prompt_key(example.prompt) for corpus in held_out for example in corpus]
        if config.mix or config.train.rehearse
        else []
    )
    unseen, found = np.array(keys, np.uint64), {}
    for name, entry in config.mix.items():
        if name != REHEARSAL:
            with named_for(name):
                found[name] = _read_source(config, name, entry, objects.mix_rows.get(name), source, tokenizer, unseen)
    if config.train.rehearse:
        found[REHEARSAL] = _read_rehearsal(config, source, tokenizer, unseen)
    return found


def _read_source(
    config: Config, name: str, entry: MixConfig, rows: Any, source: ModelSource, tokenizer: Any, held_out: np.ndarray
) -> MixInputs:
    objective, settings = mix_objective(config, name), mix_data(config, name)
    corpus = read_for([source], data.prepare, settings, tokenizer, rows=rows)
    data.announce(corpus, f"mix.{name}")
    batch_size = entry.batch_size or config.train.batch_size
    for warning in objective.check(corpus.profile, batch_size=batch_size, reference_from_data=False):
        log.warning(f"mix.{name}: {warning}")
    corpus = _without(corpus, held_out, f"mix.{name}")
    corpus = corpus.unpaired() if objective.splits_pairs else corpus
    return MixInputs(objective, corpus, entry.weight or 1.0, batch_size, settings)


def _read_rehearsal(config: Config, source: ModelSource, tokenizer: Any, held_out: np.ndarray) -> MixInputs:
    if source.rewards:
        raise InputError("train.rehearse: a reward model writes no answers to keep. Remove it.")
    entry, settings = config.mix.get(REHEARSAL, MixConfig()), mix_data(config, REHEARSAL)
    with named_for(REHEARSAL):
        objective = _rehearsal_objective(entry.objective)
    if config.train.rehearse is True:  # some have a system message or several turns, which not every model takes
        settings = settings.with_values(path=str(rehearsal.PROMPTS), invalid="drop", overlong="drop")
    with named_for(REHEARSAL):
        prompts = read_for([source], read_prompts, settings, tokenizer, name="rehearsal prompts")
        prompts = prompts.within(_without(prompts.corpus, held_out, "rehearsal prompts"))
    thinks = thought_splitter(config.data, source, tokenizer).expects_thought(prompts.corpus[0].prompt.tolist())
    return MixInputs(
        objective,
        prompts.corpus,
        entry.weight or rehearsal.WEIGHT,
        entry.batch_size or max(config.train.batch_size // 2, 1),
        settings,
        prompts,
        rehearsal.THINKING_TOKENS if thinks else rehearsal.ANSWER_TOKENS,
    )


def _rehearsal_objective(given: Any) -> Objective:
    if isinstance(given, dict):
        given = {"name": rehearsal.OBJECTIVE} | given
    objective = build_objective(given or rehearsal.OBJECTIVE)
    spec = objective.spec()
    names = {entry["name"] for entry in (spec if isinstance(spec, list) else [spec])}
    if not names <= {"sft", "distill"} or (objective.distill and objective.distill.on_policy):
        raise InputError("objective: rehearsal learns the start's own answers. Use sft, or distill without on_policy.")
    return objective


def _without(corpus: Corpus, held_out: np.ndarray, name: str) -> Corpus:
    shared = np.isin(corpus.prompt_keys, held_out)
    if shared.all():
        raise InputError("every one of its prompts is held out for the verdict, so none is left. Name other data.")
    if shared.any():
        log.warning(f"{name}: {shared.sum():,} examples have a held-out prompt, so they are not trained on.")
    return corpus.select(~shared)

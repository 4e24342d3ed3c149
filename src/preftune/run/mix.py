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
from preftune.run.mix_settings import MixSource, mix_sources, named_for
from preftune.setup.arguments import InMemory
from preftune.setup.policy import read_for
from preftune.setup.sampling import thought_splitter
from preftune.training import rehearsal
from preftune.training.batches import CorpusBatches
from preftune.training.config import TrainConfig
from preftune.training.rehearsal import RehearsalBatches


@dataclass(frozen=True)
class MixInputs(MixSource):
    """One source of `mix`, with its examples."""

    corpus: Corpus
    prompts: Prompts | None = None  # rehearsal's, which the starting model is yet to answer
    answer_tokens: int = 0  # the most in such an answer

    def batches(self, train: TrainConfig, steps: int) -> CorpusBatches:
        """Return a batch for each of the run's steps. The source starts again when it runs out."""
        own = train.with_values(batch_size=self.batch_size, limit=None, epochs=None, max_steps=steps)
        if self.prompts is not None:
            return RehearsalBatches(self.prompts, own, self.answer_tokens)
        return CorpusBatches(self.corpus, own)


def read_mix(
    config: Config, objects: InMemory, model: ModelSource, tokenizer: Any, held_out: list[Corpus]
) -> dict[str, MixInputs]:
    """Read each source by its name. Prompts of `held_out` are left out, or the verdict would be on seen data."""
    if not (sources := mix_sources(config, objects)):
        return {}
    unseen, found = np.array([prompt_key(one.prompt) for corpus in held_out for one in corpus], np.uint64), {}
    for source in sources:
        with named_for(source.name):
            if source.is_rehearsal:
                found[source.name] = _read_prompts(source, config.data, model, tokenizer, unseen)
            else:
                found[source.name] = _read_examples(source, model, tokenizer, unseen)
    return found


def _read_examples(source: MixSource, model: ModelSource, tokenizer: Any, held_out: np.ndarray) -> MixInputs:
    name, objective = f"mix.{source.name}", source.objective
    corpus = read_for([model], data.prepare, source.data, tokenizer, rows=source.rows)
    data.announce(corpus, name)
    for warning in objective.check(corpus.profile, batch_size=source.batch_size, reference_from_data=False):
        log.warning(f"{name}: {warning}")
    corpus = _without(corpus, held_out, name)
    return MixInputs(**vars(source), corpus=corpus.unpaired() if objective.splits_pairs else corpus)


def _read_prompts(
    source: MixSource, main: DataConfig, model: ModelSource, tokenizer: Any, held_out: np.ndarray
) -> MixInputs:
    prompts = read_for([model], read_prompts, source.data, tokenizer, name="rehearsal prompts")
    prompts = prompts.within(_without(prompts.corpus, held_out, "rehearsal prompts"))
    thinks = thought_splitter(main, model, tokenizer).expects_thought(prompts.corpus[0].prompt.tolist())
    tokens = rehearsal.THINKING_TOKENS if thinks else rehearsal.ANSWER_TOKENS
    return MixInputs(**vars(source), corpus=prompts.corpus, prompts=prompts, answer_tokens=tokens)


def _without(corpus: Corpus, held_out: np.ndarray, name: str) -> Corpus:
    shared = np.isin(corpus.prompt_keys, held_out)
    if shared.all():
        raise InputError("every one of its prompts is held out for the verdict, so none is left. Name other data.")
    if shared.any():
        log.warning(f"{name}: not training on {shared.sum():,} of its examples, whose prompts are held out.")
    return corpus.select(~shared)

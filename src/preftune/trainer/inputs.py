"""What a Trainer is given: its sections, and the prompts, rows and rollouts of each call."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from preftune import data
from preftune.config import Config
from preftune.core.errors import InputError
from preftune.core.key_usage import Command, idle_keys
from preftune.core.section import parse_section
from preftune.core.types import Example
from preftune.data import Corpus
from preftune.data.prompts import Prompts, prepare_each
from preftune.models.source import ModelSource
from preftune.objectives import Objective
from preftune.sampling.config import SampleConfig
from preftune.sampling.rollout import Rollout, separate_examples
from preftune.setup.arguments import InMemory, with_defaults
from preftune.setup.attempts import with_attempts_for
from preftune.setup.policy import read_for

_CALL_KEYS = "count", "max_tokens", "temperature", "top_p", "min_p", "stop", "seed"


def check_sections(config: Config, objects: InMemory) -> None:
    """Refuse what only a run can use, since the user's own loop decides it."""
    if not config.model.path and objects.model is None:
        raise InputError("Trainer: no model was given. Pass model= with a folder, a hub name or a loaded model.")
    idle = idle_keys(config, Command.TRAINER)
    idle += ["optim.schedule"] if "schedule" in config.optim.model_fields_set else []  # its default is not constant
    passed = {"data.path": objects.rows, "judge": objects.judge, "callbacks": objects.callbacks or None}
    idle += [key for key, value in passed.items() if value is not None]
    if idle := [key for key in idle if (key, config.optim.schedule) != ("optim.schedule", "constant")]:
        fixes = {"optim": "Pass each step's rate to optim_step(lr=...).", "objective": "Pass it to forward_backward."}
        fix = fixes.get(idle[0].partition(".")[0], "Remove it: your loop decides that.")
        raise InputError(f"{idle[0]} has no effect on a Trainer. {fix}")
    if config.reference.mode == "precompute":
        raise InputError("reference.mode: a Trainer has no data to precompute scores for. Remove it.")


def sample_settings(config: Config, asked: Mapping[str, Any]) -> SampleConfig:
    """Return the `sample` section under one call's settings. The defaults are those of `train`, but for `count`."""
    if unknown := [key for key in asked if key not in _CALL_KEYS]:
        raise InputError(f"sample: there is no setting {unknown[0]!r}. It takes: {', '.join(_CALL_KEYS)}.")
    own = with_defaults(config, sample={"count": 1, "temperature": 1.0, "seed": config.train.seed}).sample
    return parse_section(SampleConfig, own.model_dump(exclude_unset=True) | dict(asked), "sample")


def examples_of(rollouts: Sequence[Rollout]) -> tuple[list[Example], list[list[Rollout]]]:
    """Return the rollouts as examples that share their prompts, and each example's rollouts."""
    groups: dict[tuple[int, ...], list[Rollout]] = {}
    for rollout in rollouts:
        groups.setdefault(tuple(rollout.prompt_ids), []).append(rollout)
    examples = [example for group in groups.values() for example in separate_examples(group)]
    remaining = (rollout for group in groups.values() for rollout in group)
    return examples, [[next(remaining) for _ in example.answers] for example in examples]


class Reader:
    """Tokenises each call's prompts and rows as a run would. It keeps nothing on disk."""

    def __init__(self, config: Config, source: ModelSource, tokenizer: Any) -> None:
        self.source, self.tokenizer, self._settings = source, tokenizer, config.data

    def listed(self, batch: Any, call: str) -> list[Any]:
        """Return the items of a batch, or refuse what is no batch."""
        if hasattr(batch, "columns") and hasattr(batch, "to_dict"):  # a DataFrame, which iterates over its columns
            batch = batch.to_dict("records")
        if isinstance(batch, str | bytes | Mapping | Path) or not isinstance(batch, Iterable):
            raise InputError(f"{call}: expected a list, got {type(batch).__name__}. Pass even one item in a list.")
        if not (items := list(batch)):
            raise InputError(f"{call}: the list is empty. Skip the call where there is nothing to pass.")
        return items

    def rollouts(self, batch: Any, call: str) -> list[Rollout]:
        """Return the items of a batch, or refuse one that is no rollout."""
        items = self.listed(batch, call)
        for index, item in enumerate(items):
            if not isinstance(item, Rollout):
                fix = "Flatten the lists that sample returns." if isinstance(item, list) else "Get them from sample."
                raise InputError(f"{call}: expected rollouts, and item {index} is a {type(item).__name__}. {fix}")
        return items

    def prompts(self, given: Any) -> Prompts:
        """Return a prompt for each item, also where some are the same."""
        items = self.listed(given, "sample")
        if all(isinstance(item, Mapping) and "role" in item for item in items):
            raise InputError("sample: this is one prompt's messages. Pass a list of prompts, as in [messages].")
        column = self._settings.columns.get("prompt", "prompt")
        rows = [dict(item) if isinstance(item, Mapping) else {column: item} for item in items]
        corpus = self._text_alone(read_for([self.source], prepare_each, self._settings, self.tokenizer, rows=rows))
        return Prompts(corpus, {one.source: row for one, row in zip(corpus, rows, strict=True)}, self.tokenizer)

    def rows(self, rows: list[Any], objective: Objective) -> Corpus:
        """Tokenise rows of any layout, as the objective takes them."""
        settings = with_attempts_for(objective, self._settings)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:  # the corpus keeps its files mapped
            corpus = read_for([self.source], data.prepare, settings, self.tokenizer, rows=rows, cache=Path(scratch))
        if corpus.counts.get("dropped") or corpus.counts.get("cut"):
            data.announce(corpus, "forward_backward")
        return self._text_alone(corpus)

    def _text_alone(self, corpus: Corpus) -> Corpus:
        if corpus.has_images:
            raise InputError("A Trainer reads text alone, and these rows have images. Use preftune.train for them.")
        return corpus

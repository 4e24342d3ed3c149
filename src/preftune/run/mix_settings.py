"""The settings of a run's further sources, from `mix` and `train.rehearse`. It needs no torch."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from preftune.config import Config
from preftune.core.errors import InputError
from preftune.core.section import parse_section
from preftune.data.config import DataConfig
from preftune.data.formats.fields import TEACHER_CONTEXT
from preftune.data.teacher_context import has_context_column
from preftune.objectives import Objective, build_objective
from preftune.objectives.entries import entries_of
from preftune.setup.arguments import InMemory
from preftune.setup.attempts import with_attempts_for
from preftune.training import rehearsal
from preftune.training.config import REHEARSAL, MixConfig, TrainConfig

# The `data` keys that are about the model and its limits, and so hold for the sources of `mix` too.
_SHARED_DATA_KEYS = {"template", "processor", "max_pixels", "max_tokens", "overlong", "invalid", "version"}


@dataclass(frozen=True)
class MixSource:
    """The settings of one source of `mix`, with every default filled in."""

    name: str
    objective: Objective
    data: DataConfig
    rows: Any  # from Python, in place of a path
    weight: float
    batch_size: int

    @property
    def is_rehearsal(self) -> bool:
        """Return whether this is the rehearsal source, whose prompts the starting model answers."""
        return self.name == REHEARSAL

    @property
    def uses_teacher(self) -> bool:
        """Return whether it distils from the run's teacher. Rehearsal distils from the starting model."""
        return self.objective.distill is not None and not self.is_rehearsal


def mix_sources(config: Config, objects: InMemory) -> list[MixSource]:
    """Return each further source, with rehearsal last, or refuse an entry that cannot be trained on."""
    entries, sources = dict(config.mix), []
    own = entries.pop(REHEARSAL, None)
    if own is not None and (not config.train.rehearse or own.data or REHEARSAL in objects.mix_rows):
        raise InputError(
            f"mix.{REHEARSAL} is the source that train.rehearse adds, and takes its prompts from there. "
            "Set train.rehearse, or give your own source another name."
        )
    if config.train.rehearse:
        with named_for(REHEARSAL):
            entries[REHEARSAL] = _rehearsal_entry(config.train, own or MixConfig())
    for name, entry in entries.items():
        with named_for(name):
            sources.append(_source(config, name, entry, objects.mix_rows.get(name)))
    return sources


def with_mix_contexts(config: Config, objects: InMemory) -> Config:
    """Return the config with each distilling source of `mix` set to read its `teacher_context` column."""
    entries = dict(config.mix)
    for source in mix_sources(config, objects):
        may_have = source.uses_teacher and TEACHER_CONTEXT not in source.data.columns
        with named_for(source.name):
            if may_have and has_context_column(source.data, source.rows):
                entry = entries[source.name]
                entries[source.name] = entry.with_values(columns=entry.columns | {TEACHER_CONTEXT: TEACHER_CONTEXT})
    return config if entries == config.mix else config.with_values(mix=entries)


def _rehearsal_entry(train: TrainConfig, entry: MixConfig) -> MixConfig:
    """Return the user's `mix.rehearse`, with rehearsal's prompts and its own defaults."""
    given = entry.objective or {}
    objective = {"name": rehearsal.OBJECTIVE} | given if isinstance(given, dict) else given
    built = build_objective(objective)
    names = {one["name"] for one in entries_of(built.spec())}
    if not names <= {"sft", "distill"} or (built.distill and built.distill.on_policy):
        raise InputError("objective: rehearsal learns the start's own answers. Use sft, or distill without on_policy.")
    # Some of the package's prompts have a system message or several turns, which not every model takes.
    packaged = {"path": str(rehearsal.PROMPTS), "invalid": "drop", "overlong": "drop"}
    return entry.with_values(
        data=packaged if train.rehearse is True else train.rehearse,
        objective=objective,
        weight=entry.weight or rehearsal.WEIGHT,
        batch_size=entry.batch_size or max(train.batch_size // 2, 1),
    )


def _source(config: Config, name: str, entry: MixConfig, rows: Any) -> MixSource:
    objective = build_objective(_objective_of(name, entry.objective, config.objective))
    if objective.policy_gradient or (objective.distill and objective.distill.on_policy):
        raise InputError(f"its answers come from its file, and are not sampled. Set mix.{name}.objective, such as sft.")
    own: dict[str, Any] = dict(entry.data) if isinstance(entry.data, dict) else {"path": entry.data}
    own["columns"] = own.get("columns", {}) | entry.columns
    data = parse_section(DataConfig, config.data.model_dump(include=_SHARED_DATA_KEYS) | own, "data")
    if not data.path and rows is None:
        raise InputError(f"it has no data. Set mix.{name}.data.")
    batch_size = entry.batch_size or config.train.batch_size
    return MixSource(name, objective, with_attempts_for(objective, data), rows, entry.weight or 1.0, batch_size)


def _objective_of(name: str, given: Any, main: Any) -> Any:
    """Return a source's `objective` config. Parameters without a name change those of the `main` objective."""
    if isinstance(given, Mapping) and "name" not in given:
        if isinstance(main, list | tuple):
            raise InputError(f"the run has several objectives. Say which one in mix.{name}.objective.name.")
        return entries_of(main)[0] | dict(given)
    return main if given is None else given


@contextmanager
def named_for(name: str) -> Iterator[None]:
    """Make an error in a further source name that source, and that source's keys in place of the main one's."""
    try:
        yield
    except InputError as error:
        raise InputError(in_mix(name, str(error))) from None


def in_mix(name: str, message: str) -> str:
    """Return a message about the main source as one about `mix.NAME`."""
    message = re.sub(r"(?<![\w./\\-])(data\.columns|objective(?=[.:][ \w]))", rf"mix.{name}.\1", message)
    message = message.replace(f"mix.{name}.data.columns", f"mix.{name}.columns")
    own_keys = "|".join(DataConfig.model_fields.keys() - _SHARED_DATA_KEYS)
    message = re.sub(rf"(?<![\w./\\-])data\.({own_keys})\b", rf"mix.{name}.data.\1", message)
    return message if message.startswith("mix.") else f"{'train.' if name == REHEARSAL else 'mix.'}{name}: {message}"

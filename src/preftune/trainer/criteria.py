"""The objectives that a Trainer is asked for, each with its reference and its teacher, built when first needed."""

from __future__ import annotations

import json
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Any

from preftune.config import Config
from preftune.core import world
from preftune.core.console import log
from preftune.core.errors import InputError
from preftune.core.types import DataProfile, Example, Needs
from preftune.data.formats.fields import TEACHER_CONTEXT
from preftune.models.config import LoraConfig
from preftune.objectives import Objective, build_objective
from preftune.parallel.build import build_engine
from preftune.run.inputs import other_reference
from preftune.sampling.rollout import Rollout
from preftune.scoring.engine import Engine, EngineSpec
from preftune.scoring.reference import SYNC_ALPHA, DataReference, LiveReference, Reference
from preftune.scoring.teacher import Teacher
from preftune.setup.arguments import InMemory
from preftune.setup.teacher import find_teacher
from preftune.trainer.inputs import Reader, examples_of
from preftune.training.criterion import BatchLoss, Criterion


class Criteria:
    """An objective is built once, since some keep state. Every process makes each call."""

    def __init__(self, config: Config, objects: InMemory, policy: EngineSpec, reader: Reader) -> None:
        """Find the reference and the teacher, and load no weights yet."""
        self._config, self._objects, self._policy, self._reader = config, objects, policy, reader
        self._other = other_reference(config, build_objective("sft"), policy, reader.tokenizer, world.size())
        self._teacher_spec = None
        if config.teacher.model_fields_set or objects.teacher is not None:
            self._teacher_spec = find_teacher(config, objects, policy, reader.tokenizer, world.size())
        self._by_spec: dict[str, Criterion] = {}
        self._loaded_states: dict[str, Any] = {}  # of objectives that have not been asked for since
        self._warned: set[str] = set()
        self._holds_start = True
        self._kept_start: LiveReference | None = None
        self.moving: LiveReference | None = None  # with `reference.sync_every`

    def attach(self, engine: Engine, cleanup: ExitStack) -> None:
        """Take the engine while it holds the starting weights. `cleanup` releases any model that is loaded later."""
        self._engine, self._cleanup, settings = engine, cleanup, self._config.reference
        if settings.sync_every:
            alpha = settings.sync_alpha or SYNC_ALPHA
            self.moving = LiveReference(
                engine, Needs(), is_policy=True, sync_every=settings.sync_every, sync_alpha=alpha
            )
        if self._policy.adapted or (settings.mode == "live" and self._other is None and not settings.sync_every):
            self._kept_start = LiveReference(engine, Needs(), is_policy=True)  # an adapter's copy is small

    def loss(self, asked: Any, items: list[Any]) -> BatchLoss:
        """Return an objective's loss on rows, or on rollouts."""
        criterion = self._criterion(asked)
        objective, from_data = criterion.objective, isinstance(criterion.reference, DataReference)
        batch: list[Example]
        if any(isinstance(item, Rollout) for item in items):
            batch, owners = examples_of(self._reader.rollouts(items, "forward_backward"))
            batch = [replace(example, answers=(answer,)) for example in batch for answer in example.answers]
            profile = DataProfile(len(batch), {"single": len(batch), "no_ref_logp": len(batch)}, {})
            rows = [rollout.prompt.columns for own in owners for rollout in own]
        elif objective.distill and objective.distill.on_policy:
            raise InputError("objective.on_policy: forward_backward does not sample. Pass it rollouts from sample.")
        else:
            corpus = self._reader.rows(items, objective)
            profile, criterion.max_tokens = corpus.profile, corpus.max_tokens
            batch, rows = list(corpus.unpaired() if objective.splits_pairs else corpus), items
        if objective.distill and (TEACHER_CONTEXT in self._config.data.columns or _has_context(rows)):
            raise InputError(f"A Trainer's teacher reads no {TEACHER_CONTEXT}. Remove it, or use preftune.train.")
        if objective.distill and self._teacher_spec is not None:
            self._teacher_spec.check_lengths(batch, self._policy.source)
        for warning in objective.check(profile, batch_size=len(batch), reference_from_data=from_data):
            if (first_words := " ".join(warning.split()[:4])) not in self._warned:  # the rest holds this batch's counts
                self._warned.add(first_words)
                log.warning(warning)
        return criterion.loss(criterion.annotated(batch))

    def before_update(self) -> None:
        self._holds_start = False

    def after_update(self, step: int) -> None:
        if self.moving is not None:
            self.moving.after_step(step)

    def state_dict(self) -> dict[str, Any]:
        return self._loaded_states | {key: one.objective.state_dict() for key, one in self._by_spec.items()}

    def load_state_dict(self, states: dict[str, Any]) -> None:
        self._by_spec, self._loaded_states = {}, dict(states)

    def _criterion(self, asked: Any) -> Criterion:
        objective = build_objective(asked)
        if objective.policy_gradient:
            raise InputError("objective: for a policy gradient, work out the advantages and pass loss=.")
        if objective.needs.reward_head:
            raise InputError("objective: a Trainer holds a language model. Train a reward model with preftune.train.")
        if (key := json.dumps(objective.spec())) not in self._by_spec:
            reference = self._reference(objective) if objective.needs.reference else None
            self._by_spec[key] = Criterion(
                self._engine, objective, reference, self._teacher if objective.distill else None
            )
            if key in self._loaded_states:
                objective.load_state_dict(self._loaded_states.pop(key))
        return self._by_spec[key]

    def _reference(self, objective: Objective) -> Reference:
        if self._config.reference.mode == "data":
            return DataReference()
        if self._other is not None:
            other_reference(self._config, objective, self._policy, self._reader.tokenizer, world.size())
            return self._named.reading(objective.needs)
        return (self.moving or self._start).reading(objective.needs)

    @cached_property
    def _named(self) -> LiveReference:
        assert self._other is not None
        return self._loaded(self._other)

    @cached_property
    def _start(self) -> LiveReference:
        """The model as training started: a copy of the trainable weights, or else the model loaded again."""
        policy = self._policy
        if self._kept_start is not None or self._holds_start:
            return self._kept_start or LiveReference(self._engine, Needs(), is_policy=True)
        if policy.source.loaded is not None:
            raise InputError(
                "This objective needs the starting model, whose weights have been tuned in place by now. "
                "Pass reference={'mode': 'live'} to the Trainer, which then keeps a copy."
            )
        return self._loaded(replace(policy, lora=LoraConfig(), trains=False, frozen_base=False))

    @cached_property
    def _teacher(self) -> Teacher:
        tokenizer = self._reader.tokenizer
        spec = self._teacher_spec or find_teacher(self._config, self._objects, self._policy, tokenizer, world.size())
        return spec.build(self._cleanup, lambda: self._start)

    def _loaded(self, spec: EngineSpec) -> LiveReference:
        engine = build_engine(spec, self._config.parallel)
        self._cleanup.callback(engine.release)
        return LiveReference(engine, Needs(), is_policy=False)


def _has_context(rows: list[Any]) -> bool:
    return any(isinstance(row, dict) and row.get(TEACHER_CONTEXT) for row in rows)

"""From the objective and the batch that a user passes to `forward_backward`, to that batch's loss."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from preftune.core import world
from preftune.core.console import log
from preftune.core.errors import InputError
from preftune.core.types import DataProfile, Example
from preftune.data.formats.fields import TEACHER_CONTEXT
from preftune.objectives import Objective, build_objective
from preftune.sampling.rollout import Rollout
from preftune.scoring.reference import DataReference
from preftune.trainer.inputs import Reader, examples_of
from preftune.trainer.spec import TrainerSpec, other_reference
from preftune.training.criterion import BatchLoss, Criterion


class Criteria:
    """Builds each objective once, since some keep state. Every process makes each call."""

    def __init__(self, spec: TrainerSpec, reader: Reader) -> None:
        self._spec, self._reader = spec, reader
        self._by_spec: dict[str, Criterion] = {}
        self._loaded_states: dict[str, Any] = {}  # of objectives that have not been asked for since
        self._warned: set[str] = set()

    def loss(self, asked: Any, items: list[Any], build: Callable[[Objective], Criterion]) -> BatchLoss:
        """Return an objective's loss on rows, or on rollouts. `build` gives a new objective its frozen models."""
        criterion = self._criterion(asked, build)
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
        if objective.distill and (TEACHER_CONTEXT in self._spec.config.data.columns or _has_context(rows)):
            raise InputError(f"A Trainer's teacher reads no {TEACHER_CONTEXT}. Remove it, or use preftune.train.")
        if objective.distill and self._spec.teacher is not None:
            self._spec.teacher.check_lengths(batch, self._spec.policy.source)
        for warning in objective.check(profile, batch_size=len(batch), reference_from_data=from_data):
            if (first_words := " ".join(warning.split()[:4])) not in self._warned:  # the rest holds this batch's counts
                self._warned.add(first_words)
                log.warning(warning)
        return criterion.loss(criterion.annotated(batch))

    def state_dict(self) -> dict[str, Any]:
        """Return each objective's state, by its config as JSON."""
        return self._loaded_states | {key: one.objective.state_dict() for key, one in self._by_spec.items()}

    def load_state_dict(self, states: dict[str, Any]) -> None:
        """Restore those states. Each objective takes its own when it is next asked for."""
        self._by_spec, self._loaded_states = {}, dict(states)

    def _criterion(self, asked: Any, build: Callable[[Objective], Criterion]) -> Criterion:
        objective = build_objective(asked)
        if objective.policy_gradient:
            raise InputError("objective: for a policy gradient, work out the advantages and pass loss=.")
        if objective.needs.reward_head:
            raise InputError("objective: a Trainer holds a language model. Train a reward model with preftune.train.")
        if (key := json.dumps(objective.spec())) not in self._by_spec:
            if objective.needs.reference:  # `reference.path` may not suit this objective
                other_reference(self._spec.config, objective, self._spec.policy, self._spec.tokenizer, world.size())
            self._by_spec[key] = build(objective)
            if key in self._loaded_states:
                objective.load_state_dict(self._loaded_states.pop(key))
        return self._by_spec[key]


def _has_context(rows: list[Any]) -> bool:
    return any(isinstance(row, dict) and row.get(TEACHER_CONTEXT) for row in rows)

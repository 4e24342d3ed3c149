"""The frozen models that a Trainer compares its own with: the reference and the teacher."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property

from preftune.core import world
from preftune.core.errors import InputError
from preftune.core.types import Needs
from preftune.models.config import LoraConfig
from preftune.parallel.build import build_engine
from preftune.scoring.engine import Engine, EngineSpec
from preftune.scoring.reference import SYNC_ALPHA, DataReference, LiveReference, Reference
from preftune.scoring.teacher import Teacher
from preftune.setup.arguments import InMemory
from preftune.setup.teacher import find_teacher
from preftune.trainer.spec import TrainerSpec


class FrozenModels:
    """Builds each frozen model when it is first needed, and once for all objectives. Every process makes each call."""

    def __init__(self, spec: TrainerSpec, engine: Engine, cleanup: ExitStack) -> None:
        """Take the engine while it holds the starting weights. `cleanup` releases any model that is loaded later."""
        self._spec, self._engine, self._cleanup = spec, engine, cleanup
        self._start: LiveReference | None = None
        self.engine_holds_start = True
        self.moving: LiveReference | None = None
        if every := spec.config.reference.sync_every:
            alpha = spec.config.reference.sync_alpha or SYNC_ALPHA
            self.moving = LiveReference(engine, Needs(), is_policy=True, sync_every=every, sync_alpha=alpha)

    def reference(self, needs: Needs) -> Reference:
        """Return the reference that the config asks for, which scores each batch as it comes."""
        if self._spec.config.reference.mode == "data":
            return DataReference()
        return (self._named or self.moving or self.start()).reading(needs)

    @cached_property
    def teacher(self) -> Teacher:
        """Return the teacher that the config names, or else the starting model."""
        spec = self._spec
        found = spec.teacher or find_teacher(spec.config, InMemory(), spec.policy, spec.tokenizer, world.size())
        return found.build(self._cleanup, self.start)

    def start(self) -> LiveReference:
        """Return the starting model: a copy of the trainable weights while they are unchanged, or else a new load."""
        policy = self._spec.policy
        if self._start is not None:
            return self._start
        if self.engine_holds_start:
            self._start = LiveReference(self._engine, Needs(), is_policy=True)
        elif policy.source.loaded is None:
            self._start = self.load(replace(policy, lora=LoraConfig(), trains=False, frozen_base=False))
        else:
            raise InputError(
                "This objective needs the starting model, whose weights have been tuned in place by now. "
                "Pass reference={'mode': 'live'} to the Trainer, which then keeps a copy."
            )
        return self._start

    def load(self, spec: EngineSpec) -> LiveReference:
        """Load another model, which stays in memory until the Trainer is closed."""
        engine = build_engine(spec, self._spec.config.parallel)
        self._cleanup.callback(engine.release)
        return LiveReference(engine, Needs(), is_policy=False)

    def load_configured(self) -> None:
        """Load the reference and the teacher that the config names now, and not at their first use."""
        _ = self._named, self._spec.teacher and self.teacher

    def after_step(self, step: int) -> None:
        """Move the reference towards the policy, if `reference.sync_every` divides `step`."""
        if self.moving is not None:
            self.moving.after_step(step)

    @cached_property
    def _named(self) -> LiveReference | None:
        return None if self._spec.reference is None else self.load(self._spec.reference)

"""The `reference` section of the config."""

from __future__ import annotations

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from preftune.core.key_usage import SAME_CONTENT, Command, Resuming, TakenBy
from preftune.core.section import Section


class ReferenceConfig(Section):
    """The settings for the reference model, with which DPO and related objectives compare the policy."""

    mode: Literal["auto", "precompute", "live", "data"] = "auto"
    """`precompute` scores before training, `live` at each step, and `data` reads `ref_logp` from the rows."""
    path: Annotated[str | None, TakenBy(Command.TRAIN | Command.ANTISLOP | Command.TRAINER), SAME_CONTENT] = None
    """Another model with the same tokenizer. Default: the model as training starts."""
    cache: Annotated[str | bool, TakenBy(Command.TUNING | Command.EVAL)] = True
    """The folder for precomputed scores; `true` is the user's cache folder, and `false` keeps none."""
    sync_every: Annotated[int | None, Resuming(Command.TRAIN | Command.TRAINER)] = Field(default=None, gt=0)
    """Move the reference towards the policy after every so many steps. It is then live."""
    sync_alpha: Annotated[float | None, Resuming(Command.TRAIN | Command.TRAINER)] = Field(default=None, gt=0, le=1)
    """The policy's share in each move. Default: 0.6."""

    @model_validator(mode="after")
    def _no_idle_keys(self) -> Self:
        if self.sync_alpha is not None and self.sync_every is None:
            raise ValueError("reference.sync_alpha has no effect without reference.sync_every")
        if self.sync_every and self.mode in ("precompute", "data"):
            raise ValueError(f"reference.sync_every needs reference.mode=live, not {self.mode}")
        if self.sync_every and self.path:
            raise ValueError("a moving reference starts from the policy: remove reference.path")
        if self.mode == "data" and self.path:
            raise ValueError("reference.mode=data loads no model: remove reference.path")
        if isinstance(self.cache, str) and (self.mode in ("live", "data") or self.sync_every):
            raise ValueError("only a precomputed reference is cached: remove reference.cache")
        return self

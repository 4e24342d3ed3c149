"""How two models are compared. The settings are frozen, and are part of the key of every result that is kept."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from preftune.data.prompts import Prompt
from preftune.objectives.traits import Traits
from preftune.sampling.sample import Sample


@dataclass(frozen=True)
class Sampling:
    """The settings with which both models answer. The defaults are greedy, with no filter."""

    max_tokens: int
    temperature: float = 0.0
    seed: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    stop: tuple[str, ...] = ()
    is_fixed: bool = False  # whether `max_tokens` bounds a thought too. Else a thought gets the tokens that it needs
    continues: bool = False  # as `Sampler.continues`
    plays: bool = False  # whether each answer is an episode, if the sampler has an environment
    until: Callable[[Prompt, Sample], bool] | None = None  # as `Sampler.until`. The prompts' keys must stand for it

    @property
    def greedy(self) -> Sampling:
        """Return the same settings for greedy decoding."""
        return replace(self, temperature=0.0, top_p=1.0, min_p=0.0)

    @property
    def section(self) -> dict[str, Any]:
        """Return these settings as keys of the config's `sample` section."""
        keys = {name: getattr(self, name) for name in ("max_tokens", "temperature", "seed", "top_p", "min_p")}
        return keys | {"stop": list(self.stop) or None}


@dataclass(frozen=True)
class Settings:
    """The settings of a comparison between two models."""

    sampling: Sampling  # of the held-out answers
    traits: Traits = field(default_factory=Traits)  # the reward to report, and the settings that advice may name
    lr: float | None = None  # that trained the model, for advice
    length_key: str = "eval.sample_tokens"  # the setting that gives the answers more tokens
    rehearsal_weight: float | None = None  # where the model was trained with rehearsal, for advice

    @property
    def identity(self) -> dict[str, Any]:
        """Return, as JSON values, those settings that can change a figure."""
        reward = {"beta": self.traits.beta, "per_token": self.traits.per_token}
        return self.sampling.section | {"is_fixed": self.sampling.is_fixed} | reward

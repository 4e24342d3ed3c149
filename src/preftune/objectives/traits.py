"""What other parts need to know of an objective: its reward, its default learning rate, and which advice applies.

All is read from the resolved `objective` config. A user's own objective is never imported for it.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from preftune.objectives.distill import Distill
from preftune.objectives.term import BUILTINS, Measure, Term

# One update moves a layer's output in proportion to its width, so a narrower model takes a higher learning rate.
_WIDTH_OF_7B, _MOST_SCALED = 4096, 10


@dataclass(frozen=True)
class Traits:
    """The facts about an objective that evaluation, advice and default settings depend on.

    An answer's reward is `beta` times the change in its log-probability, summed or, with `per_token`, averaged.
    """

    beta: float = 0.1
    per_token: bool = False
    logged_beta: float | None = None  # the factor in training's `rewards/chosen`; None where that is something else
    default_lrs: tuple[float, float] = Term.default_lrs
    keys: Mapping[str, str] = field(default_factory=dict)  # the config key of each parameter that advice may name
    judged_by: Measure = "preferences"
    distills: bool = False  # whether its aim is to come close to a teacher

    @classmethod
    def of(cls, spec: Any, uses_reference: bool = True) -> Traits:
        """Build the traits of a resolved `objective` config. A weighted sum uses its first entry that logs rewards."""
        entries = {"objective": spec}
        if isinstance(spec, list):
            entries = {f"objective.{number}": entry for number, entry in enumerate(spec)}
        terms = {key: BUILTINS.get(entry.get("name"), Term) for key, entry in entries.items()}
        key = max(terms, key=lambda key: terms[key].logs_rewards)
        entry, term = entries[key], terms[key]
        beta = float(entry.get("beta") or (1.0 if term.judged_by == "scores" else cls.beta))
        is_change = uses_reference and term.needs_reference and term.logs_rewards
        keys = {name: f"{key}.{name}" for name, value in entry.items() if value is not True}
        if not term.beta_restrains:
            keys.pop("beta", None)
        return cls(
            beta,
            per_token=bool(entry.get("length_average")) or term.always_averages_length,
            logged_beta=float(entry.get("beta_chosen") or beta) if is_change else None,
            default_lrs=term.default_lrs,
            keys=keys,
            judged_by=term.judged_by,
            distills=term is Distill,
        )

    def default_lr(self, width: int, *, lora: bool) -> float:
        """Return the default learning rate, scaled from a 7B model's to a model whose hidden size is `width`."""
        full_lr, lora_lr = self.default_lrs
        lr = lora_lr if lora else full_lr
        return float(f"{lr * min(_WIDTH_OF_7B / width, _MOST_SCALED):.2g}")

    def advice(self, *options: str) -> str:
        """Join the options that apply into one sentence of advice.

        A placeholder such as `{beta}` becomes that parameter's config key. An option is dropped if there is no such
        key.
        """
        usable = []
        for option in options:
            with suppress(KeyError):
                usable.append(option.format_map(self.keys))
        sentence = ", or ".join(usable)
        return f"{sentence[0].upper()}{sentence[1:]}."

"""How far two models are from a teacher, on held-out answers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from preftune.core.types import Divergence, Example, Needs
from preftune.evaluation.statistics import Metrics, mean_of
from preftune.evaluation.subject import Subject, stop_if_asked
from preftune.scoring.memory import within_memory
from preftune.scoring.teacher import Teacher

_BATCH_SIZE = 32


@dataclass(frozen=True)
class TeacherDivergence:
    """Measures a model's divergence from the teacher on held-out answers."""

    teacher: Teacher
    kind: Divergence

    def of(self, model: Subject, examples: Sequence[Example]) -> np.ndarray:
        """Return each example's divergence from the teacher, as a mean over its scored tokens."""
        assert model.weights.engine is not None
        found, needs = [], Needs(divergence=self.kind, logp_gradient=False)
        for start in range(0, len(examples), _BATCH_SIZE):
            stop_if_asked(model.get_sampler())
            batch = self.teacher.annotated(examples[start : start + _BATCH_SIZE])
            with model.weights.engine() as engine:
                outputs = within_memory(engine, batch, partial(engine.score, batch, needs))
            found += [float(output.divergences.mean()) for output in outputs if output.divergences is not None]
        return np.array(found)


def divergence_metrics(before: np.ndarray, after: np.ndarray, prompts: Sequence[int]) -> Metrics:
    """Return the means with their intervals. `prompts` tells which of the values belong to one prompt."""
    values = {"divergence_before": before, "divergence": after, "divergence_change": after - before}
    return {key: value for name, own in values.items() for key, value in mean_of(name, own, prompts).items()}


def divergence_outcomes(before: np.ndarray, after: np.ndarray, prompts: Sequence[int], key: str) -> dict[str, Any]:
    """Return what a sweep ranks by, as `Comparison.outcomes` does. `key` tells the data and the divergence."""
    falls, owners = (before - after).tolist(), list(prompts)
    shares = [1.0] * len(owners)
    return {"key": key, "prompts": owners, "partners": owners, "shares": shares, "summed": falls, "per_token": falls}

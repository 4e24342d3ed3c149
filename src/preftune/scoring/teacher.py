"""A teacher: the model whose distribution at each token of an answer the student is to learn."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from preftune.core.errors import RunError
from preftune.core.types import Example, Needs, TeacherOutput, Tokens, prompt_key
from preftune.models.precision import autocast
from preftune.scoring.engine import Engine
from preftune.scoring.memory import within_memory
from preftune.scoring.reference import LiveReference, Reference

STATES = Needs(reference=False, states=True)  # what a local teacher reads
# The prompts that a teacher reads in place of the student's, by the example's source and the key of its prompt.
TeacherPrompts = Mapping[tuple[str, int], Tokens]


class Teacher(ABC):
    """A model that gives its distribution at each token of an answer. Every process must make each call."""

    def __init__(self, prompts: TeacherPrompts) -> None:
        self._prompts = prompts

    @abstractmethod
    def outputs(self, batch: Sequence[Example]) -> list[TeacherOutput]:
        """Return the output for each answer of each example, on the CPU."""

    def annotated(self, batch: Sequence[Example]) -> list[Example]:
        """Return the examples with the teacher's output in each of their answers."""
        seen = [
            replace(one, prompt=self._prompts.get((one.source, prompt_key(one.prompt)), one.prompt)) for one in batch
        ]
        outputs = iter(self.outputs(seen) if batch else ())
        return [
            replace(example, answers=tuple(replace(answer, teacher=next(outputs)) for answer in example.answers))
            for example in batch
        ]


class LocalTeacher(Teacher):
    """A teacher in this process. It returns final hidden states, from which its head makes logits later."""

    def __init__(self, model: Reference, engine: Engine, prompts: TeacherPrompts) -> None:
        """Wrap `model`, which gives `token_states`. `engine` must hold the teacher's weights, to copy its head."""
        super().__init__(prompts)
        self._model, self._head, self._vocab_size = model, engine.frozen_head(), engine.spec.source.vocab_size
        self._autocast = partial(autocast, engine.device, engine.scorer.dtype)

    @classmethod
    def of(cls, model: LiveReference, prompts: TeacherPrompts) -> LocalTeacher:
        """Return a teacher that runs a frozen model at each step."""
        with model.holding() as engine:
            return cls(model.reading(STATES), engine, prompts)

    def outputs(self, batch: Sequence[Example]) -> list[TeacherOutput]:
        """Return the teacher's final states for each answer of each example."""
        for example in batch:
            if (highest := max(int(answer.tokens.max()) for answer in example.answers)) >= self._vocab_size:
                raise RunError(
                    f"An answer to {example.source} holds the id {highest}, which only pads the student's vocabulary, "
                    "and the teacher lacks it. Set sample.min_p=0.001, so that such ids are not sampled."
                )
        score, engine = partial(self._model.score, batch), self._model.engine
        return [
            TeacherOutput(states, self._logits)
            for example, output in zip(batch, within_memory(engine, batch, score) if engine else score(), strict=True)
            if output.token_states is not None
            for states in output.token_states.split([answer.length for answer in example.answers])
        ]

    def _logits(self, states: Tensor) -> Tensor:
        with self._autocast():  # a backward pass that computes a chunk again runs outside the scorer's
            return self._head.logits_as_read(states)

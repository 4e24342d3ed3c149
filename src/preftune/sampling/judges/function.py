"""The user's own function as a judge."""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from preftune.core.errors import InputError, first_line
from preftune.core.paths import file_digest
from preftune.data.prompts import Prompt
from preftune.sampling.judges import Case, Judge, JudgeFunction, Score, Verdicts

_BATCH = 64
_TRIAL_ANSWER = "Yes."


class FunctionJudge(Judge):
    """Of `(prompt, answer)` or, by those names, `(prompts, answers)`. It gets `row` or `rows` if it asks."""

    if_unreadable = "It returned None for each: check that it returns a number."

    def __init__(self, function: JudgeFunction, name: str, path: str | None) -> None:
        """`path` is the import path that it was named by. What an object from Python depends on is not known."""
        self._function, self.name = function, name
        parameters: list[str] = []
        with suppress(TypeError, ValueError):  # a built-in may have no signature
            parameters = list(inspect.signature(function).parameters)
        self._batched = parameters[1:2] in (["answers"], ["completions"])
        self._wants_row = ("rows" if self._batched else "row") in parameters[2:]
        self._wanted = "It must take a prompt (text or a list of messages) and an answer, and return a finite number."
        if self._batched:
            self._wanted = "It must take lists of prompts and answers, and return a finite number for each answer."
        if path:
            with suppress(TypeError, OSError):
                self.identity = path, file_digest(Path(inspect.getfile(inspect.unwrap(function))))

    def try_out(self, prompt: Prompt) -> None:
        self._scores([Case(prompt, (_TRIAL_ANSWER,))])

    def decide(self, cases: Sequence[Case], verdicts: Verdicts) -> None:
        size = _BATCH if self._batched else 1
        for start in range(0, len(cases), size):
            scores = self._scores(cases[start : start + size])
            for place, score in enumerate(scores, start):
                verdicts.keep(place, score)
            verdicts.advance(len(scores))

    def _scores(self, cases: Sequence[Case]) -> list[Score]:
        # Copies, since a function that appends the answer to its messages would change what is trained on.
        prompts, rows = ([copy.deepcopy(getattr(c.prompt, part)) for c in cases] for part in ("written", "columns"))
        answers = [case.texts[0] for case in cases]
        where = cases[0].prompt.example.source
        on = f"the batch that starts at {where}" if len(cases) > 1 else f"the answer {answers[0][:60]!r} to {where}"
        try:
            given: Any
            if self._batched:
                given = self._function(prompts, answers, **{"rows": rows} if self._wants_row else {})
            else:
                given = [self._function(prompts[0], answers[0], **{"row": rows[0]} if self._wants_row else {})]
            scores = [None if score is None else float(score) for score in given]
        except InputError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error).rstrip('.')}"
            raise InputError(f"{self.name} failed on {on}: {cause}. {self._wanted}") from error
        if len(scores) != len(cases):
            raise InputError(f"{self.name} returned {len(scores)} scores for {len(cases)} answers. {self._wanted}")
        if wrong := [score for score in scores if score is not None and not math.isfinite(score)]:
            raise InputError(f"{self.name} returned {wrong[0]} for {on}. {self._wanted}")
        return scores

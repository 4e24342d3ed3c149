"""The user's own function as a judge."""

from __future__ import annotations

import inspect
import json
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import cycle, groupby, islice
from numbers import Real
from pathlib import Path
from statistics import fmean
from typing import Any

from preftune.core.console import log
from preftune.core.errors import InputError
from preftune.core.paths import file_digest
from preftune.core.user_code import FAILURES, described, name_of, started
from preftune.data.prompts import Prompt, Prompts
from preftune.sampling.judges import Case, Judge, Score, ScoreSink
from preftune.sampling.judges.arguments import WatchedMessages, gets_messages, value_of
from preftune.sampling.judges.signature import AnswerForm, Signature, read_signature
from preftune.sampling.sample import Sample

_BATCH = 64
_LARGEST_SCORE = 1e15  # its square still fits into fp32
_TRIAL_ANSWER = Sample([0], "Yes.", True)


class _Unheard:
    """Receives the scores of a trial, and logs nothing."""

    step: tuple[int, int] | None = None

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *arguments: None


class FunctionJudge(Judge):
    """A judge that calls the user's Python function."""

    if_unreadable = "It returned None for each: check that it returns a number."
    wanted = ""  # how it is called, for messages, where the signature does not say
    plays = False  # whether its answers are episodes

    def __init__(self, function: Callable[..., Any], name: str, path: str | None, concurrency: int) -> None:
        """Wrap a function. `path` is its import path, or None if it was passed as an object."""
        self._function, self.name, self.label, self._concurrency = function, name, name_of(function), concurrency
        self._signature: Signature | None = None
        self._columns: list[str] = []
        self._watched: list[WatchedMessages] = []  # the answers of the last trial
        if path:
            with suppress(TypeError, OSError):
                self.identity = path, file_digest(Path(inspect.getfile(inspect.unwrap(function))))

    def bind(self, prompts: Sequence[Prompt]) -> Signature:
        """Read the signature once, by the columns of the prompts that it first meets."""
        if self._signature is None:
            rows = prompts.columns.values() if isinstance(prompts, Prompts) else (one.columns for one in prompts)
            self._columns = list({str(key): None for row in rows for key in row})
            self._signature = read_signature(self._function, self._columns, self.name)
            self.sees_repeats = self._signature.is_trl
        return self._signature

    def try_out(self, prompts: Sequence[Prompt]) -> None:
        """Call it on a made-up answer. That also shows whether its `completions` are to be text or messages."""
        first = self.bind(prompts)
        if self.plays:  # a made-up episode would lack the calls that it may count on
            return
        case = Case(prompts[0], (_TRIAL_ANSWER,))
        failure = self._trial(case)
        takes_text = any(one.was_read_as_text and not one.was_opened for one in self._watched)
        misfits = failure is not None and isinstance(failure.__cause__, TypeError | AttributeError | KeyError)
        if (misfits or takes_text) and first.answer_name in ("completion", "completions"):
            form: AnswerForm = "plain" if gets_messages(first, case) else "messages"
            self._signature = read_signature(self._function, self._columns, self.name, form)
            if self._trial(case) is None:
                log.info(f"{self.name} ({self.label}): {self._passed_as(case)}, since that is how it reads them.")
                return
            self._signature = first
        if failure:
            raise failure

    def _trial(self, case: Case) -> InputError | None:
        self._watched.clear()
        try:
            self.decide([case], _Unheard())
        except InputError as error:
            return error
        return None

    def _passed_as(self, case: Case) -> str:
        assert self._signature is not None
        shape = "a list of messages" if gets_messages(self._signature, case) else "text"
        return f"in `{self._signature.answer_name}`, each answer is {shape}"

    @property
    def reads_environments(self) -> bool:
        """Return whether the function uses `environments`, as a parameter or through `**kwargs`."""
        with suppress(TypeError, ValueError):
            if "environments" in inspect.signature(self._function).parameters:
                return True
        own = inspect.unwrap(getattr(self._function, "func", self._function))
        code = getattr(own, "__code__", None) or getattr(type(own).__call__, "__code__", None)
        return code is not None and "environments" in code.co_consts

    def decide(self, cases: Sequence[Case], verdicts: ScoreSink) -> None:
        """Call the function on the cases, and pass on its scores."""
        signature = self.bind([case.prompt for case in cases])
        running: deque[tuple[list[int], Future[Any]]] = deque()

        def settle(most: int) -> None:
            while running and (len(running) > most or running[0][1].done()):
                indices, future = running.popleft()
                scores: dict[int, list[float]] = {index: [] for index in indices}
                for index, score in zip(indices, self._scores(future, cases, indices, verdicts), strict=True):
                    scores[index] += [] if score is None else [score]
                for index, own in scores.items():  # an answer that filled up its group has several
                    verdicts.keep(index, None if not own else own[0] if len(set(own)) == 1 else fmean(own))
                verdicts.advance(len(scores))

        for indices in _batches(cases, signature, self.group_size, verdicts.step is not None):
            given = {
                source: self._argument(source, cases, indices, verdicts)
                for source in (*signature.positional, *signature.keywords.values())
            }
            keywords = {name: given[source] for name, source in signature.keywords.items()}
            running.append((indices, started(self._function, *map(given.get, signature.positional), **keywords)))
            settle(self._concurrency - 1)
        settle(0)

    def _argument(self, source: str, cases: Sequence[Case], indices: list[int], verdicts: ScoreSink) -> Any:
        assert self._signature is not None
        if source == "log_metric":
            return verdicts.log_metric
        if source == "log_extra":
            return partial(_log_column, verdicts, indices)
        if source == "trainer_state":
            from transformers import TrainerState

            done, steps = verdicts.step or (0, 1)
            return TrainerState(global_step=done, max_steps=steps)
        values = [value_of(source, cases[index], self._signature) for index in indices]
        if source == "answer" and cases[0].answers[0] is _TRIAL_ANSWER and isinstance(values[0], list):
            values = list(map(WatchedMessages, values))
            self._watched += values
        return values if self._signature.takes_lists else values[0]

    def _scores(
        self, future: Future[Any], cases: Sequence[Case], indices: list[int], verdicts: ScoreSink
    ) -> list[Score]:
        assert self._signature is not None
        takes_lists, first = self._signature.takes_lists, cases[indices[0]]
        where = first.prompt.example.source
        on = (
            f"the batch that starts at {where}"
            if len(indices) > 1
            else f"the answer {first.texts[0][:60]!r} to {where}"
        )
        on = f"a made-up trial answer to {where}" if first.answers[0] is _TRIAL_ANSWER else on
        wanted = "It must take a prompt (text or a list of messages) and an answer, and return a number."
        if takes_lists:
            wanted = "It must take lists of prompts and answers, and return a list with a number for each answer."
        if self._signature.answer_name:
            wanted += f" Here, {self._passed_as(first)}."
        wanted = self.wanted or wanted
        try:
            given = future.result()
            if takes_lists and isinstance(given, Mapping | set | frozenset | str | bytes):
                raise TypeError(f"it returned a {type(given).__name__}")
            scores = [self._score(one, verdicts) for one in (given if takes_lists else [given])]
        except InputError:
            raise
        except FAILURES as error:
            fix = wanted if isinstance(error, TypeError | ValueError | LookupError | AttributeError) else "Mend it."
            raise InputError(f"{self.name} failed on {on}: {described(error)}. {fix}") from error
        if len(scores) != len(indices):
            raise InputError(f"{self.name} returned {len(scores)} scores for {len(indices)} answers. {wanted}")
        if wrong := [score for score in scores if score is not None and not abs(score) <= _LARGEST_SCORE]:
            raise InputError(
                f"{self.name} returned {wrong[0]} for {on}. A score lies between {-_LARGEST_SCORE:g} and "
                f"{_LARGEST_SCORE:g}. For no verdict, return None."
            )
        return scores

    def _score(self, given: Any, verdicts: ScoreSink) -> Score:
        if isinstance(given, Mapping):  # as in verl
            for name, value in given.items():
                if name != "score" and isinstance(value, Real):
                    verdicts.log_metric(f"rewards/{self.label}/{name}", float(value))
            given = given["score"]
        if given is None or (self.sees_repeats and math.isnan(given)):  # to TRL, NaN is None
            return None
        return float(given)


def _log_column(verdicts: ScoreSink, indices: list[int], column: str, values: Sequence[Any]) -> None:
    for index, value in zip(indices, values, strict=True):
        own = json.dumps(value, default=lambda part: part.tolist() if hasattr(part, "tolist") else str(part))
        verdicts.log_extra(index, column, json.loads(own))


def _batches(cases: Sequence[Case], signature: Signature, group_size: int, in_run: bool) -> Iterator[list[int]]:
    """Yield the indices of the cases for each call. As in TRL, a function of its kind gets a step's answers at once.

    It may count on groups of `group_size`. A smaller one, such as a held-out prompt's, is filled up with repeats.
    """
    if not signature.is_trl:
        size = _BATCH if signature.takes_lists else 1
        yield from (list(range(len(cases))[start : start + size]) for start in range(0, len(cases), size))
        return
    batch: list[int] = []
    for _, members in groupby(range(len(cases)), lambda index: id(cases[index].prompt)):
        group = list(members)
        batch += islice(cycle(group), max(len(group), group_size))
        if len(batch) >= _BATCH and not in_run:
            yield batch
            batch = []
    if batch:
        yield batch

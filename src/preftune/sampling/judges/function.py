"""The user's own function as a judge."""

from __future__ import annotations

import copy
import inspect
import json
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

from preftune.core.errors import InputError
from preftune.core.paths import file_digest
from preftune.core.pictures import open_picture
from preftune.core.user_code import FAILURES, described, name_of, started
from preftune.data.prompts import Prompt, Prompts
from preftune.sampling.judges import Case, Judge, Score, Verdicts, seen_prompt
from preftune.sampling.judges.signature import Signature, read_signature
from preftune.sampling.sample import Sample

_BATCH = 64
_LARGEST_SCORE = 1e15  # its square still fits into fp32
_TRIAL_ANSWER = Sample([0], "Yes.", True)


class _Unheard:
    """Takes a trial's verdicts."""

    step: tuple[int, int] | None = None

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *arguments: None


class FunctionJudge(Judge):
    if_unreadable = "It returned None for each: check that it returns a number."
    wanted = ""  # how it is called, for messages, where the signature does not say
    plays = False  # whether its answers are episodes

    def __init__(self, function: Callable[..., Any], name: str, path: str | None, concurrency: int) -> None:
        """`path` is the import path that it was named by. What an object from Python depends on is not known."""
        self._function, self.name, self.label, self._concurrency = function, name, name_of(function), concurrency
        self._signature: Signature | None = None
        if path:
            with suppress(TypeError, OSError):
                self.identity = path, file_digest(Path(inspect.getfile(inspect.unwrap(function))))

    def bind(self, prompts: Sequence[Prompt]) -> Signature:
        """Once, by the columns of the prompts that it first meets."""
        if self._signature is None:
            rows = prompts.columns.values() if isinstance(prompts, Prompts) else (one.columns for one in prompts)
            columns = {str(key): None for row in rows for key in row}
            self._signature = read_signature(self._function, columns, self.name)
            self.sees_repeats = self._signature.is_trl
        return self._signature

    def try_out(self, prompts: Sequence[Prompt]) -> None:
        self.bind(prompts)
        if not self.plays:  # a made-up episode would lack the calls that it may count on
            self.decide(
                [Case(prompts[0], (_TRIAL_ANSWER,))] * (self.group_size if self.sees_repeats else 1), _Unheard()
            )

    @property
    def reads_environments(self) -> bool:
        """Some take it from their `**kwargs`."""
        with suppress(TypeError, ValueError):
            if "environments" in inspect.signature(self._function).parameters:
                return True
        own = inspect.unwrap(getattr(self._function, "func", self._function))
        code = getattr(own, "__code__", None) or getattr(type(own).__call__, "__code__", None)
        return code is not None and "environments" in code.co_consts

    def decide(self, cases: Sequence[Case], verdicts: Verdicts) -> None:
        signature = self.bind([case.prompt for case in cases])
        running: deque[tuple[range, Future[Any]]] = deque()

        def settle(most: int) -> None:
            while running and (len(running) > most or running[0][1].done()):
                places, future = running.popleft()
                for place, score in zip(places, self._scores(future, cases, places, verdicts), strict=True):
                    verdicts.keep(place, score)
                verdicts.advance(len(places))

        for places in _batches(cases, signature, verdicts.step is not None):
            given = {
                source: self._argument(source, cases, places, verdicts)
                for source in (*signature.positional, *signature.keywords.values())
            }
            keywords = {name: given[source] for name, source in signature.keywords.items()}
            running.append((places, started(self._function, *map(given.get, signature.positional), **keywords)))
            settle(self._concurrency - 1)
        settle(0)

    def _argument(self, source: str, cases: Sequence[Case], places: range, verdicts: Verdicts) -> Any:
        assert self._signature is not None
        if source == "log_metric":
            return verdicts.log_metric
        if source == "log_extra":
            return partial(_log_column, verdicts, places)
        if source == "trainer_state":
            from transformers import TrainerState

            done, steps = verdicts.step or (0, 1)
            return TrainerState(global_step=done, max_steps=steps)
        values = [_value(source, cases[place], self._signature.is_trl) for place in places]
        return values if self._signature.takes_lists else values[0]

    def _scores(self, future: Future[Any], cases: Sequence[Case], places: range, verdicts: Verdicts) -> list[Score]:
        assert self._signature is not None
        takes_lists, first = self._signature.takes_lists, cases[places[0]]
        where = first.prompt.example.source
        on = (
            f"the batch that starts at {where}" if len(places) > 1 else f"the answer {first.texts[0][:60]!r} to {where}"
        )
        on = f"a made-up trial answer to {where}" if first.answers[0] is _TRIAL_ANSWER else on
        wanted = "It must take a prompt (text or a list of messages) and an answer, and return a number."
        if takes_lists:
            wanted = "It must take lists of prompts and answers, and return a list with a number for each answer."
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
        if len(scores) != len(places):
            raise InputError(f"{self.name} returned {len(scores)} scores for {len(places)} answers. {wanted}")
        if wrong := [score for score in scores if score is not None and not abs(score) <= _LARGEST_SCORE]:
            raise InputError(
                f"{self.name} returned {wrong[0]} for {on}. A score lies between {-_LARGEST_SCORE:g} and "
                f"{_LARGEST_SCORE:g}. For no verdict, return None."
            )
        return scores

    def _score(self, given: Any, verdicts: Verdicts) -> Score:
        if isinstance(given, Mapping):  # as in verl
            for name, value in given.items():
                if name != "score" and isinstance(value, Real):
                    verdicts.log_metric(f"rewards/{self.label}/{name}", float(value))
            given = given["score"]
        if given is None or (self.sees_repeats and math.isnan(given)):  # to TRL, NaN is None
            return None
        return float(given)


def _log_column(verdicts: Verdicts, places: range, column: str, values: Sequence[Any]) -> None:
    for place, value in zip(places, values, strict=True):
        own = json.dumps(value, default=lambda part: part.tolist() if hasattr(part, "tolist") else str(part))
        verdicts.log_extra(place, column, json.loads(own))


def _batches(cases: Sequence[Case], signature: Signature, in_run: bool) -> Iterator[range]:
    """As in TRL, a function of its kind gets a step's answers in one call, and never part of a group."""
    size, start = (len(cases) if signature.is_trl and in_run else _BATCH) if signature.takes_lists else 1, 0
    while start < len(cases):
        stop = min(start + size, len(cases))
        while signature.is_trl and stop < len(cases) and cases[stop].prompt is cases[stop - 1].prompt:
            stop += 1
        yield range(start, stop)
        start = stop


def _value(source: str, case: Case, is_trl: bool) -> Any:
    """Copies, since a function that appends the answer to its messages would change what is trained on."""
    prompt, (answer,), _ = case
    if source == "answer":
        is_chat = is_trl and not isinstance(prompt.written, str)
        return copy.deepcopy(answer.turns) if is_chat or (is_trl and answer.episode) else answer.text
    if source == "completion_ids":
        return list(answer.tokens)
    if source == "environments":
        return case.environment
    if source == "prompt" and answer.episode:
        messages = copy.deepcopy(seen_prompt(prompt, answer))
        return messages[-1]["content"] if isinstance(prompt.written, str) and not is_trl else messages
    if source in ("prompt", "row"):
        return copy.deepcopy(prompt.written if source == "prompt" else prompt.columns)
    column, row = source.removeprefix("column:"), prompt.columns
    if column == "ground_truth" and column not in row and isinstance(row.get("reward_model"), Mapping):
        row = row["reward_model"]  # where verl's files hold it
    given = row.get(column)
    if column in ("image", "images") and prompt.example.pictures and not _are_paths(given):  # as a Dataset gives them
        pictures = list(map(open_picture, prompt.example.pictures))
        return pictures if isinstance(given, list) else pictures[0]
    return copy.deepcopy(row.get(column, {} if column == "extra_info" else None))


def _are_paths(given: Any) -> bool:
    return all(isinstance(one, str) for one in (given if isinstance(given, list) else [given]))

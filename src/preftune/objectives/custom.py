"""Imports a user's own objective, names it, and tests it before a run."""

from __future__ import annotations

import functools
import importlib
import inspect
import os
import sys
import typing
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from pydantic import PydanticUserError, create_model

from preftune.core.errors import InputError, did_you_mean, first_line
from preftune.core.tensors import torch
from preftune.core.types import Answer, Example, Scores, Totals
from preftune.core.user_code import FAILURES, described
from preftune.objectives.answers import Answers
from preftune.objectives.metrics import Losses
from preftune.objectives.pairwise import PairObjective
from preftune.objectives.term import Positive, Term

# Lambdas and local definitions have no import path. This process can still build them again from a spec.
_UNIMPORTABLE: dict[str, object] = {}


def load(path: str, key: str) -> object:
    """Import and return the object at `module:name`. `key` is the config key to name in errors."""
    if path in _UNIMPORTABLE:
        return _UNIMPORTABLE[path]
    module_name, _, attribute = path.partition(":")
    if "<" in attribute or "#" in attribute:
        raise InputError(
            f"{key}: {path} was defined inside another program and cannot be imported. Pass it from Python, "
            "or move it to the top level of a module."
        )
    if not all(part.isidentifier() for part in [*module_name.split("."), *attribute.split(".")]):
        raise InputError(f"{key}: {path!r} is no import path. Write my_losses:my_loss for my_losses.py.")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # last, so that a stray file cannot hide an installed package
    importlib.invalidate_caches()
    try:
        found: object = importlib.import_module(module_name)
    except FAILURES as error:
        raise InputError(
            f"{key}: cannot import {module_name}, which must be installed or in the current folder "
            f"({described(error)})."
        ) from error
    for part in attribute.split("."):
        if not hasattr(found, part):
            choices = [name for name in dir(found) if not name.startswith("_")]
            raise InputError(f"{key}: {module_name} has no {attribute}. {did_you_mean(part, choices)}")
        found = getattr(found, part)
    return found


def import_path(definition: Any) -> str:
    """Return the path that `load` turns back into this function or class."""
    path = f"{definition.__module__}:{definition.__qualname__}"
    found: object = sys.modules.get(definition.__module__)
    for part in definition.__qualname__.split("."):
        found = getattr(found, part, None)
    if found is definition:
        return path
    # A definition that was replaced under its name must not be mistaken for its successor.
    number = 1 if "<" in path else 2
    while True:
        name = path if number == 1 else f"{path}#{number}"
        if _UNIMPORTABLE.setdefault(name, definition) is definition:
            return name
        number += 1


class _FunctionObjective(PairObjective):
    function: ClassVar[Callable[..., Losses]]
    keywords: ClassVar[tuple[str, ...]]

    beta: Positive = 1.0  # without a beta of its own, a function's logged rewards are plain log-ratios

    def idle(self) -> dict[str, str]:
        unused = {} if "beta" in self.keywords else {"beta": "the function has no such parameter"}
        return super().idle() | unused

    def loss(self, chosen: Answers, rejected: Answers) -> Losses:
        return type(self).function(chosen, rejected, **{name: getattr(self, name) for name in self.keywords})


def term_class(definition: object, key: str) -> type[Term]:
    """Return the `Term` subclass for a user's function or class, or raise `InputError` if it is not a valid
    objective.
    """
    if not (inspect.isfunction(definition) or (isinstance(definition, type) and issubclass(definition, Term))):
        raise InputError(
            f"{key}: expected an objective's name, an import path such as my_losses:my_loss, a function of "
            f"(chosen, rejected), or a subclass of PairObjective or UnpairedObjective; got {definition!r}."
        )
    try:
        term = definition if isinstance(definition, type) else _from_function(definition)
        term.model_rebuild()
    except (NameError, PydanticUserError) as error:
        raise InputError(
            f"{key}: a parameter of {definition.__name__} has a type that a config cannot hold "
            f"({first_line(error).partition('. ')[0]}). Use numbers, strings, booleans or lists of those."
        ) from None
    if inspect.isabstract(term):
        raise InputError(f"{key}: {term.__name__} needs a `loss` method.")
    for name in {"name", "weight"}.intersection(term.model_fields):
        raise InputError(f"{key}: a parameter cannot be called `{name}`, which the config uses. Rename it.")
    return term


@functools.cache
def _from_function(function: Any) -> type[Term]:
    parameters = list(inspect.signature(function).parameters.values())
    positional = [p for p in parameters[:2] if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    named = [p for p in parameters[2:] if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    if len(positional) < 2 or len(named) < len(parameters[2:]):
        raise InputError(
            f"The objective {function.__name__} must take (chosen, rejected) and then only named parameters."
        )
    for parameter in named:
        name = parameter.name
        taken = name != "beta" and (hasattr(_FunctionObjective, name) or name in PairObjective.model_fields)
        if taken or name.startswith("_"):
            raise InputError(f"The objective {function.__name__} cannot call a parameter `{name}`. Rename it.")
    fields: dict[str, Any] = {p.name: (_type_of(p, function), _default_of(p)) for p in named}
    term = create_model(function.__name__, __base__=_FunctionObjective, **fields)
    term.function, term.keywords = function, tuple(fields)
    return term


def _default_of(parameter: inspect.Parameter) -> Any:
    return ... if parameter.default is parameter.empty else parameter.default


def _type_of(parameter: inspect.Parameter, function: Any) -> Any:
    if parameter.name == "beta":
        return Positive
    if parameter.annotation is not parameter.empty:
        holder = type("Holder", (), {"__annotations__": {"value": parameter.annotation}})
        return typing.get_type_hints(holder, function.__globals__, include_extras=True)["value"]
    return {bool: bool, str: str, float: float, int: int | float}.get(type(parameter.default), Any)


def try_out(term: Term, name: str) -> None:
    """Run the loss on three made-up pairs, so that a mistake in it shows before any weights load."""
    try:
        term.model_dump(mode="json")
    except ValueError as error:
        raise InputError(
            f"The parameters of {name} go into the run's config, so they must be numbers, strings, booleans "
            f"or lists of those ({first_line(error)})."
        ) from None
    tokens = np.zeros(1, dtype=np.int32)
    answers = (Answer(tokens, rank=0, reward=1.0), Answer(tokens, rank=1, reward=0.0))
    batch = [Example(tokens, answers)] * 3
    logps = torch.linspace(-1, -2, 6, requires_grad=True)
    scores = Scores(
        examples=batch,
        positions=range(3),
        logps=logps,
        lengths=torch.ones(6, dtype=torch.int64),
        token_logps=logps,
        token_correct=torch.zeros(6, dtype=torch.bool),
        ref_logps=torch.full((6,), -1.5) if term.needs_reference else None,
    )
    try:
        with torch.enable_grad():
            loss = term.begin(batch, None)(scores, Totals())
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    except Exception as error:
        raise InputError(
            f"The objective {name} failed on a trial batch ({type(error).__name__}: {first_line(error)})."
        ) from error
    if not loss.requires_grad:
        raise InputError(f"The objective {name} has no gradient: its loss must depend on the answers' logp.")

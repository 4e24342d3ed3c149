"""The base of every config section, and the wording of its errors."""

from __future__ import annotations

import typing
from collections.abc import Iterator, Mapping
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from preftune.core.errors import InputError, did_you_mean
from preftune.core.foreign_keys import OURS, foreign_hint


class Section(BaseModel):
    """A frozen group of settings. The docstring under each field is its entry in the config reference."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, frozen=True)

    def with_values(self, **values: Any) -> Self:
        """Return a copy with these values, without validation.

        A dict for a section changes only the keys that it names.
        """
        for name, value in values.items():
            if isinstance(section := getattr(self, name), Section) and isinstance(value, dict):
                values[name] = section.with_values(**value)
        return self.model_copy(update=values)

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_no_number(cls, value: Any, info: ValidationInfo) -> Any:
        allowed = types_in(cls.model_fields[str(info.field_name)].annotation)
        if isinstance(value, bool) and allowed & {int, float} and bool not in allowed:
            raise ValueError(f"expected a number (got {value!r})")
        return value


S = TypeVar("S", bound=BaseModel)


def parse_section(section: type[S], values: Mapping[str, Any], prefix: str = "") -> S:
    """Build a section from `values`, or raise `InputError` that names each wrong key, starting with `prefix`."""
    try:
        return section.model_validate(values)
    except ValidationError as error:
        problems: dict[str, list[str]] = {}
        for detail in error.errors():
            owner, path = _locate(section, detail["loc"])
            key = ".".join([prefix, *path] if prefix else path)
            if detail["type"] == "extra_forbidden":
                problem = f"unknown key. {_instead_of(key, owner)}"
            elif detail["type"] == "missing":
                problem = "this key is required"
            elif detail["type"] == "value_error":
                problem = str(detail["ctx"]["error"])
            elif detail["type"] == "model_type":
                problem = f"expected a group of keys, got {detail['input']!r}"
                if key in OURS:  # transformers' `optim`
                    problem += f". {foreign_hint(key)}"
            else:
                problem = f"{detail['msg'].replace('Input should', 'should')} (got {detail['input']!r})"
            problems.setdefault(key, []).append(problem)
        lines = [(f"{key}: " if key else "") + ", or ".join(dict.fromkeys(found)) for key, found in problems.items()]
        raise InputError("\n".join(lines)) from None


def _instead_of(key: str, owner: type[BaseModel]) -> str:
    """Return a hint on what to write instead of an unknown key.

    If the key is another trainer's, its translation is preferred to a similar spelling of ours, unless that similar key
    is in the section that the user named.
    """
    section, _, word = key.rpartition(".")
    guess = did_you_mean(word, owner.model_fields)
    if section and guess.startswith("Did you mean") and not OURS.get(word, "").startswith(f"{section}."):
        return guess
    return foreign_hint(word) or foreign_hint(f"{section}_{word}") or guess


def types_in(annotation: Any) -> set[type]:
    """Return the plain types that a field's annotation is built from."""
    if typing.get_origin(annotation) is typing.Literal:
        return {type(choice) for choice in typing.get_args(annotation)}
    if arguments := typing.get_args(annotation):
        return set().union(*map(types_in, arguments))
    return {annotation} if isinstance(annotation, type) else set()


def sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    """Yield the config sections among the types of a field's annotation."""
    return (found for found in types_in(annotation) if issubclass(found, BaseModel))


def _locate(section: type[BaseModel], location: tuple[int | str, ...]) -> tuple[type[BaseModel], list[str]]:
    """Return the section that an error belongs to, and its key path without pydantic's names for union members."""
    path: list[str] = []
    is_name = False  # whether the next part names an entry in a dict of sections
    for part in map(str, location):
        path.append(part)
        if is_name:
            is_name = False
            continue
        field = section.model_fields.get(part)
        is_name = field is not None and typing.get_origin(field.annotation) is dict
        inner = next(sections_in(field.annotation), None) if field else None
        if inner is None:
            break
        section = inner
    return section, path

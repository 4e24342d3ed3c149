"""The `data` section of the config."""

from __future__ import annotations

import os
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from preftune.core.errors import did_you_mean
from preftune.core.section import Section
from preftune.data.formats.layouts import FIELDS, LAYOUTS
from preftune.data.io.values import normalize_label

PathText = Annotated[str, BeforeValidator(lambda path: os.fspath(path) if isinstance(path, os.PathLike) else path)]
VerdictValues = Annotated[
    list[bool | int | float | str], BeforeValidator(lambda given: given if isinstance(given, list | tuple) else [given])
]


class Verdicts(Section):
    """What the values in a verdict column mean."""

    first: VerdictValues
    """The value, or values, for "the first answer is better"."""
    second: VerdictValues
    """The value, or values, for "the second answer is better"."""
    tie: VerdictValues = Field(default_factory=list)
    """The value, or values, for a tie. Tied rows are skipped and counted."""

    @model_validator(mode="after")
    def _one_meaning_each(self) -> Verdicts:
        self.meanings()
        return self

    def meanings(self) -> dict[str, int]:
        """Each value's sign: negative when the first answer wins, positive when the second does."""
        found: dict[str, int] = {}
        for sign, values in ((-1, self.first), (1, self.second), (0, self.tie)):
            for value in values:
                if found.setdefault(normalize_label(value), sign) != sign:
                    raise ValueError(f"{value!r} has two meanings. List it under one of first, second and tie")
        return found


class DataConfig(Section):
    """Where the examples are, and how they become tokens."""

    path: PathText | list[PathText] | None = None
    """A file, folder, glob or hub dataset (`owner/name`), or a list of them. `PATH:SPLIT` picks a split."""
    split: str | None = None
    """The split of a hub dataset or folder, or the value of a `split` column, for paths that name none."""
    subset: str | None = None
    """The subset (configuration) of a hub dataset."""
    format: str | None = None
    """The layout of the rows, such as `pairs` or `labelled`. By default it is detected for each file."""
    columns: dict[str, str] = Field(default_factory=dict)
    """Your column for each field that has another name, as in `{prompt: query, chosen: best.text}`."""
    verdicts: Verdicts | None = None
    """For two answers beside a verdict column: the values that mean `first`, `second` and `tie`."""
    template: PathText = "auto"
    """`auto`, `chat` (the tokenizer's chat template, always), `none` (text as it is), or a Jinja file."""
    max_tokens: int | None = Field(default=None, ge=2)
    """The most tokens in a prompt plus its longest answer. By default, the model's context."""
    overlong: Literal["error", "drop", "truncate"] = "error"
    """What to do with a row over `max_tokens`. `truncate` cuts the ends of answers, never the prompt."""
    invalid: Literal["error", "drop"] = "error"
    """What to do with a malformed row."""
    limit: int | None = Field(default=None, ge=1)
    """Read only this many rows, from the start."""

    @field_validator("format")
    @classmethod
    def _known_layout(cls, name: str | None) -> str | None:
        if name is None or name == "auto":
            return None
        if name not in LAYOUTS:
            raise ValueError(f"no layout is called {name!r}. {did_you_mean(name, LAYOUTS)}")
        return name

    @field_validator("columns")
    @classmethod
    def _known_fields(cls, columns: dict[str, str]) -> dict[str, str]:
        for field, column in columns.items():
            if field in FIELDS:
                continue
            if column in FIELDS:
                raise ValueError(f"preftune's name comes first and yours second: write {column}: {field}")
            raise ValueError(f"no layout has a field {field!r}. {did_you_mean(field, FIELDS)}")
        return columns

    def held_out(self, path: str | list[str]) -> DataConfig:
        """The settings for validation or test data, which `limit` does not cut."""
        return self.model_copy(update={"path": path, "limit": None})

"""The `data` section of the config."""

from __future__ import annotations

import codecs
import io
import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field, field_validator, model_validator

from preftune.core.errors import did_you_mean
from preftune.core.key_usage import Command, TakenBy
from preftune.core.section import Section
from preftune.data.formats.fields import TEACHER_CONTEXT
from preftune.data.formats.layouts import FIELDS, LAYOUTS
from preftune.data.io.values import label_key, normalize_label

T = TypeVar("T")
_READS_FILES = TakenBy(~Command.TRAINER)
PathText = Annotated[str, BeforeValidator(lambda path: os.fspath(path) if isinstance(path, os.PathLike) else path)]
ListedValues = Annotated[
    list[bool | int | float | str], BeforeValidator(lambda given: given if isinstance(given, list | tuple) else [given])
]


class Verdicts(Section):
    """The values in a verdict column that say which answer is better."""

    first: ListedValues
    """The value, or values, for "the first answer is better"."""
    second: ListedValues
    """The value, or values, for "the second answer is better"."""
    tie: ListedValues = Field(default_factory=list)
    """The value, or values, for a tie. Tied rows are skipped and counted."""

    @model_validator(mode="after")
    def _one_meaning_each(self) -> Verdicts:
        self.meanings()
        return self

    def meanings(self) -> dict[str, int]:
        """Return a sign for each normalized value: -1 if the first answer wins, 1 if the second does, 0 for a tie."""
        lists = {"first": (-1, self.first), "second": (1, self.second), "tie": (0, self.tie)}
        return _meanings(lists, normalize_label)


class Labels(Section):
    """The values in a label column that mean good, bad or no vote, if they are not the usual ones."""

    good: ListedValues = Field(default_factory=list)
    """The value, or values, for a desirable answer. `yes`, `1`, `thumbs_up`, `good` and the like need no setting."""
    bad: ListedValues = Field(default_factory=list)
    """The value, or values, for an undesirable answer."""
    skip: ListedValues = Field(default_factory=list)
    """The value, or values, for no vote. Such rows are skipped and counted, as blank ones are."""

    @model_validator(mode="after")
    def _one_meaning_each(self) -> Labels:
        self.meanings()
        return self

    def meanings(self) -> dict[str, bool | None]:
        """Return a label for each normalized value: True for good, False for bad, None for no vote."""
        return _meanings({"good": (True, self.good), "bad": (False, self.bad), "skip": (None, self.skip)}, label_key)


def _meanings(lists: dict[str, tuple[T, list[Any]]], spelling: Callable[[Any], str]) -> dict[str, T]:
    found: dict[str, T] = {}
    for meaning, values in lists.values():
        for value in values:
            if found.setdefault(spelling(value), meaning) != meaning:
                raise ValueError(f"{value!r} has two meanings. List it under one of {', '.join(lists)}")
    return found


class DataConfig(Section):
    """Where the examples are, and how they become tokens."""

    path: Annotated[PathText | list[PathText] | None, _READS_FILES] = None
    """A file, folder, glob or hub dataset (`owner/name`), or a list of them. `PATH:SPLIT` picks a split."""
    split: str | None = None
    """The split to read from paths that name none: a split of a hub dataset or folder, or a value of a `split`
    column.
    """
    subset: str | None = None
    """The subset (configuration) of a hub dataset."""
    sheet: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None
    """The name of a workbook's sheet. Default: the only one that holds a table of rows."""
    encoding: str | None = None
    """The code page of a text file that is not Unicode, such as `cp1252` (Western Europe) or `cp1254` (Turkish)."""
    format: str | None = None
    """The layout of the rows, such as `pairs` or `labelled`. By default it is detected for each file."""
    columns: dict[str, str] = Field(default_factory=dict)
    """Maps preftune's field names to your columns, where they differ, as in `{prompt: query, chosen: best.text}`."""
    verdicts: Verdicts | None = None
    """For two answers beside a verdict column: the values that mean `first`, `second` and `tie`."""
    labels: Labels | None = None
    """For one answer beside a label column: the values that mean `good`, `bad` and `skip`."""
    attempts: Literal["ranked", "labelled", "good"] | None = None
    """Whether to rank a task's attempts, label each, or keep the good ones. Default: as the objective needs."""
    min_reward: float | None = Field(default=None, allow_inf_nan=False)
    """The lowest reward at which an attempt counts as good. By default, it must be above its task's mean."""
    turns: Literal["all", "last"] = "all"
    """Which assistant turns SFT learns from a whole conversation."""
    system: str | None = None
    """A system message to add to every row that has none of its own."""
    template: PathText = "auto"
    """How to format prompts: `auto`, `chat` (always use the tokenizer's chat template), `none` (use the text as it
    is), the path of a Jinja template, or the template itself.
    """
    image_root: PathText | None = None
    """The folder that relative image paths are resolved from. Default: the data file's folder."""
    max_pixels: int = Field(default=64_000_000, ge=1)
    """The most pixels in an image. A larger one makes its row malformed. The model's processor resizes the others."""
    processor: dict[str, Any] = Field(default_factory=dict)
    """Overrides for the model's image processor, as in `{do_image_splitting: false}`. They are saved with the
    result.
    """
    max_tokens: int | None = Field(default=None, ge=2)
    """The most tokens in a prompt plus its longest answer. By default, the model's context."""
    overlong: Literal["error", "drop", "truncate"] = "error"
    """What to do with a row over `max_tokens`. `truncate` cuts the ends of answers, never the prompt."""
    invalid: Literal["error", "drop"] = "error"
    """What to do with a malformed row."""
    limit: Annotated[int | None, _READS_FILES] = Field(default=None, ge=1)
    """Read only this many rows, from the start."""
    version: Literal[1, 2, 3] = 3
    """The version of the rules that turn rows into tokens. A resumed run keeps its own; the first releases used 1."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            return None if name is None else codecs.lookup(io.TextIOWrapper(io.BytesIO(), name).encoding).name
        except (LookupError, ValueError):
            raise ValueError(f"no encoding is called {name!r}. Use a name such as cp1252, cp1250 or gbk") from None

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
            if field in FIELDS or field == TEACHER_CONTEXT:
                continue
            if column in FIELDS or column == TEACHER_CONTEXT:
                raise ValueError(f"preftune's name comes first and yours second: write {column}: {field}")
            raise ValueError(f"no layout has a field {field!r}. {did_you_mean(field, FIELDS | {TEACHER_CONTEXT})}")
        return columns

    @model_validator(mode="before")
    @classmethod
    def _rewards_make_attempts(cls, given: Any) -> Any:
        columns = given.get("columns") if isinstance(given, Mapping) else None
        if isinstance(columns, Mapping) and "reward" in columns and given.get("format") in (None, "auto"):
            return {**given, "format": "attempts"}
        return given

    @model_validator(mode="after")
    def _no_idle_keys(self) -> DataConfig:
        given = {"columns.group": self.columns.get("group"), "attempts": self.attempts, "min_reward": self.min_reward}
        idle = [key for key, value in given.items() if value is not None]
        if idle and self.format != "attempts":
            raise ValueError(f"data.{idle[0]} needs each attempt's score or success flag: set data.columns.reward")
        return self

    def as_stored(self, section: Mapping[str, Any]) -> DataConfig:
        """Return a copy with the `version` of a run's stored `data` section, or 1 if it has none."""
        return self.model_copy(update={"version": section.get("version", 1)})

    def held_out(self, path: str | list[str]) -> DataConfig:
        """Return a copy that reads validation or test data from `path`, with no `limit`."""
        return self.model_copy(update={"path": path, "limit": None})

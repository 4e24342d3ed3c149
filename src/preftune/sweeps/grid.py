"""From `--over KEY=A,B` to the settings and the folder name of each run."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import Any, cast

import xxhash
import yaml

from preftune.core.errors import InputError
from preftune.core.yaml_text import parse_yaml

Grid = dict[str, list[str]]  # each key's values, as they would follow `KEY=` in a command

_FIXED = {
    f"eval.{key}": "all runs are ranked on the same held-out data" for key in ("data", "test_data", "holdout", "seed")
}
_FIXED |= {"out": "each run gets a folder in --out", "train.max_time": "the time limit is for the whole sweep"}
_MOST_RUNS, _LONGEST_NAME = 1000, 100


@dataclass(frozen=True)
class Point:
    """One run of a sweep: its folder's name, and its values as overrides and as data."""

    name: str
    overrides: list[str]
    settings: dict[str, Any]

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Put this run's overrides before the message of an InputError."""
        try:
            yield
        except InputError as error:
            raise InputError(f"With {' '.join(self.overrides)}: {error}") from None


def grid_from_flags(flags: Sequence[str]) -> Grid:
    """Parse the `--over KEY=A,B` flags."""
    grid: Grid = {}
    for flag in flags:
        key, equals, text = flag.partition("=")
        if not (key and equals):
            raise InputError(f"--over {flag}: write KEY=A,B, such as optim.lr=1e-6,5e-6.")
        if key in grid:
            raise InputError(f"--over names {key} twice. Give all its values at once, with commas between them.")
        listed = f"[{text}]"  # so that a comma in brackets or quotes stays within its value
        parse_yaml(listed, f"--over {key}")
        items = cast(yaml.SequenceNode, yaml.compose(listed, yaml.SafeLoader)).value
        grid[key] = [
            item.value if isinstance(item, yaml.ScalarNode) else listed[item.start_mark.index : item.end_mark.index]
            for item in items
        ]
    return grid


def grid_from_python(over: Any) -> Grid:
    """Convert Python's `over=` to the text that flags would give."""
    if not isinstance(over, Mapping) or not all(isinstance(values, list | tuple | range) for values in over.values()):
        raise InputError('over: expected a list of values for each key, such as {"optim.lr": [1e-6, 5e-6]}.')
    try:
        return {
            str(key): [os.fspath(one) if isinstance(one, str | os.PathLike) else json.dumps(one) for one in values]
            for key, values in over.items()
        }
    except TypeError as error:
        raise InputError(f"over: {error}. Give values that a config file could hold.") from None


def points_of(grid: Grid) -> list[Point]:
    """Return a run for each combination of values, or refuse a key that cannot vary."""
    if not grid:
        raise InputError("Nothing to sweep was given. Add --over with a key and its values: optim.lr=1e-6,5e-6.")
    count = 1
    for key, texts in grid.items():
        if key.partition(".")[0] == "judge":
            raise InputError(f"--over {key}: all runs are ranked by the same judge, so it cannot vary.")
        if key == "eval" or key.startswith(("eval.checks", "eval.skills", "eval.temperature", "eval.sample_tokens")):
            raise InputError(f"--over {key}: all runs are checked in the same way, so it cannot vary.")
        if key in _FIXED:
            raise InputError(f"--over {key}: {_FIXED[key]}, so it cannot vary. Give it one value, without --over.")
        if not texts or "" in texts:
            raise InputError(f"--over {key}: a value is missing. Write KEY=A,B.")
        if len({json.dumps(_value(text)) for text in texts}) < len(texts):
            raise InputError(f"--over {key}: a value is given twice. Remove one.")
        count *= len(texts)
    if count > _MOST_RUNS:
        raise InputError(f"--over gives {count:,} runs, and a sweep takes at most {_MOST_RUNS:,}. Give fewer values.")
    points = []
    for combination in product(*grid.values()):
        chosen = dict(zip(grid, combination, strict=True))
        settings = {key: _value(text) for key, text in chosen.items()}
        points.append(Point(_name(settings), [f"{key}={text}" for key, text in chosen.items()], settings))
    return points


def _value(text: str) -> Any:
    try:
        return json.loads(json.dumps(parse_yaml(text, "--over")))
    except (InputError, TypeError):  # text, such as a regular expression; the config decides whether its key takes that
        return text


def _name(settings: Mapping[str, Any]) -> str:
    """Return a run's folder name. It depends only on its settings, so a resumed sweep may add or reorder values."""
    whole = "_".join(f"{key}-{value}" for key, value in sorted(settings.items()))
    safe = re.sub(r"[^A-Za-z0-9_.+-]+", "-", whole)[:_LONGEST_NAME]
    return whole if safe == whole else f"{safe.rstrip('-')}-{xxhash.xxh3_64_hexdigest(whole.encode())[:8]}"

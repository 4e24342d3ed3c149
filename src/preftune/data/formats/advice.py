"""What to tell the user about rows that fit no layout."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from preftune.data.formats.attempts import OUTCOMES
from preftune.data.formats.fields import ANSWER_FIELDS, PROMPT_FIELDS
from preftune.data.formats.labels import looks_like_labels
from preftune.data.formats.layouts import LAYOUTS
from preftune.data.formats.messages import holds_user_turn
from preftune.data.io.rows import Row
from preftune.data.io.values import is_blank, label_key, normalize_label, parse_nested

PROMPT_LIKE = (*PROMPT_FIELDS, "query", "problem", "task", "user", "text", "request", "history", "post")
_ANSWER_LIKE = re.compile("response|answer|completion|output|reply|assistant")
_NUMBERED_ANSWER = re.compile(rf"((?:{_ANSWER_LIKE.pattern}|option|candidate)_?)([01a])")

NAME_THE_COLUMNS = (
    "Name your columns in data.columns: prompt, chosen and rejected for pairs; prompt, completion and "
    "label for labelled answers; or prompt, first, second and verdict, with data.verdicts."
)
# The likelier names first.
_REWARD_LIKE = ("reward", "success", "score", "resolved", "passed", "solved", "correct", "outcome", "return", "status")
_TASK_LIKE = ("task", "group", "instance", "problem", "scenario", "question", "prompt", "case", "example")


def layout_advice(rows: Sequence[Row]) -> str:
    """Return advice on which settings would make these rows readable."""
    row = rows[0]
    if columns := attempt_columns(rows):
        return attempts_advice(columns)
    if "completions" in row and "labels" in row:
        return "`completions` with `labels` are the steps of one answer (stepwise supervision), not preferences."
    if sides := _two_answers(row):
        return _verdict_advice(rows, *sides)
    if advice := _label_advice(rows):
        return advice
    for layout in sorted(LAYOUTS.values(), key=lambda layout: layout.name != "pairs"):
        missing = [field for field in layout.required if row.get(field) is None]
        if len(missing) == 1 and len(layout.required) > 1 and set(layout.required) - {"messages", *missing}:
            state = "null" if missing[0] in row else "missing"
            return f"`{missing[0]}` is {state}. Add it, or name its column in data.columns.{missing[0]}."
    return NAME_THE_COLUMNS


def attempt_columns(rows: Sequence[Row]) -> dict[str, str]:
    """Return `data.columns` for rows that look like an agent's log (a conversation, a reward, perhaps a task), or
    `{}`.
    """
    chats = [key for key, value in rows[0].items() if holds_user_turn(parse_nested(value))]
    flat = list(map(_flattened, rows))
    keys = list(dict.fromkeys(key for row in flat for key in row))

    def named(words: Sequence[str]) -> Iterator[tuple[str, list[Any]]]:
        for word, key in product(words, keys):
            values = [row[key] for row in flat if not is_blank(row.get(key))]
            if word in re.split("[._]", key.lower()) and values:
                yield key, values

    reward = next((key for key, values in named(_REWARD_LIKE) if all(map(_is_reward, values))), None)
    if len(chats) != 1 or reward is None:
        return {}
    tasks = [(key, values) for key, values in named(_TASK_LIKE) if key != reward]
    # A column that names tasks repeats, where several attempts can be seen, and seldom holds one value alone.
    tasks.sort(key=lambda task: (not 1 < len(set(task[1])) < len(task[1]), not task[0].lower().endswith("id")))
    chat = {} if chats[0] in (*PROMPT_FIELDS, *ANSWER_FIELDS) else {"messages": chats[0]}
    return chat | ({"group": tasks[0][0]} if tasks else {}) | {"reward": reward}


def attempts_advice(columns: dict[str, str]) -> str:
    """Return a sentence that suggests these `data.columns` settings for reading the rows as attempts."""
    settings = _overrides({f"columns.{field}": column for field, column in columns.items()})
    return f"If each row is an attempt at a task and `{columns['reward']}` scores it, set {settings}"


def has_failures(rows: Sequence[Row], column: str) -> bool:
    """Return whether the column is a success flag that is false in some row."""
    values = [_flattened(row).get(column) for row in rows]
    return looks_like_labels(values) or any(OUTCOMES.get(label_key(value)) is False for value in values)


def _flattened(row: Row) -> Row:
    """Return the row's scalar values, including those one level down under keys such as `info.reward`."""
    inner = {
        f"{key}.{name}": item for key, value in row.items() if isinstance(value, dict) for name, item in value.items()
    }
    return {key: value for key, value in (row | inner).items() if isinstance(value, str | int | float)}


def _is_reward(value: Any) -> bool:
    key = label_key(value)
    return key in OUTCOMES or bool(re.fullmatch(r"-?\d+([.,]\d+)?(e[-+]\d+)?", key))


def _two_answers(row: Row) -> tuple[str, str] | None:
    """Return two column names such as `response_1` and `response_2`, or `answer_a` and `answer_b`, if the row has
    them.
    """
    for key in row:
        if found := _NUMBERED_ANSWER.fullmatch(key):
            other = found[1] + chr(ord(found[2]) + 1)
            if other in row:
                return key, other
    return None


def _verdict_advice(rows: Sequence[Row], first: str, second: str) -> str:
    """Suggest `data.columns` for rows with two numbered answers, such as `response_1` and `response_2`.

    It names a column as the winner's only if that column's values each point to one of the two answers.
    """
    answers = {"columns.first": first, "columns.second": second}
    for key in rows[0]:
        seen = {normalize_label(row.get(key)) for row in rows if not is_blank(row.get(key))}
        for one, other in ((first[-1], second[-1]), (first, second)):
            if seen & {one, other} and seen <= {one, other, "tie"}:
                verdicts = {"columns.verdict": key, "verdicts.first": one, "verdicts.second": other}
                tie = {"verdicts.tie": "tie"} if "tie" in seen else {}
                return f"If `{key}` names the winner, set {_overrides(answers | verdicts | tie)}"
    return (
        f"Set {_overrides(answers)}, name the column with the winner in data.columns.verdict, and say what its "
        "values mean in data.verdicts.first and data.verdicts.second."
    )


def _label_advice(rows: Sequence[Row]) -> str:
    """Return advice on the settings for a table of votes, if the column names say what they hold."""
    keys = [key for key in rows[0] if "id" not in key.split("_")]
    votes = [key for key in keys if looks_like_labels([row.get(key) for row in rows])]
    answered = [key for key in keys if key not in votes and _ANSWER_LIKE.search(key)]
    asked = [key for key in keys if key not in votes + answered and any(word in key for word in PROMPT_LIKE)]
    if not len(votes) == len(answered) == len(asked) == 1:
        return ""
    columns = {"prompt": asked[0], "completion": answered[0], "label": votes[0]}
    settings = {f"columns.{field}": column for field, column in columns.items() if field != column}
    return f"If `{votes[0]}` holds the votes, set {_overrides(settings)}"


def _overrides(settings: dict[str, str]) -> str:
    return shlex.join(f"data.{key}={value}" for key, value in settings.items())

"""From a file's column names to preftune's field names."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from preftune.data.formats.fields import ANSWER_FIELDS, LABEL_FIELDS, PROMPT_FIELDS, prompt_field
from preftune.data.formats.layouts import FIELDS
from preftune.data.formats.logs import SYSTEM_KEYS, logged_messages, system_content, system_key
from preftune.data.formats.messages import holds_user_turn, is_message
from preftune.data.io.rows import Row, RowError, field_name
from preftune.data.io.values import describe, parse_nested

_SYNONYMS = (PROMPT_FIELDS, ANSWER_FIELDS, LABEL_FIELDS)
_WRITTEN_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value|tool_calls)["']\s*:""")
_WRITTEN_LOG = re.compile(r"""\s*\[\s*\{\s*["'](type|lc|id|data|additional_kwargs)["']\s*:""")
_ANSWER_HOLDERS = frozenset(
    side + ending for side in ("chosen", "rejected") for ending in ("", "_response", "_messages")
).union(("first", "second"), ANSWER_FIELDS)
_CONVERSATION_HOLDERS = _ANSWER_HOLDERS.union(PROMPT_FIELDS)
_PACKED = re.compile(r"""["'](messages|conversations)["']\s*:""")
_ABSENT = object()
_MOST_NOTES = 10


class ColumnMapper:
    """A function that renames a row's columns to field names. `columns` maps each field to the user's column."""

    def __init__(self, columns: Mapping[str, str], tags: Mapping[str, str], all_text: bool, version: int) -> None:
        self.columns = columns
        self.notes: dict[str, None] = {}  # notes on what was added to rows or left out without being asked for
        self.also_read: set[str] = set()  # columns that filled a field of another name
        self._reads_logs = version > 2
        self._tags = tags  # other names for the keys and roles of messages
        self._all_text = all_text
        self._names = lru_cache(1024)(self._field_names)
        # A column that the user names hides the columns that would otherwise fill the same field.
        self._hidden = {field_name(column) for field, column in columns.items() if field != "group"}
        for synonyms in _SYNONYMS:
            if any(field in columns for field in synonyms if field != "input"):
                self._hidden.update(synonyms)
        if "instruction" in columns and "input" not in map(field_name, columns.values()):
            self._hidden.discard("input")

    def __call__(self, raw: Any) -> Row:
        if not isinstance(raw, dict):
            raise raw if isinstance(raw, RowError) else RowError(f"a row must be an object, got {describe(raw)}")
        row = {name: raw[key] for key, name in self._names(tuple(raw)).items()}
        for field, column in self.columns.items():
            row.pop(field, None)
            if (value := lookup(raw, column)) is not _ABSENT:
                row[field] = value
        for field, value in row.items():
            if type(value) is str and value.startswith(("[", "{")) and field in FIELDS:
                row[field] = self._messages_or_text(value, field)
        for field in _ANSWER_HOLDERS.intersection(row):
            _unpack(row, field)
        if self._tags:
            row = {field: self._standard_messages(value) for field, value in row.items()}
        if self._reads_logs:
            row = {field: self._logged(value) for field, value in row.items()}
            self._add_what_stands_beside(raw, row)
        return row

    def _logged(self, value: Any) -> Any:
        if not (isinstance(value, list) and value and isinstance(value[0], dict)):
            return value
        turns, closing = logged_messages(value)
        for kind in closing:
            if len(self.notes) < _MOST_NOTES:
                self.notes[f"a record after the last message ({kind[:40]}) is left out, as no model saw it"] = None
        return turns

    def _add_what_stands_beside(self, raw: dict[Any, Any], row: Row) -> None:
        """Fill `system` and `tools` from beside the messages, under any usual name and at any depth."""
        fields = [field for field in row if field in _CONVERSATION_HOLDERS and holds_user_turn(row[field])]
        holders = [(f"{field}.", row[field]) for field in ("input",) if isinstance(row.get(field), dict)]
        conversations = [row[field] for field in fields] + [
            holder["messages"] for _, holder in holders if holds_user_turn(holder.get("messages"))
        ]
        for field in fields:
            parent, dot, _ = self.columns.get(field, "").rpartition(".")
            if dot and isinstance(holder := parse_nested(lookup(raw, parent)), dict):
                holders.append((parent + dot, holder))
                if "tools" not in self.columns and not row.get("tools") and holder.get("tools"):
                    row["tools"] = holder["tools"]
        if conversations and "system" not in self.columns and not row.get("system"):
            for path, holder in (*holders, ("", {key: row[key] for key in SYSTEM_KEYS if key in row})):
                if (key := system_key(holder, conversations)) is not None:
                    row["system"] = holder[key]
                    self.also_read.add(field_name(f"{path}{key}".split(".")[0]))
                    self.notes[f"`{path}{key}` is read as the system message"] = None
                    break
        if "system" in row:
            row["system"] = system_content(row["system"])

    def _field_names(self, keys: tuple[Any, ...]) -> dict[Any, str]:
        owners: dict[str, Any] = {}
        for key in keys:
            name = field_name(key)
            if name in self._hidden or name in self.columns:
                continue
            if name in owners and name in FIELDS:
                raise RowError(
                    f"the columns `{owners[name]}` and `{key}` could both be `{name}`. "
                    f"Name one of them in data.columns.{name}"
                )
            owners[name] = key
        return {key: name for name, key in owners.items()}

    def _messages_or_text(self, cell: str, field: str) -> Any:
        """Parse messages that were saved as a string. Other JSON stays text, since an answer may be JSON."""
        written = _WRITTEN_MESSAGES.match(cell)
        if not (written or self._all_text or (self._reads_logs and _WRITTEN_LOG.match(cell))):
            return cell
        value = self._standard_messages(parse_nested(cell))
        if self._reads_logs and isinstance(value, list):
            turns, _ = logged_messages(value)
            if holds_user_turn(turns) and all(map(is_message, turns)):
                return value
        if not (written or self._all_text):
            return cell
        if is_message(value) or (isinstance(value, list) and value and all(map(is_message, value))):
            return value
        if written and self._all_text and isinstance(value, str):
            raise RowError("it starts like a list of messages but is not valid JSON. Write it as JSON", field)
        return cell

    def _standard_messages(self, value: Any) -> Any:
        if self._tags and isinstance(value, list):
            return [self._standard_messages(item) if isinstance(item, dict) else item for item in value]
        role_key, content_key = self._tags.get("role_tag", "from"), self._tags.get("content_tag", "value")
        if not (self._tags and isinstance(value, dict) and role_key in value):
            return value
        roles = (tag.removesuffix("_tag") for tag, name in self._tags.items() if name == value[role_key])
        role = next(roles, value[role_key])
        rest = {key: item for key, item in value.items() if key not in (role_key, content_key)}
        return rest | {"role": "function_call" if role == "function" else role, "content": value.get(content_key)}


def _unpack(row: Row, field: str) -> None:
    """Unpack a field that holds an object with `messages` into the row, along with its `tools` and `system`."""
    value = row[field]
    is_text = isinstance(value, str) and value[:20].lstrip().startswith("{") and _PACKED.search(value)
    packed = parse_nested(value) if is_text else value
    turns = packed.get("messages") or packed.get("conversations") if isinstance(packed, dict) else None
    if not (isinstance(turns, list) and all(map(is_message, turns))):
        return
    if is_text and (stated := prompt_field(row)):
        asked = row[stated][-1] if isinstance(row[stated], list) and row[stated] else row[stated]
        if not any(asked in (turn, turn.get("content"), turn.get("value")) for turn in turns):
            return  # the question asked for JSON, and this is the answer to it
    row[field] = turns
    for key in ("tools", "system", "chat_template_kwargs"):
        if packed.get(key):
            if row.get(key) not in (None, "", packed[key]):
                raise RowError(f"its `{key}` differs from the rest of the row's, so no prompt is shared", field)
            row[key] = packed[key]


def lookup(raw: Any, column: str) -> Any:
    """Return a column's value by its name in any letter case, or by a dotted path. A missing one gives a sentinel."""
    raw = parse_nested(raw)
    if isinstance(raw, list):
        raw = {str(index): item for index, item in enumerate(raw)}
    if not isinstance(raw, Mapping):
        return _ABSENT
    if column in raw:
        return raw[column]
    wanted = field_name(column)
    for key, value in raw.items():
        if field_name(key) == wanted:
            return value
    head, dot, rest = column.partition(".")
    return lookup(lookup(raw, head), rest) if dot else _ABSENT


def has_column(raw: Any, column: str) -> bool:
    """Return whether `lookup` finds the column in this row."""
    return lookup(raw, column) is not _ABSENT

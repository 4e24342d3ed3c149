"""Gives `data.system` to the rows that have no system message of their own."""

from __future__ import annotations

from preftune.data.formats.messages import user
from preftune.data.formats.records import Message, Record
from preftune.data.io.rows import RowError
from preftune.data.templated import Records


def with_system_message(records: Records, text: str) -> Records:
    """Yield the records, with `text` added as the system message of those that have none."""
    for location, record in records:
        yield location, record if isinstance(record, RowError) else _with_system(record, text)


def _with_system(record: Record, text: str) -> Record | RowError:
    if _has_own(record.prompt):
        return record
    if record.prompt is None or record.prompt_ids is not None or record.templated or record.final_token:
        return RowError(
            "its prompt is token ids or finished text, to which data.system cannot be added. Remove that key"
        )
    record.prompt = _opened(record.prompt, text)
    for answer in record.answers:
        if answer.own_prompt is not None and not _has_own(answer.own_prompt):
            answer.own_prompt = _opened(answer.own_prompt, text)
    return record


def _has_own(prompt: str | list[Message] | None) -> bool:
    return isinstance(prompt, list) and prompt[0]["role"] in ("system", "developer")


def _opened(prompt: str | list[Message], text: str) -> list[Message]:
    return [{"role": "system", "content": text}, *([user(prompt)] if isinstance(prompt, str) else prompt)]

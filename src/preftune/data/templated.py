"""Detects whether a file's prompts have already been through a chat template. One row's text never decides that."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import chain, groupby, islice

from preftune.data.audit.findings import Audit, Location
from preftune.data.formats.records import Record
from preftune.data.io.rows import RowError

Records = Iterator[tuple[Location, Record | RowError]]
_SAMPLE_ROWS = 200


def mark_templated(records: Records, has_markers: Callable[[str, bool], bool], audit: Audit, by_row: bool) -> Records:
    """Yield the records, marking those whose prompts have already been through a chat template.

    A file counts as templated if most of its first rows are, and a plain-text row in it that is not becomes an error.
    With `by_row`, the rule of `data.version=1`, each row is judged alone.
    """

    def looks_templated(record: Record | RowError) -> bool | None:
        """Return whether the prompt holds a template's markers, or None if it is not plain text."""
        if isinstance(record, RowError) or record.final_token or record.prompt_ids is not None:
            return None
        text = record.plain_prompt if record.images and not by_row else record.prompt
        return has_markers(text, bool(record.images)) if isinstance(text, str) else None

    for source, rows in groupby(records, lambda row: row[0][0]):
        sample = list(islice(rows, _SAMPLE_ROWS))
        marked = sum(bool(looks_templated(record)) for _, record in sample)
        templated = audit.sources[source].templated = 2 * marked > sum(isinstance(row, Record) for _, row in sample)
        for location, record in chain(sample, rows):
            if (templated or by_row) and isinstance(record, Record) and (found := looks_templated(record)) is not None:
                record.templated = found
                if found:
                    record.prompt = record.plain_prompt or record.prompt
                elif not by_row:
                    record = RowError(
                        "the file's other prompts have been through a chat template, and this one has not. "
                        "To read all alike, set data.template to chat or none"
                    )
            yield location, record

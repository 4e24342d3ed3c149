"""Whether a file's prompts have already been through a chat template. One row's text never decides that."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import chain, groupby, islice

from preftune.data.audit.findings import Audit, Location
from preftune.data.formats.records import Record
from preftune.data.io.rows import RowError

Records = Iterator[tuple[Location, Record | RowError]]
_SAMPLE_ROWS = 200


def mark_templated(records: Records, has_markers: Callable[[str], bool], audit: Audit, by_row: bool) -> Records:
    """A file is templated if most of its first rows are. `by_row` is the rule of `data.version=1`."""
    for source, rows in groupby(records, lambda row: row[0][0]):
        sample = list(islice(rows, _SAMPLE_ROWS))
        marked = sum(has_markers(text) for _, record in sample if (text := _plain_prompt(record)) is not None)
        templated = audit.sources[source].templated = 2 * marked > sum(isinstance(row, Record) for _, row in sample)
        for location, record in chain(sample, rows):
            if (templated or by_row) and isinstance(record, Record) and (text := _plain_prompt(record)) is not None:
                record.templated = has_markers(text)
                if not (record.templated or by_row):
                    record = RowError(
                        "the file's other prompts have been through a chat template, and this one has not. "
                        "To read all alike, set data.template to chat or none"
                    )
            yield location, record


def _plain_prompt(record: Record | RowError) -> str | None:
    if isinstance(record, RowError) or record.final_token or record.prompt_ids is not None:
        return None
    return record.prompt if isinstance(record.prompt, str) else None

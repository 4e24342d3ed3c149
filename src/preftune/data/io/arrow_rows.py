"""Rows from Parquet and Arrow, as plain JSON values."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import IO, Any

import pyarrow as pa

from preftune.data.io.values import LABELS, label_key, parse_literal

BATCH_ROWS, _BATCH_ROWS_WITH_BYTES = 512, 16


def batch_rows(schema: Any) -> int:
    """Return how many rows to read at once: few if they hold bytes, since images can be megabytes each."""
    return _BATCH_ROWS_WITH_BYTES if any("binary" in str(field.type) for field in schema) else BATCH_ROWS


def file_rows(stream: IO[bytes], start: bytes) -> Iterator[tuple[int, Any]]:
    """Yield the numbered rows of a Parquet file, an Arrow file or an Arrow stream, told apart by their first bytes."""
    try:
        if start.startswith(b"PAR1"):
            from pyarrow import parquet

            file = parquet.ParquetFile(stream)
            yield from arrow_rows(file.iter_batches(batch_rows(file.schema_arrow)))
        elif start.startswith(b"ARROW1"):
            table = pa.ipc.open_file(stream)
            yield from arrow_rows(map(table.get_batch, range(table.num_record_batches)))
        else:
            yield from arrow_rows(pa.ipc.open_stream(stream))
    except pa.ArrowException as error:
        raise OSError(str(error)) from error


def arrow_rows(batches: Iterable[Any]) -> Iterator[tuple[int, Any]]:
    """Yield the rows of Arrow record batches as plain values, numbered from 1."""
    number = 0
    for batch in batches:
        nested = [field for field in batch.schema if field.type.num_fields or _is_json(field.type)]
        classes = _label_classes(batch.schema)
        for start in range(0, batch.num_rows, size := batch_rows(batch.schema)):
            for row in batch.slice(start, size).to_pylist():
                for field in nested:
                    row[field.name] = _to_json_value(row[field.name], field.type)
                for column, names in classes.items():
                    row[column] = names.get(row[column], row[column])
                number += 1
                yield number, row


def _is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _to_json_value(value: Any, kind: Any) -> Any:
    if value is None:
        return None
    if _is_json(kind):
        found = parse_literal(value)
        return value if found is None and value != "null" else found
    if pa.types.is_struct(kind):
        # Arrow gives every object in a column the same keys, and fills the missing ones with null.
        return {key: _to_json_value(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if pa.types.is_map(kind):
        return {str(key): _to_json_value(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and (kind.value_type.num_fields or _is_json(kind.value_type)):
        return [_to_json_value(item, kind.value_type) for item in value]
    return value


def _label_classes(schema: Any) -> dict[str, dict[int, str | None]]:
    """Return the label that each number stands for in each `ClassLabel` column. -1 means no label."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            column: {-1: None, **_label_names(feature["names"])}
            for column, feature in features.items()
            if column in schema.names and isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    except (TypeError, KeyError, ValueError, AttributeError):
        return {}


def _label_names(names: list[str]) -> dict[int, str]:
    """Return the class names by number if all are known labels.

    They override the numbers, as class 0 may be `chosen`.
    """
    return dict(enumerate(names)) if all(label_key(name) in LABELS for name in names) else {}

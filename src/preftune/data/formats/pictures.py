"""Which pictures a row has, and where in its prompt each stands."""

from __future__ import annotations

import base64
import os
import re
from typing import Any

from preftune.data.formats.records import PICTURE, PICTURE_TAG, PICTURES_KEY, RawPicture, Record
from preftune.data.io.rows import Row, RowError
from preftune.data.io.values import describe, parse_nested

PICTURE_FIELDS = ("images", "image", "rejected_images")
PICTURE_PARTS = ("image", "image_url", "input_image")
MAX_PICTURES = 256
_URL = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_PICTURE_FILE = re.compile(r"data:image/|[^\n]{1,300}\.(png|jpe?g|webp|gif|bmp|tiff?|avif)$", re.IGNORECASE)


def picture_in_part(part: dict[str, Any]) -> Any:
    """What a part of a message holds, or None where it only marks the place."""
    given = next((part[key] for key in ("image", "image_url", "url", "path") if part.get(key)), None)
    return given.get("url", given) if isinstance(given, dict) else given


def settle_pictures(record: Record, row: Row) -> None:
    """Fill `record.pictures`, and leave one PICTURE in the prompt's text for each."""
    turns = record.prompt if isinstance(record.prompt, list) else []
    if any(PICTURES_KEY in turn for answer in record.answers for turn in answer.turns or ()):
        raise RowError("an answer holds a picture, or the answers' prompts differ in one. Only a shared prompt can")
    in_parts = [given for turn in turns for given in turn.pop(PICTURES_KEY, ())]
    if not in_parts and row.keys().isdisjoint(PICTURE_FIELDS):
        refuse_unread_pictures(record, row)
        return
    field = next((field for field in PICTURE_FIELDS[:2] if _listed(row.get(field))), "images")
    listed = _listed(row.get(field))
    for other in PICTURE_FIELDS:
        if _listed(row.get(other)) not in ([], listed):
            raise RowError(f"it differs from `{field}`, and a row's answers must share their pictures", other)
    if (listed or in_parts) and (record.final_token or record.prompt_ids is not None):
        raise RowError("pictures need a prompt of text or messages, and no final tokens or token ids", field)

    if isinstance(record.prompt, str):
        turns = [{"role": "user", "content": record.prompt}]
    if not in_parts:
        for turn in turns:
            in_parts += [None] * turn["content"].count(PICTURE_TAG)
            turn["content"] = turn["content"].replace(PICTURE_TAG, PICTURE)
    if listed and not in_parts and (asking := next((turn for turn in turns if turn["role"] == "user"), None)):
        in_parts, asking["content"] = [None] * len(listed), PICTURE * len(listed) + asking["content"]
    places, marks = sum(given is None for given in in_parts), sum(turn["content"].count(PICTURE) for turn in turns)
    if places != len(listed) or marks != len(in_parts):
        raise RowError(
            f"pictures given: {len(listed)}; places for them in the prompt: {places + marks - len(in_parts)}. "
            f"Mark each one's place with {PICTURE_TAG} or a part of the type image, or mark none",
            field,
        )
    if len(in_parts) > MAX_PICTURES:
        raise RowError(f"it has {len(in_parts):,} pictures, and the limit is {MAX_PICTURES}", field)
    if in_parts:
        record.prompt, remaining = turns, iter(listed)
        record.pictures = [RawPicture(_content(next(remaining) if one is None else one, field)) for one in in_parts]


def refuse_unread_pictures(record: Record, row: Row) -> None:
    """For a row with no column of pictures. The tag alone may be text, as in a question about SVG."""
    texts = [turn.get("content") for turn in record.prompt] if isinstance(record.prompt, list) else [record.prompt]
    if not any(isinstance(text, str) and PICTURE_TAG in text for text in texts):
        return
    said = [*texts, *(answer.text for answer in record.answers)]
    for column, value in row.items():
        first = value[0] if isinstance(value, list) and value else value
        if isinstance(first, str) and first not in said and _PICTURE_FILE.match(first):
            raise RowError(
                f"the prompt has {PICTURE_TAG}, and no picture was read. Name their column in data.columns.images",
                column,
            )


def _listed(value: Any) -> list[Any]:
    value = parse_nested(value)
    return [] if value is None or value == "" else [one or "" for one in value] if isinstance(value, list) else [value]


def _content(given: Any, field: str) -> str | bytes:
    """A path, or a file's bytes."""
    if isinstance(given, dict):  # as `datasets` stores a picture
        given = given.get("bytes") or given.get("path") or given
    if isinstance(given, bytes | bytearray):
        return bytes(given)
    if not isinstance(given, str | os.PathLike) or not (text := os.fspath(given).strip()):
        raise RowError(f"expected a path, bytes, a data URL or a PIL image, got {describe(given)}", field)
    if text.startswith("data:"):
        try:
            return base64.b64decode(text.partition(";base64,")[2])
        except ValueError:
            raise RowError("a data URL is not valid base64", field) from None
    if _URL.match(text) and not text.startswith("file://"):
        raise RowError(
            f"{describe(text)} is a URL, and none is fetched. Download the picture, and give its path", field
        )
    return str(text.removeprefix("file://"))

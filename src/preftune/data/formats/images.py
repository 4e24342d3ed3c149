"""Finds a row's images, and the position of each in its prompt."""

from __future__ import annotations

import base64
import os
import re
from typing import Any

from preftune.data.formats.records import IMAGE, IMAGE_TAG, IMAGES_KEY, RawImage, Record
from preftune.data.io.rows import Row, RowError
from preftune.data.io.values import describe, parse_nested

IMAGE_FIELDS = ("images", "image", "rejected_images")
_RARER_FIELDS: tuple[str, ...] = ("chosen_images", "decoded_image", "img", "imgs", "picture", "pictures")
_RARER_FIELDS += tuple(
    f"{stem}_{kind}{end}"
    for stem in ("image", "img")
    for kind in ("bytes", "base64", "path", "file", "url")
    for end in ("", "s")
)
_NUMBERED_FIELDS = tuple(f"image_{number}" for number in range(10))
OTHER_IMAGE_FIELDS = (*_RARER_FIELDS, *_NUMBERED_FIELDS)
IMAGE_PARTS = ("image", "image_url", "input_image")
MAX_IMAGES = 256
_URL = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_IMAGE_FILE = re.compile(r"data:image/|[^\n]{1,300}\.(png|jpe?g|webp|gif|bmp|tiff?|avif)$", re.IGNORECASE)
_INLINE = re.compile(
    r"<img>(data:image/[^<>]+|[^<>\n]{1,300}\.(?:png|jpe?g|webp|gif|bmp|tiff?|avif))</img>", re.IGNORECASE
)
_BASE64 = re.compile(r"(iVBORw0KGgo|/9j/|R0lGOD|UklGR)[A-Za-z0-9+/=\s]{40,}\Z")  # PNG, JPEG, GIF and WebP
_HOLDING_KEYS = ("image", "image_url", "bytes", "url", "path", "value", "source", "base64", "data")


def image_in_part(part: dict[str, Any]) -> Any:
    """Return the image that a message part holds, or None if the part is only a placeholder."""
    key = next((key for key in _HOLDING_KEYS if part.get(key)), None)
    if key is None:
        return None
    if isinstance(part[key], dict):
        return image_in_part(part[key]) or part[key]
    is_base64 = key in ("base64", "data") and isinstance(part[key], str) and not part[key].startswith("data:")
    return f"data:;base64,{part[key]}" if is_base64 else part[key]


def gather_images(row: Row) -> Row:
    """Return `row` with images in rarer columns copied to `images`, and those inside messages made message parts."""
    row = {field: _with_parts(value) for field, value in row.items()}
    if any(_listed(row.get(field)) for field in IMAGE_FIELDS[:2]):
        return row
    numbered = [row[field] for field in _NUMBERED_FIELDS if row.get(field) not in (None, "")]
    for given in (numbered, *(_listed(row.get(field)) for field in _RARER_FIELDS)):
        if given and all(map(_is_image, given)):
            return row | {"images": given}
    return row


def _is_image(value: Any) -> bool:
    if isinstance(value, dict):
        return image_in_part(value) is not None
    return isinstance(value, bytes) or (
        isinstance(value, str) and bool(_IMAGE_FILE.match(value) or _BASE64.match(value))
    )


def _with_parts(value: Any) -> Any:
    """Turn a message's images into content parts: Ollama's `images`, or `<img>path</img>` from Qwen-VL and ms-swift."""
    if isinstance(value, list):
        return [_with_parts(item) if isinstance(item, dict) else item for item in value]
    if not isinstance(value, dict):
        return value
    if isinstance(value.get("messages"), list):
        return value | {"messages": _with_parts(value["messages"])}
    key = "content" if "role" in value else "value" if "from" in value else None
    if (
        key is None
        or not isinstance(text := value.get(key), str)
        or value.get("role", value.get("from")) in ("assistant", "gpt")
    ):
        return value
    own = [one for field in IMAGE_FIELDS[:2] for one in _listed(value.get(field))]
    if own and text.count(IMAGE_TAG) == len(own):
        texts = text.split(IMAGE_TAG)
    else:
        pieces = _INLINE.split(text)
        own, texts = own + pieces[1::2], [""] * len(own) + pieces[::2]
    if not own:
        return value
    parts = [{"type": "text", "text": texts[0]}]
    for one, after in zip(own, texts[1:], strict=True):
        parts += [{"type": "image", "image": one}, {"type": "text", "text": after}]
    return {name: item for name, item in value.items() if name not in IMAGE_FIELDS} | {key: parts}


def settle_images(record: Record, row: Row) -> None:
    """Fill `record.images`, and leave one IMAGE in the prompt's text for each."""
    turns = record.prompt if isinstance(record.prompt, list) else []
    if any(IMAGES_KEY in turn for answer in record.answers for turn in answer.turns or ()):
        raise RowError("an answer holds an image, or the answers' prompts differ in one. Only a shared prompt can")
    in_parts = [given for turn in turns for given in turn.pop(IMAGES_KEY, ())]
    if not in_parts and row.keys().isdisjoint(IMAGE_FIELDS):
        refuse_unread_images(record, row)
        return
    field = next((field for field in IMAGE_FIELDS[:2] if _listed(row.get(field))), "images")
    listed = _listed(row.get(field))
    for other in IMAGE_FIELDS:
        if _listed(row.get(other)) not in ([], listed):
            raise RowError(f"it differs from `{field}`, and a row's answers must share their images", other)
    if (listed or in_parts) and (record.final_token or record.prompt_ids is not None):
        raise RowError("images need a prompt of text or messages, and no final tokens or token ids", field)

    if isinstance(record.prompt, str):
        turns, record.plain_prompt = [{"role": "user", "content": record.prompt}], record.prompt
    if not in_parts:
        for turn in turns:
            in_parts += [None] * turn["content"].count(IMAGE_TAG)
            turn["content"] = turn["content"].replace(IMAGE_TAG, IMAGE)
    if listed and not in_parts and (asking := next((turn for turn in turns if turn["role"] == "user"), None)):
        in_parts, asking["content"] = [None] * len(listed), IMAGE * len(listed) + asking["content"]
    if len(listed) == len(in_parts):  # a part may name the image that the column holds
        for one, other in zip(in_parts, listed, strict=True):
            if one is not None and _differ(one, other, field):
                raise RowError("it and a message's part name different images for one place. Keep one", field)
        in_parts = [None] * len(listed)
    unfilled, marks = sum(given is None for given in in_parts), sum(turn["content"].count(IMAGE) for turn in turns)
    if unfilled != len(listed) or marks != len(in_parts):
        raise RowError(
            f"images given: {len(listed)}; places for them in the prompt: {unfilled + marks - len(in_parts)}. "
            f"Mark each one's place with {IMAGE_TAG} or a part of the type image, or mark none",
            field,
        )
    if len(in_parts) > MAX_IMAGES:
        raise RowError(f"it has {len(in_parts):,} images, and the limit is {MAX_IMAGES}", field)
    if in_parts:
        record.prompt, remaining = turns, iter(listed)
        record.images = [RawImage(_content(next(remaining) if one is None else one, field)) for one in in_parts]


def _differ(in_part: Any, in_column: Any, field: str) -> bool:
    """Return whether a message part and the column give different images. A name and bytes are assumed to match."""
    if in_part == in_column or (isinstance(in_part, str) and _URL.match(in_part)):
        return False
    one, other = _content(in_part, field), _content(in_column, field)
    if isinstance(one, str) and isinstance(other, str):
        return os.path.basename(one) != os.path.basename(other)
    return type(one) is type(other) and one != other


def refuse_unread_images(record: Record, row: Row) -> None:
    """Raise `RowError` if the prompt has an image tag and an unread column holds an image file.

    This is for rows without images. The tag alone may be text, as in a question about SVG.
    """
    texts = [turn.get("content") for turn in record.prompt] if isinstance(record.prompt, list) else [record.prompt]
    if not any(isinstance(text, str) and IMAGE_TAG in text for text in texts):
        return
    said = [*texts, *(answer.text for answer in record.answers)]
    for column, value in row.items():
        first = value[0] if isinstance(value, list) and value else value
        if isinstance(first, str) and first not in said and _IMAGE_FILE.match(first):
            raise RowError(
                f"the prompt has {IMAGE_TAG}, and no image was read. Name their column in data.columns.images",
                column,
            )


def _listed(value: Any) -> list[Any]:
    value = parse_nested(value)
    return [] if value is None or value == "" else [one or "" for one in value] if isinstance(value, list) else [value]


def _content(given: Any, field: str) -> str | bytes:
    """Return an image's path, or the bytes of its file."""
    if isinstance(given, dict):  # as `datasets` stores an image, for one
        given = image_in_part(given) or given
    if isinstance(given, bytes | bytearray):
        return bytes(given)
    if not isinstance(given, str | os.PathLike) or not (text := os.fspath(given).strip()):
        raise RowError(f"expected a path, bytes, a data URL or a PIL image, got {describe(given)}", field)
    if text.startswith("data:") or _BASE64.match(text):
        try:
            return base64.b64decode(text.rpartition(";base64,")[2])
        except ValueError:
            raise RowError("a data URL is not valid base64", field) from None
    if _URL.match(text) and not text.startswith("file://"):
        raise RowError(f"{describe(text)} is a URL, and none is fetched. Download the image, and give its path", field)
    return str(text.removeprefix("file://"))

"""A record's pictures: decoded once to check and identify them, and given their places among the prompt's ids."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from preftune.core.errors import InputError, first_line
from preftune.core.pictures import PictureError, decode, pixels_key, slot_ids
from preftune.data.config import DataConfig
from preftune.data.formats.records import RawPicture, Record
from preftune.data.io.rows import RowError
from preftune.data.io.sources import Source


def picture_roots(sources: Sequence[Source], config: DataConfig) -> list[str]:
    """For each source, the folder in which relative paths start."""
    folders = (config.image_root or (source.path.parent if source.path else ".") for source in sources)
    return [os.path.abspath(os.path.expanduser(folder)) for folder in folders]


def file_stamp(path: str) -> list[int] | None:
    with suppress(OSError, ValueError):
        status = os.stat(path)
        return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return None


class PictureReader:
    """`processor` is the model's, from `models/processor.py`. Without one, a picture takes one place."""

    def __init__(self, sources: Sequence[Source], config: DataConfig, processor: Any, needs_processor: bool) -> None:
        self._roots, self._max_pixels = picture_roots(sources, config), config.max_pixels
        self._processor, self._needs_processor = processor, needs_processor
        self._known: dict[str, tuple[int, str]] = {}  # a file's key and text
        self.stamps: dict[str, list[int] | None] = {}  # of every file that was looked for

    def read(self, record: Record, source: int) -> None:
        if self._processor is None and self._needs_processor:
            raise InputError(
                "the row has pictures, and the model has no image processor. Name a model that reads pictures, or "
                "pass its processor as tokenizer=. To train on the text alone, remove the pictures."
            )
        for number, picture in enumerate(record.pictures, 1):
            if isinstance(picture.content, bytes):
                self._identify(picture, f"picture {number}")
                continue
            picture.content = path = os.path.join(self._roots[source], os.path.expanduser(picture.content))
            if path not in self._known:
                self.stamps[path] = file_stamp(path)
                self._identify(picture, f"the picture {path[:300]}")
                self._known[path] = picture.key, picture.text
            picture.key, picture.text = self._known[path]

    def _identify(self, picture: RawPicture, name: str) -> None:
        try:
            image = decode(picture.content, self._max_pixels)
        except PictureError as error:
            raise RowError(f"{name} {error}") from None
        picture.key = pixels_key(image)
        try:
            picture.text = "" if self._processor is None else self._processor.expansion(image)
        except InputError:
            raise
        except (ValueError, ZeroDivisionError) as error:  # as for a very thin picture
            raise RowError(f"the model's processor refuses {name} ({first_line(error)}). Change its size") from None

    def place(self, record: Record, prompt: list[int], answers: list[list[int]]) -> None:
        """Give each picture's slots in `prompt` the ids that identify it."""
        processor = self._processor
        if processor is None:
            prompt += [slot for picture in record.pictures for slot in slot_ids(picture.key, 2, "")]
            return
        ids = []
        for picture in record.pictures:
            picture.token, picture.slots = processor.token, picture.text.count(processor.token_text)
            ids += slot_ids(picture.key, picture.slots, processor.digest)
        places = [place for place, token in enumerate(prompt) if token == processor.token]
        if len(places) != len(ids) or any(processor.token in answer for answer in answers):
            raise RowError("the chat template does not write each of its pictures once. Set data.template")
        for place, slot in zip(places, ids, strict=True):
            prompt[place] = slot

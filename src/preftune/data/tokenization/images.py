"""A record's images: decoded once to check and identify them, and given their places among the prompt's ids."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from preftune.core.errors import InputError, first_line
from preftune.core.images import ImageError, decode, pixels_key, slot_ids
from preftune.data.config import DataConfig
from preftune.data.formats.records import RawImage, Record
from preftune.data.io.rows import RowError
from preftune.data.io.sources import Source


def image_roots(sources: Sequence[Source], config: DataConfig) -> list[str]:
    """For each source, the folder in which relative paths start."""
    folders = (config.image_root or (source.path.parent if source.path else ".") for source in sources)
    return [os.path.abspath(os.path.expanduser(folder)) for folder in folders]


def file_stamp(path: str) -> list[int] | None:
    with suppress(OSError, ValueError):
        status = os.stat(path)
        return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return None


class ImageReader:
    """`processor` is the model's, from `models/processor.py`. Without one, an image takes one place."""

    def __init__(self, sources: Sequence[Source], config: DataConfig, processor: Any, needs_processor: bool) -> None:
        self._roots, self._max_pixels = image_roots(sources, config), config.max_pixels
        self._processor, self._needs_processor = processor, needs_processor
        self._known: dict[str, tuple[int, str]] = {}  # a file's key and text
        self.stamps: dict[str, list[int] | None] = {}  # of every file that was looked for

    def read(self, record: Record, source: int) -> None:
        if self._processor is None and self._needs_processor:
            raise InputError(
                "the row has images, and the model has no image processor. Name a model that reads images, or "
                "pass its processor as tokenizer=. To train on the text alone, remove the images."
            )
        for number, image in enumerate(record.images, 1):
            if isinstance(image.content, bytes):
                self._identify(image, f"image {number}")
                continue
            image.content = path = os.path.join(self._roots[source], os.path.expanduser(image.content))
            if path not in self._known:
                self.stamps[path] = file_stamp(path)
                self._identify(image, f"the image {path[:300]}")
                self._known[path] = image.key, image.text
            image.key, image.text = self._known[path]

    def _identify(self, image: RawImage, name: str) -> None:
        try:
            decoded = decode(image.content, self._max_pixels)
        except ImageError as error:
            raise RowError(f"{name} {error}") from None
        image.key = pixels_key(decoded)
        try:
            image.text = "" if self._processor is None else self._processor.expansion(decoded)
        except InputError:
            raise
        except (ValueError, ZeroDivisionError) as error:  # as for a very thin image
            raise RowError(f"the model's processor refuses {name} ({first_line(error)}). Change its size") from None

    def place(self, record: Record, prompt: list[int], answers: list[list[int]]) -> None:
        """Give each image's slots in `prompt` the ids that identify it."""
        processor = self._processor
        if processor is None:
            prompt += [slot for image in record.images for slot in slot_ids(image.key, 2, "")]
            return
        ids = []
        for image in record.images:
            image.token, image.slots = processor.token, image.text.count(processor.token_text)
            ids += slot_ids(image.key, image.slots, processor.digest)
        places = [place for place, token in enumerate(prompt) if token == processor.token]
        if len(places) != len(ids) or any(processor.token in answer for answer in answers):
            raise RowError("the chat template does not write each of its images once. Set data.template")
        for place, slot in zip(places, ids, strict=True):
            prompt[place] = slot

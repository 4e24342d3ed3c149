"""Decodes a record's images once, to check and hash them, and writes their ids into the prompt."""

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
    """Return, for each source, the folder that relative image paths are resolved from."""
    folders = (config.image_root or (source.path.parent if source.path else ".") for source in sources)
    return [os.path.abspath(os.path.expanduser(folder)) for folder in folders]


def file_stamp(path: str) -> list[int] | None:
    """Return a file's size, mtime and ctime, to detect changes, or None if it cannot be accessed."""
    with suppress(OSError, ValueError):
        status = os.stat(path)
        return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return None


class ImageReader:
    """A reader that checks and hashes records' images, and puts their ids in the prompt.

    `processor` is the model's, from `models/processor.py`. Without one, each image adds two ids to the prompt's end.
    """

    def __init__(self, sources: Sequence[Source], config: DataConfig, processor: Any, needs_processor: bool) -> None:
        self._roots, self._max_pixels = image_roots(sources, config), config.max_pixels
        self._processor, self._needs_processor = processor, needs_processor
        self._known: dict[str, tuple[int, str]] = {}  # a file's key and text
        self.stamps: dict[str, list[int] | None] = {}  # of every file that was looked for

    def read(self, record: Record, source: int) -> None:
        """Resolve and decode the record's images, and set each one's hash and replacement text."""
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

    def insert_ids(self, record: Record, prompt: list[int], answers: list[list[int]]) -> None:
        """Replace the image tokens in `prompt`, in index, with the negative ids that identify each image."""
        processor = self._processor
        if processor is None:
            prompt += [slot for image in record.images for slot in slot_ids(image.key, 2, "")]
            return
        ids = []
        for image in record.images:
            image.token, image.slots = processor.token, image.text.count(processor.token_text)
            ids += slot_ids(image.key, image.slots, processor.digest)
        indices = [index for index, token in enumerate(prompt) if token == processor.token]
        if len(indices) != len(ids) or any(processor.token in answer for answer in answers):
            raise RowError("the chat template does not write each of its images once. Set data.template")
        for index, slot in zip(indices, ids, strict=True):
            prompt[index] = slot

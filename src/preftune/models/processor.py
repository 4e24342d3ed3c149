"""A multimodal model's own processor: the tokens that an image takes, and the tensors that its tower reads."""

from __future__ import annotations

import copy
import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers
import xxhash

from preftune.core.errors import InputError, did_you_mean
from preftune.core.images import pillow
from preftune.core.paths import file_digest
from preftune.models.hub import find_file
from preftune.models.source import ModelSource, explained

_FILES = "processor_config.json", "preprocessor_config.json"
_OF_TEXT = "input_ids", "attention_mask"
TOKEN_TYPES = "mm_token_type_ids", "token_type_ids"
_PIXEL_BOUNDS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}


def _bounds_pixels(images: Any) -> bool:
    return "max_pixels" in getattr(getattr(images, "valid_kwargs", None), "__annotations__", ())


def find_processor(source: ModelSource, tokenizer: Any, settings: dict[str, Any]) -> ImageProcessor | None:
    """Return the model's image processor, or None if it reads no images. Nothing is loaded until a row has an image."""
    if getattr(source.config, "image_token_id", None) is not None and not source.text_only:
        if source.loaded_processor is not None:
            return ImageProcessor(source, tokenizer, settings, None)
        base = source.base or source.config._name_or_path
        for name, revision in ((source.adapter, source.settings.revision), (base, source.base_revision)):
            if name and any(find_file(name, file, revision) for file in _FILES):
                return ImageProcessor(source, tokenizer, settings, (name, revision))
    if settings:
        raise InputError("data.processor: the model has no image processor. Remove it.")
    return None


class ImageProcessor:
    """A lazily loaded wrapper of a multimodal model's processor, with the overrides of `data.processor`."""

    def __init__(
        self, source: ModelSource, tokenizer: Any, settings: dict[str, Any], location: tuple[str, str | None] | None
    ) -> None:
        """Record where to load the processor from.

        `location` is a folder or hub name with a revision, or None if the caller has loaded the processor. `settings`
        override the image processor's own.
        """
        self._source, self._tokenizer, self._settings, self._location = source, tokenizer, settings, location
        self.token = int(source.config.image_token_id)  # the token that the tower's output replaces
        self._expansions: dict[tuple[int, int], str] = {}

    @cached_property
    def digest(self) -> str:
        """Return a hash of the settings as stored, since a loaded processor gains defaults with each transformers
        release.
        """
        if self._location is None:
            stored = self._source.loaded_processor.image_processor.to_dict()
        else:
            whole, alone = (self._read(file) for file in _FILES)
            stored = whole.get("image_processor") or alone
        described = json.dumps(stored | self._settings, sort_keys=True, default=str)
        return xxhash.xxh3_64_hexdigest(described.encode())

    @property
    def cache_key(self) -> list[Any]:
        """Return `digest`, with everything else that decides an image's tokens."""
        if self._location is None:
            return [self.digest, self._source.loaded_processor.chat_template]
        files = (find_file(self._location[0], name, self._location[1]) for name in (_FILES[0], "chat_template.json"))
        return [self.digest, *(file and file_digest(file) for file in files)]

    def _read(self, filename: str) -> dict[str, Any]:
        assert self._location is not None
        file = find_file(self._location[0], filename, self._location[1])
        with explained(f"{self._source.key}: cannot read {file}"):
            return dict(json.loads(file.read_bytes())) if file else {}

    @cached_property
    def _processor(self) -> Any:
        pillow()
        processor = (
            copy.deepcopy(self._source.loaded_processor) if self._location is None else self._load(*self._location)
        )
        images = processor.image_processor
        for key in self._settings.keys() - (known := images.to_dict()).keys():
            if not hasattr(images, key) and not (key in _PIXEL_BOUNDS and _bounds_pixels(images)):
                raise InputError(f"data.processor.{key}: {type(images).__name__} has none. {did_you_mean(key, known)}")
        with explained("data.processor", "Give values as preprocessor_config.json has them."):
            processor.image_processor = type(images).from_dict(self._changed(known, images))
        return processor

    def _changed(self, stored: dict[str, Any], images: Any) -> dict[str, Any]:
        """Return `stored` with the overrides applied.

        Qwen's processors spell their pixel bounds in two ways, and `max_pixels` overrides `size`, so both are updated.
        """
        changed = stored | self._settings
        if _bounds_pixels(images) and not self._settings.keys().isdisjoint(("size", *_PIXEL_BOUNDS)):
            size = dict(self._settings.get("size") or images.to_dict()["size"])
            size |= {edge: self._settings[key] for key, edge in _PIXEL_BOUNDS.items() if self._settings.get(key)}
            changed |= {key: size.get(edge) for key, edge in _PIXEL_BOUNDS.items() if key in changed} | {"size": size}
        return changed

    def _load(self, name: str, revision: str | None) -> Any:
        """Load the processor without its video parts, which need torchvision.

        It uses Pillow, which resizes alike everywhere.
        """
        named = next(filter(None, (self._read(file).get("processor_class") for file in _FILES)), "")
        with explained(f"{self._source.key}: cannot load the processor of {name}", "Pass it as tokenizer=."):
            own = getattr(transformers, named, None) or transformers.PROCESSOR_MAPPING[type(self._source.config)]
            if "torchvision" in getattr(own, "_backends", ()) and not transformers.utils.is_torchvision_available():
                raise InputError(f"{own.__name__} needs torchvision. Install the one that matches your torch.")
            partial: Any = type(own.__name__, (own,), {"check_argument_for_proper_class": lambda *_: None})
            parts = dict.fromkeys(own.get_attributes()) | {
                "tokenizer": copy.deepcopy(self._tokenizer),  # some processors add tokens
                "image_processor": transformers.AutoImageProcessor.from_pretrained(
                    name, revision=revision, backend="pil", trust_remote_code=self._source.settings.trust_remote_code
                ),
            }
            return partial.from_dict(own.get_processor_dict(name, revision=revision)[0] | parts)

    @property
    def placeholder(self) -> str:
        """Return the text that the chat template writes for an image."""
        return str(self._processor.image_token)

    @property
    def chat_template(self) -> Any:
        """Return the processor's chat template."""
        return self._processor.chat_template

    @cached_property
    def token_text(self) -> str:
        """Return the text of the image token."""
        return str(self._tokenizer.convert_ids_to_tokens(self.token))

    def expansion(self, image: Any) -> str:
        """Return the text that replaces the placeholder for this image. It depends only on the image's size."""
        if image.size not in self._expansions:
            found = self._processor(images=[[image]], text=[self.placeholder], return_text_replacement_offsets=True)
            self._expansions[image.size] = found["text_replacement_offsets"][0][0]["replacement"]
        return self._expansions[image.size]

    def tensors(self, images: Sequence[Any], with_ids: bool = False) -> dict[str, Any]:
        """Return the model's inputs for these images. Any token type ids cover the images' tokens only."""
        found = self._processor(images=[list(images)], text=[self.placeholder * len(images)], return_tensors="pt")
        return {key: value for key, value in found.items() if with_ids or key not in _OF_TEXT}

    @contextmanager
    def untiled(self) -> Iterator[None]:
        """Turn off image tiling in this context, so that the self-check does not spend most of its time in the
        tower.
        """
        images = self._processor.image_processor
        before, images.do_image_splitting = getattr(images, "do_image_splitting", False), False
        try:
            yield
        finally:
            images.do_image_splitting = before

    def save(self, folder: Path) -> None:
        """Write the processor's settings over the files copied to `folder`, so that the result treats images as
        training did.
        """
        if self._location is None:
            with TemporaryDirectory() as scratch:  # the tokenizer's files are already there, and may have been changed
                self._processor.save_pretrained(scratch)
                for file in Path(scratch).iterdir():
                    if file.name in _FILES or not (folder / file.name).exists():
                        shutil.move(file, folder / file.name)
        elif self._settings:
            whole, alone = (self._read(file) for file in _FILES)
            if "image_processor" in whole:
                whole["image_processor"] = self._changed(whole["image_processor"], self._processor.image_processor)
                (folder / _FILES[0]).write_text(json.dumps(whole, indent=2))
            if alone:
                (folder / _FILES[1]).write_text(
                    json.dumps(self._changed(alone, self._processor.image_processor), indent=2)
                )

"""The token cache's files: flat arrays that every process maps into memory and shares."""

from __future__ import annotations

import json
import math
import os
import struct
from array import array
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from preftune.core.types import prompt_key
from preftune.data.formats.records import RawImage, Record
from preftune.data.tokenization.encoder import Encoded

# Field names, with the type codes that struct and numpy share. A rank, label or mask of -1 is absent.
_EXAMPLE = {
    "start": "q",
    "length": "i",
    "key": "Q",
    "first_answer": "q",
    "answers": "i",
    "weight": "d",
    "final_token": "?",
    "source": "i",
    "row": "q",
    "text_start": "q",
    "text_length": "i",
    "margin": "d",
    "first_image": "q",
    "images": "i",
    "task": "Q",  # 0 unless it holds attempts
}
_IMAGE = {"key": "Q", "start": "q", "length": "q", "is_path": "?", "slots": "i", "token": "i"}
_ANSWER = {
    "start": "q",
    "length": "i",
    "key": "Q",
    "mask_start": "q",
    "scored": "i",
    "rank": "h",
    "label": "b",
    "reward": "d",
    "ref_logp": "d",
    "slot": "h",  # its index among the record's answers
    "first_branch": "q",
    "branches": "i",
    "longest": "i",  # how far its longest sequence goes past the prompt
}
_pack_example = struct.Struct("=" + "".join(_EXAMPLE.values())).pack
_pack_answer = struct.Struct("=" + "".join(_ANSWER.values())).pack
_pack_image = struct.Struct("=" + "".join(_IMAGE.values())).pack
_DTYPES: dict[str, np.dtype[Any]] = {
    "examples": np.dtype(list(_EXAMPLE.items())),
    "answers": np.dtype(list(_ANSWER.items())),
    "tokens": np.dtype(np.int32),
    "masks": np.dtype(np.bool_),
    "texts": np.dtype(np.uint8),
    "images": np.dtype(list(_IMAGE.items())),
    "files": np.dtype(np.uint8),
    "branches": np.dtype([("start", "i"), ("depth", "i")]),
}


@dataclass(frozen=True)
class TokenStore:
    """The memory-mapped arrays of one entry in the token cache."""

    examples: NDArray[Any]
    answers: NDArray[Any]
    tokens: NDArray[np.int32]
    masks: NDArray[np.bool_]
    texts: NDArray[np.uint8]  # each record's canonical JSON
    images: NDArray[Any]
    files: NDArray[np.uint8]  # images' paths, and the bytes of those that came inside the data
    branches: NDArray[Any]

    @classmethod
    def open(cls, folder: Path) -> TokenStore:
        """Memory-map the arrays in `folder`."""

        def mapped(name: str) -> NDArray[Any]:
            if not (folder / name).stat().st_size:
                return np.empty(0, _DTYPES[name])
            # Copy-on-write, because torch warns about arrays that cannot be written.
            return np.asarray(np.memmap(folder / name, _DTYPES[name], mode="c"))

        return cls(*map(mapped, _DTYPES))


class StoreWriter:
    """A writer that appends examples to the files of a `TokenStore`."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._files = {name: stack.enter_context((folder / name).open("wb", 2**20)) for name in _DTYPES}
        self._tokens = self._answers = self._masks = self._texts = self._images = self._bytes = self._branches = 0
        self._stored: dict[int, tuple[int, int, bool]] = {}  # by an image's key

    def add(self, location: tuple[int, int], record: Record, canonical_json: bytes, encoded: Encoded) -> None:
        """Append one example: its tokens, masks, images and canonical JSON."""
        files = self._files
        prompt = array("i", encoded.prompt)
        files["examples"].write(
            _pack_example(
                self._tokens,
                len(prompt),
                prompt_key(prompt),
                self._answers,
                len(encoded.answers),
                record.weight,
                record.final_token,
                *location,
                self._texts,
                len(canonical_json),
                record.margin,
                self._images,
                len(record.images),
                record.task,
            )
        )
        for image in record.images:
            self._add_image(image)
        files["tokens"].write(prompt)
        self._tokens += len(prompt)
        self._texts += files["texts"].write(canonical_json)
        self._answers += len(encoded.answers)
        for slot, answer in enumerate(record.answers):
            tokens, mask = array("i", encoded.answers[slot]), encoded.scored[slot]
            branches = encoded.branches.get(slot, ())
            packed = array("i", chain.from_iterable(branches))
            seed = 0 if mask is None and not branches else xxh3_64_intdigest(bytes(mask or ()) + packed.tobytes())
            files["answers"].write(
                _pack_answer(
                    self._tokens,
                    len(tokens),
                    xxh3_64_intdigest(tokens, seed),
                    -1 if mask is None else self._masks,
                    len(tokens) if mask is None else sum(mask),
                    -1 if answer.rank is None else answer.rank,
                    -1 if answer.label is None else answer.label,
                    math.nan if answer.reward is None else answer.reward,
                    math.nan if answer.ref_logp is None else answer.ref_logp,
                    slot,
                    self._branches,
                    len(branches),
                    encoded.longest(slot),
                )
            )
            files["branches"].write(packed)
            self._branches += len(branches)
            files["tokens"].write(tokens)
            self._tokens += len(tokens)
            if mask is not None:
                self._masks += files["masks"].write(bytes(mask))

    def _add_image(self, image: RawImage) -> None:
        if image.key not in self._stored:
            content = os.fsencode(image.content)
            self._stored[image.key] = self._bytes, len(content), isinstance(image.content, str)
            self._bytes += self._files["files"].write(content)
        self._files["images"].write(_pack_image(image.key, *self._stored[image.key], image.slots, image.token))
        self._images += 1

    def flush(self) -> None:
        """Flush every file to disk."""
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())


def write_manifest(folder: Path, audit: dict[str, Any]) -> None:
    """Write `manifest.json`, with the audit and the file sizes by which a complete store is recognised."""
    manifest = {"sizes": _sizes(folder), "audit": audit}
    (folder / "manifest.json").write_text(json.dumps(manifest), encoding="utf-8")


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """Return the stored audit, or None if the folder is missing or incomplete."""
    try:
        manifest = json.loads((folder / "manifest.json").read_bytes())
        return manifest["audit"] if manifest["sizes"] == _sizes(folder) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _sizes(folder: Path) -> dict[str, int]:
    return {name: (folder / name).stat().st_size for name in _DTYPES}

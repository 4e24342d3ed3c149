"""A frozen tower's output for each image, kept in a temporary file: reference, policy and every epoch share it."""

from __future__ import annotations

import os
import shutil
import tempfile
from typing import IO

from safetensors.torch import load, save
from torch import Tensor

from preftune.core.console import log
from preftune.core.paths import cache_root

_MOST_BYTES, _SHARE_OF_FREE_DISK = 64 * 2**30, 0.25


class FeatureCache:
    """A temporary file of encoded images. Once it is full, it keeps what it has and takes no more.

    Training passes over all images in turn, so evicting the oldest would evict each before its next use.
    """

    def __init__(self) -> None:
        self._offsets: dict[int, tuple[int, int]] = {}
        self._file: IO[bytes] | None = None
        self._size, self._limit, self._full = 0, 0, False

    def __contains__(self, key: int) -> bool:
        return key in self._offsets

    def __getitem__(self, key: int) -> dict[str, Tensor]:
        assert self._file is not None
        self._file.seek(self._offsets[key][0])
        return load(self._file.read(self._offsets[key][1]))

    def put(self, key: int, tensors: dict[str, Tensor]) -> None:
        """Store an image's tensors, unless the cache is full."""
        if self._full:
            return
        content = save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})
        try:
            if self._file is None:
                cache_root().mkdir(parents=True, exist_ok=True)
                self._file = tempfile.TemporaryFile(dir=cache_root())  # noqa: SIM115 (it has no name, so nothing is left)
                limit = min(_MOST_BYTES, _SHARE_OF_FREE_DISK * shutil.disk_usage(cache_root()).free)
                self._limit = int(limit) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            if self._size + len(content) > self._limit:
                raise OSError(f"they have filled {self._size / 2**30:.1f} GB")
            self._file.seek(self._size)
            self._file.write(content)
            self._file.flush()
        except OSError as error:
            self._full = True
            log.info(f"No more encoded images are kept ({error}). The others pass through the tower at each use.")
            return
        self._offsets[key] = self._size, len(content)
        self._size += len(content)

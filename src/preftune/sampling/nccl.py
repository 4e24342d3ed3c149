"""A NCCL group with processes outside torch.distributed, through the library that torch has loaded.

vLLM's workers join by NCCL's own unique id, which torch's process groups keep to themselves.
"""

from __future__ import annotations

import ctypes
from typing import Any

import torch
from torch import Tensor

from preftune.core.errors import InputError, RunError

_LIBRARY = "libnccl.so.2"
# From nccl.h.
_SUM, _ID_BYTES = 0, 128
_TYPES = {
    torch.int8: 0,
    torch.uint8: 1,
    torch.bool: 1,
    torch.int32: 2,
    torch.int64: 4,
    torch.float16: 6,
    torch.float32: 7,
    torch.float64: 8,
    torch.bfloat16: 9,
}


class _UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * _ID_BYTES),)


class Communicator:
    """A NCCL group outside torch.distributed. `join` and `broadcast` wait for every member without a time limit."""

    def __init__(self, device: torch.device) -> None:
        if device.type != "cuda":
            raise InputError(f"sample.weight_transfer=nccl needs a GPU, and this run is on {device.type}. Remove it.")
        try:
            self._library = ctypes.CDLL(_LIBRARY)
        except OSError as error:
            raise InputError(f"sample.weight_transfer: {error}. Install NCCL, or remove that key.") from None
        self._library.ncclGetErrorString.restype = ctypes.c_char_p
        self._device, self._handle = device, ctypes.c_void_p()

    def unique_id(self) -> bytes:
        """Return a new id, by which the members of a group join it."""
        self._call("ncclGetUniqueId", ctypes.byref(found := _UniqueId()))
        return bytes(found)

    def join(self, unique_id: bytes, rank: int, size: int) -> None:
        """Join the group with this id, as `rank` of `size` members."""
        torch.cuda.set_device(self._device)  # each thread has its own
        # On a stream of its own, a transfer that is stuck cannot keep the run from saving.
        self._stream, handle = torch.cuda.Stream(self._device), ctypes.c_void_p()
        self._call("ncclCommInitRank", ctypes.byref(handle), size, _UniqueId.from_buffer_copy(unique_id), rank)
        self._handle = handle
        self._collective("ncclAllReduce", [torch.zeros(1, device=self._device)], _SUM)  # vLLM's workers begin with it

    def broadcast(self, tensors: list[Tensor]) -> None:
        """Send contiguous tensors from rank 0 to the others, one after another."""
        self._collective("ncclBroadcast", tensors, 0)

    def abort(self) -> None:
        """Leave the group, and end whatever still waits for it."""
        handle, self._handle = self._handle, ctypes.c_void_p()
        if handle:
            self._library.ncclCommAbort(handle)

    def _collective(self, name: str, tensors: list[Tensor], operation_or_root: int) -> None:
        torch.cuda.set_device(self._device)
        torch.cuda.synchronize(self._device)  # other streams may still be writing the tensors
        stream = ctypes.c_void_p(self._stream.cuda_stream)
        for tensor in tensors:
            data, count = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.numel())
            self._call(name, data, data, count, _TYPES[tensor.dtype], operation_or_root, self._handle, stream)
        self._stream.synchronize()

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise RunError(f"{name}: {self._library.ncclGetErrorString(status).decode()}")

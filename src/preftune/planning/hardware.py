"""The devices that a run is planned for: this machine's, or GPUs that the user names. It imports no torch."""

from __future__ import annotations

import re
from dataclasses import dataclass

from preftune.core.errors import InputError, did_you_mean

# Memory in GB, and the maker's dense TFLOP/s in bf16. Cards without bf16 have their fp32 figure.
GPUS = {
    "B200": (180, 2250),
    "H200": (141, 989),
    "H100": (80, 989),
    "H100-NVL": (94, 835),
    "H100-PCIe": (80, 756),
    "A100": (80, 312),
    "A100-40GB": (40, 312),
    "L40S": (48, 362),
    "A6000": (48, 155),
    "A40": (48, 150),
    "A10": (24, 125),
    "A10G": (24, 70),
    "L4": (24, 121),
    "RTX-5090": (32, 210),
    "RTX-4090": (24, 165),
    "RTX-3090": (24, 71),
    "RTX-3060": (12, 25),
    "T4": (16, 8),
}
_WITHOUT_BF16 = {"T4"}
_USABLE = 0.92  # the rest goes to CUDA itself, and to gaps between allocations


@dataclass(frozen=True)
class Hardware:
    """The devices that a run is planned for."""

    kind: str  # cuda, cpu or mps
    memory: float  # bytes, for each process
    name: str
    processes: int = 1
    flops: float | None = None  # the peak of one device, where it is known
    has_bf16: bool = False

    @property
    def usable(self) -> float:
        """Return the bytes that a plan may use on each device, which leaves a margin."""
        return _USABLE * self.memory


def named_gpu(name: str | None, memory: str | float | None, count: int) -> Hardware:
    """Describe `count` GPUs by name or by memory. `memory`, in GB or as text such as `24GB`, overrides the name's."""
    known = None if name is None else known_gpu(name)
    if name is not None and known is None:
        raise InputError(f"--gpu: no GPU is known as {name!r}. {did_you_mean(name.upper(), GPUS)} Or use --gpu-memory.")
    if memory is None and known is not None:
        sized = re.search(r"(\d+) ?gi?b", str(name), re.IGNORECASE)
        memory = sized[1] if sized else GPUS[known][0]
    size = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:gi?b?)?", str(memory).strip(), re.IGNORECASE)
    if size is None or not 0 < float(size[1]) < 10_000:
        raise InputError(f"--gpu-memory: {memory!r} is no size of a GPU. Write one such as 24GB.")
    flops = None if known is None else GPUS[known][1] * 1e12
    return Hardware("cuda", float(size[1]) * 1e9, known or "GPU", count, flops, known not in _WITHOUT_BF16)


def known_gpu(name: str) -> str | None:
    """Return the key in `GPUS` for a name as people or drivers write it, such as `4090`, or None."""
    found = [known for known in GPUS if _words(known) <= _words(name)]
    return max(found, key=len, default=None)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", name.lower().replace("rtx", " ")))

"""Decoding steps as a CUDA graph. A step is hundreds of small kernels, and launching them takes longer than they do."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable
from functools import cache, partial
from weakref import WeakSet

import torch
from torch import Tensor, nn

from preftune.core.console import log
from preftune.core.errors import first_line
from preftune.models.private.torch import InputsKept

Work = Callable[[], Tensor]

GRAPHED = {"cuda"}
_TOLERANCE = 1e-2
_failed: WeakSet[nn.Module] = WeakSet()  # or online training would try again at every step


class StepGraph:
    """Captures a decoding step as a CUDA graph and replays it. Each graph is first checked against the plain step."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.clear()

    @property
    def works(self) -> bool:
        """Return whether graphs may be used, which is so until one has failed for this model."""
        return self._model not in _failed

    def clear(self) -> None:
        """Discard the graph."""
        self._key: Hashable = None
        self._replay: Work | None = None
        self._table = torch.empty(0)

    def run(self, step: Callable[[Tensor], Tensor], table: Tensor, key: Hashable) -> Tensor:
        """Run `step` on `table`, by replaying the graph if `key` is unchanged and else by capturing a new one.

        `key` must cover all else that the step depends on: its sizes, and the addresses of its cache.
        """
        if self._replay is not None and key == self._key:
            self._table.copy_(table)
            return self._replay().clone()
        self.clear()
        work = partial(step, table)
        expected, fault = _first_run(work, table.device)
        try:
            if not fault and _repeats(replay := capture(work, table.device), expected):
                self._key, self._replay, self._table = key, replay, table
                return expected
        except Exception as error:  # of any kind, and a lack of memory too: the plain step has just worked
            fault = first_line(error)
        torch.clear_autocast_cache()  # a cast that was only captured holds no values
        self.give_up(fault or "their logits differ from the plain ones")
        return expected

    def give_up(self, reason: str) -> None:
        """Use no graph for this model from now on, and say so once."""
        if self.works:
            _failed.add(self._model)
            log.info(f"Sampling without CUDA graphs, which is slower: {reason}.")


def _repeats(replay: Work, expected: Tensor) -> bool:
    replay().fill_(torch.nan)  # so that an empty graph cannot pass
    counts = expected.isfinite()
    return bool((replay() - expected)[counts].norm() <= _TOLERANCE * expected[counts].norm())


def _first_run(work: Work, device: torch.device) -> tuple[Tensor, str | None]:
    """Run the step once to set up its kernels, and return its result and any reason why it cannot be captured."""
    if device.type != "cuda":
        return work(), None
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            logits = work()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    waits = any("called a synchronizing" in str(warning.message) for warning in caught)
    return logits, "this model reads values back from the GPU within a step" if waits else None


def capture(work: Work, device: torch.device) -> Work:
    """Capture `work` as a CUDA graph, and return a function that replays it."""
    graph, read = torch.cuda.CUDAGraph(), InputsKept()
    # A failed capture leaves its stream current, so the present one is set around it.
    with (
        torch.cuda.device(device),
        torch.cuda.stream(torch.cuda.current_stream()),
        torch.cuda.graph(graph, stream=_side_stream(device), capture_error_mode="thread_local"),
        read,
    ):
        logits = work()

    # A graph owns none of what it reads, and any thread can empty autocast's cache of weights.
    def replay(kept: object = read.tensors) -> Tensor:
        with torch.cuda.device(device):
            graph.replay()
        return logits

    return replay


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the one stream used for capturing on a device. Each new one would take a cuBLAS workspace."""
    return torch.cuda.Stream(device)

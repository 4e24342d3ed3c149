"""Decoding steps as a CUDA graph. A step is hundreds of small kernels, and launching them takes longer than they do."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable
from functools import partial

import torch
from torch import Tensor

from preftune.core.console import log
from preftune.core.errors import first_line
from preftune.scoring.memory import is_out_of_memory

Work = Callable[[], Tensor]

GRAPHED = {"cuda"}
_TOLERANCE = 1e-2


class StepGraph:
    """Holds the latest graph. Each is checked against the plain step, which can be run again with the same result."""

    def __init__(self) -> None:
        self.works = True
        self.clear()

    def clear(self) -> None:
        self._key: Hashable = None
        self._replay: Work | None = None
        self._table = torch.empty(0)

    def run(self, step: Callable[[Tensor], Tensor], table: Tensor, key: Hashable) -> Tensor:
        """`key` stands for all but the table that the step depends on: its sizes, and where its cache lies."""
        if self._replay is not None and key == self._key:
            self._table.copy_(table)
            return self._replay().clone()
        self.clear()
        work = partial(step, table)
        expected, fault = _first_run(work)
        try:
            if not fault:
                replay = capture(work)
                if (replay() - expected).norm() <= _TOLERANCE * expected.norm() or not expected.isfinite().all():
                    self._key, self._replay, self._table = key, replay, table
                    return expected
        except Exception as error:  # a model's code can fail in any way while it is captured
            if is_out_of_memory(error):
                raise
            fault = first_line(error)
        self.works = False
        fault = fault or "their logits differ from the plain ones"
        log.info(f"Sampling without CUDA graphs, which is slower: {fault}.")
        return expected


def _first_run(work: Work) -> tuple[Tensor, str | None]:
    """It sets up the kernels. A step that waits for the device cannot be captured, and trying would harm later work."""
    if not torch.cuda.is_available():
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


def capture(work: Work) -> Work:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        logits = work()

    def replay() -> Tensor:
        graph.replay()
        return logits

    return replay

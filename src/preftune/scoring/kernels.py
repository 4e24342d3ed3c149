"""Turn on the fast kernels of a device, each only if it repeats the plain one's values and gradients here."""

from __future__ import annotations

from collections.abc import Callable

import torch

from preftune import world
from preftune.console import log
from preftune.errors import first_line
from preftune.scoring.attention import Kernel
from preftune.scoring.attention.check import attention_fault
from preftune.scoring.logits import compiled_fault
from preftune.scoring.scorer import Scorer

FAST_ATTENTION: dict[str, Kernel] = {"cpu": "blocks", "cuda": "flex"}
COMPILED_HEAD = {"cuda"}


def choose_kernels(scorer: Scorer, device: torch.device) -> None:
    """The scorer must have run a pack, which shows what kinds of attention its model has. Every process calls this."""
    attention, head, dtype = scorer.attention, scorer.head, scorer.dtype
    if device.type in COMPILED_HEAD:
        log.info("Compiling and checking the GPU kernels. model.kernels=plain does without them.")
        if fault := _first_fault(lambda: compiled_fault(head.vocab_size, dtype, device)):
            log.warning(f"The compiled head cannot be used here: {fault}. Taking the plain one, which is slower.")
        head.compiled = not fault

    kernel = FAST_ATTENTION.get(device.type)
    if kernel is None or not scorer.shares:
        return
    faults = (attention_fault(kernel, variant, dtype, device) for variant in attention.variants)
    if fault := _first_fault(lambda: next(filter(None, faults), None)):
        log.warning(f"The {kernel} attention kernel cannot be used here: {fault}. Taking SDPA, which is slower.")
    else:
        attention.kernel = kernel


def _first_fault(check: Callable[[], str | None]) -> str | None:
    """Of any process, so that all take the same kernels."""
    try:
        fault = check()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a compiler can fail in any way
        fault = first_line(error)
    return next(filter(None, world.gather(fault)), None)

"""Turn on the fast kernels of a device, each only if it repeats the plain one's values and gradients here."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from preftune.core import world
from preftune.core.console import log
from preftune.core.errors import first_line
from preftune.models.config import ModelConfig
from preftune.scoring.kernels.attention import Kernel
from preftune.scoring.kernels.attention.check import attention_fault
from preftune.scoring.kernels.cpu.fusing import fuse_layers, fusion_fault
from preftune.scoring.kernels.logits import compiled_fault
from preftune.scoring.kernels.recurrent import row_scans
from preftune.scoring.kernels.recurrent.check import is_installed, row_scan_fault, scan_fault
from preftune.scoring.scorer import Scorer

FAST_ATTENTION: dict[str, Kernel] = {"cpu": "blocks", "cuda": "flex"}
COMPILED_HEAD = FAST_SCANS = {"cuda"}

_PACKAGES = {"fla": "flash-linear-attention", "mamba_ssm": "mamba-ssm"}


def choose_kernels(scorer: Scorer, settings: ModelConfig, device: torch.device, *, whole: bool) -> None:
    """Turn on each fast kernel that passes its check. Every process calls this.

    `whole` says that this process holds all of the model.

    The scorer must have run a pack, which shows what kinds of attention its model has.
    """
    if device.type in FAST_SCANS and not scorer.shares:  # transformers takes an installed kernel untried
        for rows in (rows for rows in row_scans(scorer.model) if is_installed(rows.scan)):
            name, fault = f"scan kernel of {rows.scan.kind.package}", partial(row_scan_fault, rows, scorer.dtype)
            rows.fast = settings.kernels != "plain" and _passes(name, fault)
    if settings.kernels == "plain":
        return
    attention, head, dtype = scorer.attention, scorer.head, scorer.dtype
    head.accumulates = whole
    if device.type in COMPILED_HEAD:
        log.info("Compiling and checking the GPU kernels. model.kernels=plain does without them.")
        chunk = head.chunk_rows(device), head.vocab_size
        head.compiled = head.is_plain and _passes("compiled head", lambda: compiled_fault(*chunk, dtype, device))

    kernel = FAST_ATTENTION.get(device.type)
    if kernel is not None and scorer.shares:
        faults = (attention_fault(kernel, variant, dtype, device) for variant in attention.variants)
        if _passes(f"{kernel} attention kernel", lambda: next(filter(None, faults), None)):
            attention.kernel = kernel

    if device.type in FAST_SCANS and scorer.shares and (seen := scorer.scans.seen):
        package = next(iter(seen)).kind.package
        if all(map(is_installed, seen)):
            faults = (scan_fault(scan, *call, dtype) for scan, call in seen.items())
            scorer.scans.fast = _passes(f"scan kernel of {package}", lambda: next(filter(None, faults), None))
        else:
            log.info(f"This model's recurrent layers are much faster with {_PACKAGES[package]} installed.")

    fusible = whole and device.type == "cpu" and dtype == torch.float32 and settings.compile is not True
    if fusible and _passes("fused layers", lambda: fusion_fault(scorer.model)):
        scorer.unfuse = fuse_layers(scorer.model)


def _passes(name: str, find_fault: Callable[[], str | None]) -> bool:
    """Return whether a kernel passes its check on every process, so that all take the same kernels. Warn if not."""
    try:
        fault = find_fault()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a compiler can fail in any way
        fault = first_line(error)
    if fault := next(filter(None, world.all_gather(fault)), None):
        log.warning(f"The {name} cannot be used here: {fault}. Using torch's ordinary kernels, which are slower.")
    return not fault

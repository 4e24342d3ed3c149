"""Compile an engine's blocks, and keep them only if they repeat its uncompiled scores and gradients."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from preftune.core import world
from preftune.core.console import log
from preftune.core.errors import first_line
from preftune.core.tensors import to_local
from preftune.core.types import Answer, Example, Needs
from preftune.models.architecture import pin_experts_kernel, unwrapped
from preftune.scoring.output import concatenate
from preftune.scoring.selfcheck import MARGIN, rounding_anew

if TYPE_CHECKING:
    from preftune.scoring.engine import Engine

# Inductor's options, in the order to try. The first times FlexAttention's tile sizes, forward and backward, and keeps
# the fastest. Matrix products stay with cuBLAS, since timing those too takes minutes.
OPTIONS: dict[str, list[dict[str, Any]]] = {"cuda": [{"max_autotune": True, "max_autotune_gemm_backends": "ATEN"}, {}]}
# The compiler tunes its kernels for the first length that it sees.
_PROBE_TOKENS = {"cuda": 2048, "cpu": 280}
_LEAST_TOLERANCE = {torch.float32: 1e-2, torch.float16: 0.1, torch.bfloat16: 0.2}  # of the gradient's norm
_SAMPLED = 4096  # entries of each gradient


def compile_blocks(engine: Engine) -> None:
    """Every process calls this."""
    scorer, blocks, attention, probe = engine.scorer, engine.blocks, engine.scorer.attention, _probe(engine)
    log.info("Compiling the model's blocks, which can take minutes. model.compile=false does without.")
    pin_experts_kernel(scorer.model)
    kernel, attention.kernel = attention.kernel, "sdpa"
    expected = _measure(engine, probe)
    with rounding_anew(scorer):
        own_error = float((_measure(engine, probe)[1] - expected[1]).norm())
    attention.kernel = kernel

    def give_up(reason: str) -> None:
        name = type(unwrapped(scorer.model)).__name__
        log.warning(f"{name} cannot be compiled here: {reason.rstrip('.')}. Going on uncompiled, which is slower.")

    # Under context parallelism, attention exchanges tokens with other processes and so stays outside the graph.
    fits_graph = scorer.shares and scorer.attend is attention and (kernel == "flex" or engine.device.type == "cpu")
    for options in OPTIONS.get(engine.device.type, [{}]):
        faults: list[str | None] = []
        attention.in_graph, blocks.on_failure = fits_graph, faults.append
        blocks.compile(
            engine.spec.precision.compiled_activations,
            trains=engine.spec.trains,
            dynamic=not scorer.shares,
            options=options,
        )
        try:
            faults.append(_difference(engine, _measure(engine, probe), expected, own_error))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # compiled code can fail in any way
            if not engine.can_retry:  # the other processes are inside a collective
                raise
            faults.append(first_line(error))
        fault = next((fault for found in world.all_gather(faults) for fault in found if fault), None)
        if fault is None:
            blocks.on_failure = give_up
            return
        blocks.stop_compiling()
    attention.in_graph = False
    give_up(str(fault))


def _probe(engine: Engine) -> list[Example]:
    """The run's own examples, if some are short enough. On random tokens, a real model's bf16 gradient is noise."""
    source, most = engine.spec.source, min(_PROBE_TOKENS.get(engine.device.type, 280), max(engine.budget.tokens, 16))
    sizes = np.cumsum(
        [len(one.prompt) + sum(len(answer.tokens) for answer in one.answers) for one in engine.spec.examples]
    )
    if len(sizes) and sizes[0] <= engine.budget.limit:
        return list(engine.spec.examples[: max(int((sizes <= most).sum()), 1)])
    most = min(most, source.context or most)
    ids = np.random.default_rng(0).integers(0, source.vocab_size, most, np.int32)
    prompt, *answers = np.split(ids, [int(0.4 * most), int(0.8 * most)])
    return [Example(prompt, tuple(map(Answer, answers)), source="the compile check")]


def _measure(engine: Engine, probe: list[Example]) -> tuple[Any, Tensor]:
    """The probe's log-probabilities, and a sample of this process's gradients."""
    logps, samples = concatenate(engine.score(probe, Needs())).token_logps, [torch.zeros(1)]
    if engine.spec.trains:
        engine.scorer.zero_grad()
        engine.backward(probe, Needs(), lambda pack, output, totals: output.token_logps.sum())  # type: ignore[union-attr]
        for weight in engine.trainable().values():
            flat = to_local(torch.zeros_like(weight) if weight.grad is None else weight.grad).flatten()
            samples.append(flat[:: len(flat) // _SAMPLED | 1].to("cpu", torch.float32, copy=True))
        engine.scorer.zero_grad()
    return logps, torch.cat(samples)


def _difference(
    engine: Engine, found: tuple[Any, Tensor], expected: tuple[Any, Tensor], own_error: float
) -> str | None:
    gap = float((found[0] - expected[0]).abs().mean())
    if not gap <= engine.scorer.tolerance:
        return f"its compiled scores are off by {gap:.2g}"
    error, size = float((found[1] - expected[1]).norm()), float(expected[1].norm())
    if not error <= max(_LEAST_TOLERANCE[engine.scorer.dtype] * size, MARGIN * own_error):
        return f"its compiled gradient is off by {error / (size or 1):.0%}"
    return None

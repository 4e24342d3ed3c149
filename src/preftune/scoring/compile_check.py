"""Compile an engine's blocks, and keep them only if they repeat its uncompiled scores and gradients."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from preftune.core import world
from preftune.core.console import log
from preftune.core.errors import RunError, first_line
from preftune.core.tensors import to_local
from preftune.core.types import Answer, Example, Needs
from preftune.models.architecture import unwrapped
from preftune.scoring.output import concatenate
from preftune.scoring.selfcheck import MARGIN, perturbed_embeddings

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
    """Compile the engine's blocks, and undo that if their scores or gradients are wrong. All processes call it."""
    scorer, blocks, attention, probe = engine.scorer, engine.blocks, engine.scorer.attention, _probe(engine)
    log.info("Compiling the model's blocks, which can take minutes. model.compile=false does without.")

    def give_up(reason: str) -> None:
        name = type(unwrapped(scorer.model)).__name__
        log.warning(f"{name} cannot be compiled here: {reason.rstrip('.')}. Going on uncompiled, which is slower.")

    kernel, attention.kernel = attention.kernel, "sdpa"
    expected = _measure(engine, probe)
    with perturbed_embeddings(scorer):
        own_error = float((_measure(engine, probe)[1] - expected[1]).norm())
    attention.kernel = kernel

    # Under context parallelism, attention exchanges tokens with other processes and so stays outside the graph.
    fits_graph = scorer.shares and scorer.attend is attention and (kernel == "flex" or engine.device.type == "cpu")
    fits_graph &= not (scorer.images and scorer.images.two_way)  # so does attention within images
    activations = engine.spec.precision.compiled_activations
    for options in OPTIONS.get(engine.device.type, [{}]):
        faults: list[str | None] = []
        attention.in_graph, blocks.on_failure = fits_graph, faults.append
        blocks.compile(activations, trains=engine.spec.trains, dynamic=not scorer.shares, options=options)
        try:
            faults.append(_difference(engine, _measure(engine, probe), expected, own_error))
        except Exception as error:  # compiled code can fail in any way
            if not engine.can_retry:  # the other processes are inside a collective
                raise RunError(f"The compiled model failed: {first_line(error)}. Set model.compile=false.") from error
            faults.append(first_line(error))
        fault = next((fault for found in world.all_gather(faults) for fault in found if fault), None)
        if fault is None:
            blocks.on_failure = give_up
            return
        blocks.stop_compiling()
    attention.in_graph = False
    scorer.zero_grad()
    give_up(str(fault))


def _probe(engine: Engine) -> list[Example]:
    """Return a small batch to check compiled blocks on, cut from the run's own examples.

    Random tokens would not do, because a real model's bf16 gradient on them is mostly rounding error.
    """
    spec = engine.spec
    probe: list[Example] = []
    # Half a pack, since the uncompiled pass needs more memory than was planned for.
    most = min(_PROBE_TOKENS.get(engine.device.type, 280), max((spec.largest_pack or engine.budget.tokens) // 2, 16))
    third = max(min(most, spec.source.context or most) // 3, 1)
    ids = np.random.default_rng(0).integers(0, spec.source.vocab_size, (3, third), np.int32)
    for example in spec.examples or [Example(ids[0], (Answer(ids[1]), Answer(ids[2])))]:
        answers = tuple(Answer(answer.tokens[:third]) for answer in example.answers[:2])
        most -= len(prompt := example.prompt[example.prompt >= 0][:third]) + sum(
            len(answer.tokens) for answer in answers
        )
        if probe and most < 0:
            break
        probe.append(Example(prompt, answers, source="the compile check"))
    # Each process that takes examples of its own gets a copy, which a first token keeps apart from the others.
    return [
        replace(
            example, prompt=np.concatenate([(example.prompt[:1] + rank) % spec.source.vocab_size, example.prompt[1:]])
        )
        for rank in range(engine.data_ranks)
        for example in probe
    ]


def _measure(engine: Engine, probe: list[Example]) -> tuple[Any, Tensor]:
    """Return the probe's log-probabilities, and a sample of this process's gradients."""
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

"""Decide each `auto` setting: the fastest way that fits, or else the smallest."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import torch

from preftune.models.config import ModelConfig
from preftune.models.precision import Precision
from preftune.parallel.dims import ParallelDims
from preftune.planning.estimate import Plan, Workload
from preftune.scoring.packing import DEFAULT_BUDGETS, Budget

# Below this, a GPU gains more from larger packs than it loses by recomputing.
_LEAST_EFFICIENT_PACK = {"cuda": 2048}
_SMALLER_PACKS = 6144, 4096, 3072, 2048, 1536, 1024, 768, 512, 384, 256
# With no large gradients to add up after each pack, a CPU runs at full speed on small ones.
_CPU_ADAPTER_BUDGET = Budget(256, DEFAULT_BUDGETS["cpu"].limit)
_UNKNOWN_GPU_FLOPS = 150e12


def make_plan(
    workload: Workload,
    settings: ModelConfig,
    pack_tokens: int | Literal["auto"],
    *,
    shares: bool,
    may_be_lean: bool,
    may_replicate: bool = False,
) -> Plan:
    """Return the workload with every `auto` setting decided.

    With `may_replicate`, each process gets a whole copy of the model if that fits in the same precision. A copy waits
    for no weights in a pass, and needs none gathered to sample.
    """
    plan = _plan_for(workload, settings, pack_tokens, shares, may_be_lean)
    # The scales of 8-bit AdamW belong to shards, so its layout must not depend on the memory that is free today.
    if may_replicate and workload.dims.processes > 1 and workload.optimizer != "adamw8bit":
        whole = replace(workload, dims=ParallelDims(replicate=workload.dims.processes))
        replicated = _plan_for(whole, settings, pack_tokens, shares, may_be_lean)
        if replicated.fits and replicated.precision == plan.precision and _samples_as_well(replicated, plan):
            return replicated
    return plan


def _samples_as_well(plan: Plan, other: Plan) -> bool:
    """Return whether `plan` keeps the sampling engine of `other`, and leaves it enough memory for as few waves."""
    ours, theirs = plan.decoding, other.decoding
    return ours is None or theirs is None or (ours.engine == theirs.engine and ours.waves <= theirs.waves)


def _plan_for(
    workload: Workload, settings: ModelConfig, pack_tokens: int | Literal["auto"], shares: bool, may_be_lean: bool
) -> Plan:
    plans = list(_best_first(workload, settings, pack_tokens, shares, may_be_lean))
    enough = 1.01 * min(plan.memory_bytes for plan in plans)
    fitting = [plan for plan in plans if plan.fits] or [plan for plan in plans if plan.memory_bytes <= enough]
    plan = fitting[0]
    with_logits = replace(plan, keep_logits=True)
    return with_logits if workload.hardware.kind == "cuda" and with_logits.fits else plan


def _best_first(
    workload: Workload, settings: ModelConfig, pack_tokens: int | Literal["auto"], shares: bool, may_be_lean: bool
) -> Iterator[Plan]:
    hardware = workload.hardware
    precisions = [Precision.of(settings, has_bf16=hardware.has_bf16)]
    is_bf16 = hardware.kind == "cuda" and precisions[0].compute == torch.bfloat16
    if settings.weights == "auto" and is_bf16 and may_be_lean and not workload.adapted:
        precisions.append(Precision(torch.bfloat16, torch.bfloat16))

    largest = _CPU_ADAPTER_BUDGET if hardware.kind == "cpu" and workload.adapted else DEFAULT_BUDGETS[hardware.kind]
    budgets = [largest if pack_tokens == "auto" else Budget(pack_tokens, pack_tokens)]
    if pack_tokens == "auto":
        budgets += [Budget(tokens, tokens) for tokens in _SMALLER_PACKS if tokens <= largest.tokens]
    ways = [(settings.recompute is True, budget) for budget in budgets]
    if settings.recompute == "auto" and workload.model.has_blocks:
        least = min(_LEAST_EFFICIENT_PACK.get(hardware.kind, 0), budgets[0].tokens)
        ways = [way for way in ways if way[1].tokens >= least] + [(True, budget) for budget in budgets]

    for precision in precisions:
        for recompute, budget in ways:
            plan = Plan(workload, precision, settings.compile is True, recompute, budget)
            yield (
                replace(plan, compile=True)
                if settings.compile == "auto" and shares and _repays(plan, settings)
                else plan
            )


def _repays(plan: Plan, settings: ModelConfig) -> bool:
    """Return whether compiling would shorten the run. Tensor and context parallelism gain too little from it."""
    dims = plan.workload.dims
    if not plan.workload.model.has_blocks:
        return False
    if plan.workload.hardware.kind != "cuda" or settings.kernels == "plain" or dims.tensor * dims.context > 1:
        return False
    peak = plan.workload.hardware.flops or _UNKNOWN_GPU_FLOPS
    return sum(replace(plan, compile=True).seconds(peak) or ()) < sum(plan.seconds(peak) or ())

"""`preftune plan`: what a run will take, without a GPU and without the model's weights."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from preftune.config import Config
from preftune.core.errors import InputError
from preftune.objectives import build_objective
from preftune.planning.hardware import named_gpu
from preftune.run.settings import checked_settings
from preftune.sampling.episodes.pool import closing_environments
from preftune.setup.arguments import InMemory

if TYPE_CHECKING:
    from preftune.planning.estimate import Plan

FORMAT_VERSION = 1


@closing_environments()
def plan(config: Config, objects: InMemory, gpu: str | None, memory: str | float | None, gpus: int) -> dict[str, Any]:
    """Return a run's estimated memory and time. With neither `gpu` nor `memory`, it plans for this machine."""
    config = checked_settings(config, objects)
    objective = build_objective(config.objective)
    if isinstance(gpus, bool) or not isinstance(gpus, int) or gpus < 1:
        raise InputError(f"--gpus: expected a whole number from 1 up, got {gpus!r}.")
    if gpu is None and memory is None and gpus > 1:
        raise InputError("--gpus needs --gpu or --gpu-memory, to say what they are.")
    hardware = None if gpu is None and memory is None else named_gpu(gpu, memory, gpus)

    from preftune.run.fitting import Planner, local_hardware
    from preftune.run.inputs import read_inputs

    if hardware is not None:  # the device that the config names need not be here
        config = config.model_copy(update={"model": config.model.model_copy(update={"device": "cpu"})})
        if config.sample.engine == "vllm":  # nor need vLLM, which a plan does not start
            config = config.with_values(sample={"vllm": {"command": [sys.executable]}})
    inputs = read_inputs(config, objects, objective, gpus)
    hardware = hardware or local_hardware(inputs.policy.device)
    planner = Planner(inputs, hardware)
    found = planner.plan()
    return {
        "version": FORMAT_VERSION,
        "fits": found.fits,
        "memory_bytes": found.memory_bytes,
        "seconds": list(seconds) if (seconds := found.seconds()) else None,
        "steps": found.workload.steps,
        "tokens": round(found.workload.data.tokens * found.workload.steps),
        "settings": [] if found.fits else planner.settings_that_fit(),
        "memory_parts": {name: int(size) for name, size in found.memory().items()},
        "device": {
            "name": hardware.name,
            "count": gpus,
            "memory_bytes": int(hardware.memory),
            "usable_bytes": int(hardware.usable),
        },
        "decided": {
            "model.weights": "bf16" if found.precision.lean else "fp32",
            "model.compile": found.compile,
            "model.recompute": found.recompute,
            "train.pack_tokens": found.budget.tokens,
            **_layout(config, found),
        },
        "sharing": _sharing(found),
        "sampling": _sampling(found),
        "idle": _idle(found, inputs.config.train.batch_size),
    }


def _layout(config: Config, found: Plan) -> dict[str, int]:
    dims = found.workload.dims
    if dims.processes == 1 or not config.parallel.is_open:
        return {}
    return {"parallel.replicate" if dims.keeps_model_whole else "parallel.shard": dims.processes}


def _sharing(found: Plan) -> dict[str, Any]:
    sharing = found.workload.sharing
    assert sharing is not None
    return {
        "separate": sharing.unshared,
        "distinct": sharing.distinct,
        "computed": round(found.repeats * sharing.distinct),
        "prefix": sharing.prefix(found.budget.tokens),
        "cannot_carry": found.cannot_carry,
    }


def _sampling(found: Plan) -> dict[str, Any] | None:
    if (decoding := found.decoding) is None:
        return None
    return {name: getattr(decoding, name) for name in ("engine", "copies", "answers", "rows", "waves", "cache_bytes")}


def _idle(found: Plan, batch_size: int) -> str | None:
    """Return a sentence on GPUs that the batch leaves with no work or too little, if there are any."""
    workload, decoding = found.workload, found.decoding
    if workload.hardware.kind != "cuda":
        return None
    if workload.sampling is None and batch_size < (groups := workload.dims.data):
        idle = (groups - batch_size) * workload.dims.processes // groups
        return f"A batch of {batch_size} leaves {idle} of the GPUs idle. Set train.batch_size={groups} or more."
    if workload.sampling is None or decoding is None or 2 * decoding.answers > decoding.answers_to_fill:
        return None
    fix = f"train.batch_size={-(-decoding.answers_to_fill // workload.sampling.answers)}"
    if decoding.idle_copies:
        idle = decoding.idle_copies * workload.sampling.gpus_per_server
        return f"A step's {decoding.answers} answers leave {idle} of the GPUs idle while it samples. Set {fix}."
    return f"Each GPU is mostly idle while it decodes only {decoding.rows} answers at a time. Set {fix} to use it."


def plan_lines(result: dict[str, Any]) -> list[str]:
    """Format the result of `plan` as lines for the terminal."""
    device = result["device"]
    where = (
        f"{device['count']} x " if device["count"] > 1 else ""
    ) + f"{device['name']} ({_gb(device['memory_bytes'])})"
    if device["name"] == "machine":
        where = f"this {where}"
    lines = [
        f"It {'fits' if result['fits'] else 'does not fit'} on {where}.",
        f"Peak memory: about {_gb(result['memory_bytes'])}{' on each' if device['count'] > 1 else ''}, "
        f"where {_gb(device['usable_bytes'])} is safe to use",
        *(f"  {name:<12}{_gb(size):>9}" for name, size in result["memory_parts"].items()),
        f"Work: {result['steps']:,} step{'s' if result['steps'] > 1 else ''}, {result['tokens']:,} tokens",
        *_sharing_lines(result["sharing"], device["count"]),
        *_sampling_lines(result),
        "Time: " + (" to ".join(map(_duration, result["seconds"])) if result["seconds"] else "name a --gpu to see it"),
        ("Planned with: " if result["fits"] else "That is with: ")
        + " ".join(f"{key}={str(value).lower()}" for key, value in result["decided"].items()),
    ]
    if result["settings"]:
        lines.append(f"It would fit with: {' '.join(result['settings'])}")
    elif not result["fits"]:
        lines.append("No setting makes it fit: it needs more memory, more GPUs or a smaller model.")
    return lines


def _sharing_lines(sharing: dict[str, Any], processes: int) -> list[str]:
    computed, separate, prefix = sharing["computed"], sharing["separate"], sharing["prefix"]
    line = f"Sharing: a typical step computes {computed:,} tokens, where its sequences hold {separate:,}."
    if prefix and not sharing["cannot_carry"]:
        line += f" A shared prefix of {prefix:,} tokens is computed once{' in each process' if processes > 1 else ''}."
    elif prefix and computed > 1.1 * sharing["distinct"]:
        line += (
            f" Each pack computes a shared prefix of {prefix:,} tokens again, because {sharing['cannot_carry']}."
            f" That is {computed / sharing['distinct']:.1f} times the work; a larger train.pack_tokens would lessen it."
        )
    return [line]


def _sampling_lines(result: dict[str, Any]) -> list[str]:
    lines = []
    if sampling := result["sampling"]:
        engine, waves = "vLLM" if sampling["engine"] == "vllm" else "the built-in decoder", sampling["waves"]
        lines.append(
            f"Sampling: {sampling['answers']:,} answers a step with {engine}, {sampling['rows']:,} at a time"
            f"{' on each copy of the model' if sampling['copies'] > 1 else ''}, "
            f"in {waves:,} wave{'s' if waves > 1 else ''}, "
            f"with a cache of {_gb(sampling['cache_bytes'])} if all reach their limit"
        )
    return lines + ([result["idle"]] if result["idle"] else [])


def _gb(size: float) -> str:
    return f"{size / 1e9:.1f} GB"


def _duration(seconds: float) -> str:
    return f"{max(round(seconds / 60), 1)} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"

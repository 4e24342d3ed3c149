"""Plan a run for its devices, and find the settings that would make it fit. `train` and `plan` both use this."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, cycle
from typing import Any

import numpy as np
import torch

from preftune.config import Config
from preftune.core import world
from preftune.core.console import log
from preftune.core.errors import InputError, RunError, first_line
from preftune.core.types import Example, common_prefix
from preftune.folders.lifecycle import quiet
from preftune.models.architecture import stateful_layers, unshared_layers
from preftune.models.config import LoraConfig
from preftune.models.device import available_memory, has_bf16
from preftune.models.quantized import method_of, stored_bits
from preftune.objectives import build_objective
from preftune.parallel.dims import ParallelDims
from preftune.planning.choice import make_plan
from preftune.planning.estimate import Plan, Workload
from preftune.planning.hardware import GPUS, Hardware, known_gpu
from preftune.planning.sharing import Sharing
from preftune.planning.sizes import DataSize, ModelSize, SamplingSize, TeacherSize
from preftune.run.inputs import Inputs, read_inputs
from preftune.run.rehearsing import caches_states
from preftune.sampling.episodes.pool import closing_environments
from preftune.sampling.judges.reward_model import RewardModelJudge
from preftune.sampling.vllm.sampler import VllmSampler
from preftune.scoring.engine import EngineSpec
from preftune.scoring.memory import advice, is_out_of_memory
from preftune.setup.arguments import InMemory
from preftune.training.config import REHEARSAL

# The estimate can be off, so a run is refused only where it needs this many times the memory that there is.
_SURELY_TOO_LARGE = 1.1
_LEAST_KEPT = 80  # percent of the rows, by a length limit that we advise

Settings = dict[str, Any]  # by dotted key


def local_hardware(device: torch.device) -> Hardware:
    """Describe this machine's device. All processes get the one with least memory, so that they plan alike."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "machine"
    flops = GPUS[known][1] * 1e12 if (known := known_gpu(name)) else None
    own = Hardware(device.type, available_memory(device), known or name, world.size(), flops, has_bf16(device))
    return min(world.all_gather(own), key=lambda hardware: hardware.memory)


class Planner:
    """Estimates a run's memory and time on some hardware, and looks for settings that would make it fit."""

    def __init__(self, inputs: Inputs, hardware: Hardware) -> None:
        self._inputs, self._hardware = inputs, hardware
        config, batches, source = inputs.config, inputs.batches, inputs.policy.source
        self._shares = config.model.share_prefixes is not False and not unshared_layers(source.config)
        some, longest = batches.typical(), batches.longest()
        self.first_batch = some[0]
        lengths = [len(one.prompt) + max(len(a.tokens) for a in one.answers) for batch in some for one in batch]
        self._shortest_limit = float(np.percentile(lengths, _LEAST_KEPT))
        others = inputs.mix_batches.values()
        steps = [list(chain(*parts)) for parts in zip(some, *(cycle(own.typical()) for own in others), strict=False)]
        longest = max([longest, *(own.longest() for own in others)], key=_size)
        self._data = DataSize.of(steps, longest, share=self._shares)
        self._sharing = Sharing(self.first_batch, share=self._shares)
        probes = [found for batch in some if (found := inputs.objective.probes(batch, batches.corpus.max_tokens))]
        self._probes = DataSize.of(probes, longest, share=self._shares) if probes else None

    def plan(self, changes: Settings | None = None) -> Plan:
        """Return the plan for the run, with these settings changed, by dotted key."""
        inputs, changes = self._inputs, changes or {}
        config, source, steps = _changed(inputs.config, changes), inputs.policy.source, inputs.batches.steps
        data, live = self._data, config.reference.mode == "live"
        if limit := changes.get("data.max_tokens"):
            data = replace(data, longest=min(data.longest, limit * data.answers))
        reference_steps = steps if live or self._probes else min(steps, inputs.batches.epoch_steps)
        stored = None if replace(inputs.policy, lora=config.lora).dequantizes else stored_bits(source.config)
        teacher = self._teacher()
        workload = Workload(
            model=ModelSize.of(source, config.lora),
            data=data,
            probes=self._probes,
            steps=steps,
            reference_steps=reference_steps if config.reference.mode in ("live", "precompute") else 0,
            other_reference=ModelSize.of(other.source, other.lora).weights if (other := inputs.reference) else 0,
            copies_itself=(live and inputs.reference is None) or bool(teacher and teacher.is_start),
            optimizer=config.optim.name,
            adapted=source.trains_adapter(config.lora),
            quantize=config.lora.quantize or stored,
            quantized_experts=stored is not None and method_of(source.config) != "bitsandbytes",
            dims=ParallelDims.of(config.parallel, self._hardware.processes),
            hardware=self._hardware,
            sampling=self._sampling(),
            teacher=teacher,
            sources=1 + len(inputs.mix),
            sharing=self._sharing,
            cannot_carry=self._cannot_carry(),
        )
        allowed = {"may_be_lean": not config.reference.sync_every, "may_replicate": config.parallel.is_open}
        return make_plan(workload, config.model, config.train.pack_tokens, shares=self._shares, **allowed)

    def _cannot_carry(self) -> str | None:
        if not self._shares:
            return "the model shares no prefixes"
        if stateful_layers(self._inputs.policy.source.config):
            return "the model has recurrent or convolutional layers"
        return "the data has images" if any(example.images for example in self.first_batch) else None

    def _teacher(self) -> TeacherSize | None:
        inputs = self._inputs
        if inputs.teacher is not None and (other := inputs.teacher.model) is not None:
            quantize = other.lora.quantize or stored_bits(other.source.config)
            return TeacherSize(ModelSize.of(other.source, LoraConfig()), quantize)
        if inputs.teacher is not None and inputs.teacher.is_start:
            return TeacherSize(ModelSize.of(inputs.policy.source, LoraConfig()), is_start=True)
        if (own := inputs.mix.get(REHEARSAL)) is not None and own.objective.distill:
            if other := inputs.rehearsed:
                return TeacherSize(ModelSize.of(other.source, LoraConfig()), other.lora.quantize)
            if not caches_states(own, inputs.policy.source):
                return TeacherSize(ModelSize.of(inputs.policy.source, LoraConfig()), is_start=True)
        distills = inputs.teacher or any(own.objective.distill for own in inputs.mix.values())
        return TeacherSize(None) if distills else None

    def _sampling(self) -> SamplingSize | None:
        if (online := self._inputs.online) is None:
            return None
        settings, prompts = online.sampler.settings, min(self._inputs.config.train.batch_size, len(online.prompts))
        models = [
            judge.source
            for judge in (online.judges.judges if online.judges else ())
            if isinstance(judge, RewardModelJudge)
        ]
        judge_bytes = sum(file.stat().st_size for source in models for file in source.weight_files)
        prompt = online.prompts[int(online.corpus.sizes.argmax())]
        token_budget = online.sampler.token_budget(prompt)
        ids = prompt.example.prompt
        shared = 0
        if prompts > 1 and self._shares:
            shared = min(common_prefix(ids, example.prompt) for example in self.first_batch)
        size = SamplingSize(prompts, settings.count, token_budget, len(ids), shared, judge_bytes)
        if isinstance(sampler := online.sampler, VllmSampler):
            own_gpus, split = len(settings.vllm.devices), settings.vllm.gpus_per_server
            return replace(
                size, engine="vllm", may_fall_back=sampler.may_fall_back, own_gpus=own_gpus, gpus_per_server=split
            )
        return replace(size, engine="server") if settings.server else size

    def settings_that_fit(self) -> list[str]:
        """Return the smallest change of settings that makes the run fit, or nothing if none is enough."""
        changes = next((changes for changes in self._remedies() if self.plan(changes).fits), {})
        return [f"{key}={str(value).lower()}" for key, value in changes.items()]

    def _remedies(self) -> Iterator[Settings]:
        config, hardware, source = self._inputs.config, self._hardware, self._inputs.policy.source
        free: Settings = {"model.recompute": True} if config.model.recompute is False else {}
        free |= {"train.pack_tokens": "auto"} if config.train.pack_tokens != "auto" else {}
        ways = [free]
        if not source.trains_adapter(config.lora):
            if hardware.has_bf16 and config.model.precision in ("auto", "bf16") and not config.reference.sync_every:
                small_state = {"optim.name": "adamw8bit"} if config.optim.name == "adamw" else {}
                ways.append(free | {"model.weights": "bf16"} | small_state)
            ways.append(free | {"lora.rank": 16})
        splits = ParallelDims.of(config.parallel, hardware.processes)
        if config.lora.quantize != "4bit" and source.loaded is None and splits.data == splits.processes:
            whole = {"parallel.replicate": splits.processes, "parallel.shard": 1} if splits.processes > 1 else {}
            ways.append(ways[-1] | {"lora.quantize": "4bit"} | whole)
        yield from ways
        if self._inputs.online:  # its answers are as long as they may be
            return
        limit = 2 ** int(np.log2(max(self._data.longest / self._data.answers, 1)))
        while limit >= self._shortest_limit:
            yield from (way | {"data.max_tokens": limit, "data.overlong": "drop"} for way in ways)
            limit //= 2

    def advice(self, resuming: bool) -> str:
        """Return a sentence that says which settings would make the run fit."""
        if settings := self.settings_that_fit():
            return f"{'A new run' if resuming else 'It'} would fit with: {' '.join(settings)}"
        return "No setting makes it fit: it needs more memory, more GPUs or a smaller model."


def fit(inputs: Inputs, record: dict[str, Any] | None) -> Plan:
    """Decide the run's `auto` settings, or refuse it. `record` is that of a run to resume, which keeps its weights."""
    recorded_weights = None if record is None else record.get("weights", "fp32")
    planner, asked = Planner(inputs, local_hardware(inputs.policy.device)), inputs.config.model.weights
    if recorded_weights is not None and asked not in ("auto", recorded_weights):
        raise InputError(f"Cannot resume with model.weights={asked}: the run was started with {recorded_weights}.")
    if recorded_weights == "bf16" and inputs.config.model.precision not in ("auto", "bf16"):
        raise InputError(
            "Cannot resume in another precision: the run holds its weights in bf16. Set model.precision=auto."
        )
    plan = planner.plan({"model.weights": recorded_weights or asked})
    hardware = plan.workload.hardware
    needed, there = plan.memory_bytes / 1e9, hardware.memory / 1e9
    needs = f"This run needs about {needed:.1f} GB of memory, and the {hardware.name} has {there:.1f} GB for it"
    finished = record is not None and record.get("status") == "finished"  # it may have nothing left to do
    if not finished and plan.memory_bytes > _SURELY_TOO_LARGE * hardware.memory:
        raise InputError(f"{needs}. {planner.advice(record is not None)}")
    if not plan.fits:
        log.warning(f"{needs}, so it may run out. {planner.advice(record is not None)}")
    if plan.precision.lean and asked == "auto":
        log.info("Weights in fp32 would not fit, so they are held in bf16, with a residual that keeps small updates.")
    if plan.recompute and inputs.config.model.recompute == "auto":
        log.info("Activations are recomputed in the backward pass, to fit into memory (model.recompute).")

    def planned(spec: EngineSpec, **more: Any) -> EngineSpec:
        settings = spec.source.settings.model_copy(update={"compile": plan.compile, "recompute": plan.recompute})
        source = replace(spec.source, settings=settings)
        return replace(spec, source=source, precision=plan.precision, budget=plan.budget, **more)

    inputs.policy = planned(
        inputs.policy, kept_chunks=plan.kept_chunks, examples=planner.first_batch, largest_pack=plan.pack_tokens
    )
    inputs.reference = inputs.reference and planned(inputs.reference)
    replicates = plan.workload.dims.keeps_model_whole
    inputs.config = inputs.config.with_values(parallel=inputs.config.parallel.decided(replicates))
    if inputs.teacher:
        inputs.teacher = replace(inputs.teacher, parallel=inputs.teacher.parallel.decided(replicates))
    if inputs.sampler:
        inputs.sampler.expect_resident(plan.resident_bytes)
    if isinstance(inputs.sampler, VllmSampler) and plan.decoding and plan.decoding.engine == "builtin":
        inputs.sampler.fall_back("the trainer leaves vLLM too little memory for one answer. Set sample.vllm.devices.")
    inputs.rehearsed = inputs.rehearsed and planned(inputs.rehearsed)
    if inputs.teacher and (model := inputs.teacher.model):
        inputs.teacher = replace(inputs.teacher, model=replace(model, precision=plan.precision, budget=plan.budget))
    return plan


@contextmanager
def memory_advice(policy: EngineSpec) -> Iterator[None]:
    """Turn a lack of memory into a RunError that names the settings which would need less."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(f"Out of memory: {first_line(error)}. To fit the model, {advice(policy)}.") from error


@closing_environments()
def dry_run(config: Config, objects: InMemory, record: dict[str, Any] | None = None) -> Inputs:
    """Read and plan a run without a word, so that what it would refuse is refused now."""
    with quiet():
        inputs = read_inputs(config, objects, build_objective(config.objective), world.size(), record)
        fit(inputs, record)
    return inputs


def _changed(config: Config, changes: Settings) -> Config:
    for key, value in changes.items():
        section, name = key.split(".")
        config = config.with_values(**{section: {name: value}})
    return config


def _size(example: Example) -> int:
    return len(example.prompt) + sum(len(answer.tokens) for answer in example.answers)

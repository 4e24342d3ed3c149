"""How the processes are arranged, and which arrangements can work, judged before any weight loads."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import Any

from preftune.core.errors import InputError
from preftune.models.architecture import (
    expert_count,
    is_grouped,
    layer_sizes,
    reuses_keys,
    stacked_experts,
    stateful_layers,
)
from preftune.models.config import LoraConfig
from preftune.models.quantized import stored_quantization
from preftune.models.source import ModelSource
from preftune.parallel.config import ParallelConfig

TENSOR_STYLES = ("colwise", "rowwise", "replicated_with_grad_allreduce")
_SIZES = ("replicate", "shard", "tensor", "context", "pipeline")


@dataclass(frozen=True)
class ParallelDims:
    """The size of each kind of parallelism, with the defaults of a `ParallelConfig` filled in."""

    replicate: int = 1
    shard: int = 1
    tensor: int = 1
    sequence: bool = False
    context: int = 1
    pipeline: int = 1
    virtual_stages: int = 1
    offload: bool = False
    expert: int = 1  # within `shard`

    @classmethod
    def of(cls, config: ParallelConfig, processes: int) -> ParallelDims:
        """Return the arrangement of so many processes. Those that no key accounts for shard the weights."""
        if config.replicates:
            return cls(replicate=processes)
        others = config.replicate * config.tensor * config.context * config.pipeline
        shard = config.shard or max(processes // others, config.expert)
        if shard * others * config.expert == processes:  # `shard` was counted apart from `expert`
            shard *= config.expert
        return cls(**config.model_dump(exclude={"shard"}), shard=shard)

    @property
    def processes(self) -> int:
        """Return the number of processes that these sizes need."""
        return math.prod(getattr(self, name) for name in _SIZES)

    @property
    def data(self) -> int:
        """Return the number of groups of processes that take different examples."""
        return self.replicate * self.shard

    @property
    def shards_weights(self) -> bool:
        """Return whether FSDP2 holds the weights."""
        return self.shard * self.context > 1 or self.offload

    @property
    def keeps_model_whole(self) -> bool:
        """Return whether every process holds the whole model on its device."""
        return self.replicate == self.processes and not self.offload

    @property
    def can_unshard(self) -> bool:
        """Return whether a process that gathers the weights can then run the model alone, as sampling needs."""
        return self.data == self.processes and self.expert == 1

    def __str__(self) -> str:
        defaults = asdict(ParallelDims())
        changed = {name: value for name, value in asdict(self).items() if value != defaults[name]}
        return " ".join(f"parallel.{name}={str(value).lower()}" for name, value in changed.items())


def check_dims(config: ParallelConfig, source: ModelSource, lora: LoraConfig, processes: int) -> None:
    """Raise `InputError`, with settings that would work, if the model cannot be split this way over the processes."""
    wanted = ParallelDims.of(config, processes)
    fault = next(_count_faults(wanted, processes), None) or next(_model_faults(wanted, source, lora), None)
    if fault is None:
        return
    if processes == 1:
        raise InputError(
            f"{fault} Start it as `torchrun --nproc-per-node {max(wanted.processes, 2)} -m preftune ...`, "
            "or remove the `parallel` keys."
        )
    workable = (dims for dims in _nearest(wanted, processes) if not any(_model_faults(dims, source, lora)))
    raise InputError(f"{fault} On {processes} processes, these settings would work: {next(workable)}.")


def tp_plan(config: Any) -> dict[str, str]:
    """Return transformers' tensor-parallel style for each module, by the module's name within a block."""
    plan = getattr(config.get_text_config(), "base_model_tp_plan", None) or {}
    return {name.partition(".*.")[2]: style for name, style in plan.items() if ".*." in name}


def _count_faults(dims: ParallelDims, processes: int) -> Iterator[str]:
    if dims.processes != processes:
        sizes = " x ".join(f"{name} {size}" for name in _SIZES if (size := getattr(dims, name)) > 1)
        if dims.expert > 1:
            sizes += f" (with expert {dims.expert} within shard)"
        found = "there is 1" if processes == 1 else f"there are {processes}"
        needed = "1 process" if dims.processes == 1 else f"{dims.processes} processes"
        yield f"parallel: {sizes or 'shard 1'} takes {needed}, but {found}."
    if dims.shard % dims.expert:
        yield f"parallel.expert={dims.expert} must divide the {dims.shard} processes of parallel.shard."
    if dims.offload and processes == 1:
        yield "parallel.offload moves shards of the weights, so it needs several processes."


def _model_faults(dims: ParallelDims, source: ModelSource, lora: LoraConfig) -> Iterator[str]:
    if dims.keeps_model_whole:
        return
    config = source.config.get_text_config()
    name = config.model_type
    if lora.quantize or stored_quantization(source.config):
        key = "lora.quantize" if lora.quantize else source.key
        yield f"{key}: quantised weights cannot be split, so each process needs a whole copy."
    if source.processor and dims.tensor * dims.pipeline * dims.context > 1:
        yield "Images go with parallel.shard, parallel.replicate and parallel.expert, and with no other split."
    if source.rewards and dims.tensor * dims.pipeline > 1:
        yield "A reward model's head cannot be split by parallel.tensor or parallel.pipeline."
    heads = math.gcd(*layer_sizes(config, "num_attention_heads")) or 1

    if dims.tensor > 1:
        styles = set(tp_plan(config).values())
        kv_heads = math.gcd(*layer_sizes(config, "num_key_value_heads")) or heads
        if not styles:
            yield f"parallel.tensor: transformers has no tensor-parallel plan for {name}."
        if unknown := sorted(styles.difference(TENSOR_STYLES)):
            yield f"parallel.tensor: the plan for {name} uses {unknown[0]}, which preftune does not support."
        if heads % dims.tensor or kv_heads % dims.tensor:
            yield (
                f"parallel.tensor={dims.tensor} must divide the model's {heads} attention heads "
                f"and {kv_heads} key/value heads."
            )

    if dims.expert > 1:
        stacks = stacked_experts(source.on_meta() if source.loaded is None else source.loaded).values()
        if not stacks or not all(map(is_grouped, stacks)):
            yield f"parallel.expert: {name} has no experts that transformers runs as grouped products."
        elif (count := expert_count(config)) % dims.expert:
            yield f"parallel.expert={dims.expert} must divide the model's {count} experts."
        if dims.tensor * dims.context * dims.pipeline > 1:
            yield "parallel.expert goes with parallel.shard and parallel.replicate, and with no other split."

    if dims.context > 1 or dims.sequence:
        key = "parallel.context" if dims.context > 1 else "parallel.sequence"
        if source.settings.share_prefixes is False:
            yield f"{key} splits a packed tree, which model.share_prefixes=false turns off."
        if kinds := stateful_layers(config):
            yield f"{key} splits a packed tree, which the {kinds[0]} layers of {name} must read whole."

    if dims.context > 1 and heads % (dims.tensor * dims.context):
        yield (
            f"parallel.context={dims.context} must divide the {heads // dims.tensor} attention heads "
            "that each process holds."
        )

    if dims.pipeline > 1:
        stages = dims.pipeline * dims.virtual_stages
        if not getattr(config, "base_model_pp_plan", None):
            yield f"parallel.pipeline: transformers has no pipeline plan for {name}."
        elif reuses_keys(config):
            yield f"parallel.pipeline: later layers of {name} reuse keys that would lie on another stage."
        elif config.num_hidden_layers < stages:
            yield (
                f"parallel.pipeline x parallel.virtual_stages makes {stages} stages, "
                f"but the model has {config.num_hidden_layers} layers."
            )


def _nearest(wanted: ParallelDims, processes: int) -> Iterator[ParallelDims]:
    """Yield ways to use `processes`, those most like `wanted` first. The last is whole copies, which always works."""
    divisors = [size for size in range(1, processes + 1) if processes % size == 0]
    for expert in (size for size in reversed(divisors) if 1 < size <= wanted.expert):
        yield ParallelDims(shard=processes, offload=wanted.offload, expert=expert)
    asked = wanted.replicate, wanted.tensor, wanted.context, wanted.pipeline
    choices = product(*([size for size in reversed(divisors) if size <= limit] for limit in asked))
    for replicate, tensor, context, pipeline in sorted(choices, key=math.prod, reverse=True):
        shard, rest = divmod(processes, replicate * tensor * context * pipeline)
        if rest:
            continue
        sized = ParallelDims(replicate, shard, tensor, False, context, pipeline, offload=wanted.offload)
        for stages in range(wanted.virtual_stages if pipeline > 1 else 1, 0, -1):
            for sequence in (wanted.sequence and tensor > 1, False):
                yield replace(sized, virtual_stages=stages, sequence=sequence)
    yield ParallelDims(replicate=processes)

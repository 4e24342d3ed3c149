"""The order in which a model is split, loaded and checked."""

from __future__ import annotations

import copy
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from preftune.core import world
from preftune.core.allocator import return_large_blocks
from preftune.core.console import log
from preftune.core.errors import InputError, first_line
from preftune.core.types import Needs
from preftune.models import architecture
from preftune.models.architecture import unwrapped
from preftune.models.device import free_memory
from preftune.models.meta import MetaModel
from preftune.parallel.balance import can_carry_prefixes
from preftune.parallel.config import ParallelConfig
from preftune.parallel.context import attend_across
from preftune.parallel.dims import ParallelDims, check_dims, tp_plan
from preftune.parallel.engine import ReplicatedEngine
from preftune.parallel.expert import dispatch, split_experts
from preftune.parallel.mesh import Mesh, make_mesh
from preftune.parallel.pipeline import PipelineScorer
from preftune.parallel.sharding import is_sharded, reshard, shard
from preftune.parallel.split_engine import SplitEngine
from preftune.parallel.tensor import split_block, split_sequence
from preftune.parallel.vocabulary import SplitHead, split_vocabulary
from preftune.scoring.compile_check import compile_blocks
from preftune.scoring.engine import Engine, EngineSpec, whole_engine
from preftune.scoring.kernels.choice import choose_kernels
from preftune.scoring.output import concatenate
from preftune.scoring.scorer import Scorer, ScoringPath
from preftune.scoring.selfcheck import check_carrying, choose_path, disagreement, probe_examples


def build_engine(spec: EngineSpec, config: ParallelConfig) -> Engine:
    """Load the model, split it over this job's processes, check it, and return its engine. All processes call it."""
    source, dims = spec.source, ParallelDims.of(config, world.size())
    check_dims(config, source, spec.lora, world.size())
    if world.size() == 1:
        return whole_engine(spec)
    if source.loaded is not None and len(set(world.all_gather(source.fingerprint))) > 1:
        raise InputError("model: the processes were given different weights. Load or seed them alike.")
    mesh = make_mesh(dims, spec.device.type, dist.group.WORLD)
    log.info(f"{dims.processes} processes: {dims}")
    if dims.keeps_model_whole:
        return whole_engine(spec, partial(ReplicatedEngine, mesh=mesh))

    if spec.device.type == "cpu":
        return_large_blocks()
    meta = MetaModel(spec)
    path, expected, tolerance = _self_check(meta, spec, dims)
    free_memory()  # FSDP2's hooks keep that copy alive, and the pack size is chosen from free memory
    if fault := _path_fault(path, dims):
        raise _refusal(meta, dims, fault)
    scorer, regions = _split(meta, spec, mesh, path, gather_as=spec.precision.compute)
    scorer.tolerance = tolerance
    engine = SplitEngine(scorer, spec, mesh, meta, regions)
    if fault := _split_fault(engine, expected):
        raise _refusal(meta, dims, fault)
    if can_carry_prefixes(dims):
        check_carrying(scorer, expected, spec.device, dims.tensor)
        reshard(scorer)
    choose_kernels(scorer, source.settings, spec.device, whole=False)
    if source.settings.compile is True:
        compile_blocks(engine)
    return engine


def _self_check(meta: MetaModel, spec: EngineSpec, dims: ParallelDims) -> tuple[ScoringPath, Tensor, float]:
    """Choose the scoring path, and get the scores that the split model must then repeat, and how closely.

    The self-check needs the model's own forward, and no process can hold the whole model. So it runs on a
    temporary copy under FSDP2 alone, which does not change the forward.
    """
    device = spec.device
    mesh = make_mesh(ParallelDims(shard=dims.processes, offload=dims.offload), device.type, dist.group.WORLD)
    scorer, _ = _split(meta, spec, mesh, "forward", gather_as=None)
    scorer.requires_grad_(False)
    expected = choose_path(scorer, spec.source.settings.share_prefixes, device).cpu()
    scorer.release()
    return world.on_main(lambda: (scorer.path, expected, scorer.tolerance))


def _path_fault(path: ScoringPath, dims: ParallelDims) -> str | None:
    if path != "shared" and (dims.context > 1 or dims.sequence):
        return "it cannot share prefixes, so there is no pack to split"
    if path == "forward" and (dims.tensor > 1 or dims.pipeline > 1):
        return "its head cannot be run apart from its blocks"
    return None


def _split_fault(engine: Engine, expected: Tensor) -> str | None:
    probe = probe_examples(engine.scorer.head.vocab_size)
    try:
        found = concatenate(engine.score(probe, Needs())).token_logps
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a model that was not written to be split can fail in any way
        return first_line(error)
    assert found is not None
    return disagreement(found, expected, engine.scorer.tolerance)


def _refusal(meta: MetaModel, dims: ParallelDims, fault: str) -> InputError:
    return InputError(
        f"{type(unwrapped(meta.model)).__name__} cannot be split as {dims}: {fault}. "
        f"These settings would work: {ParallelDims(shard=dims.processes, offload=dims.offload)}."
    )


def _split(
    meta: MetaModel, spec: EngineSpec, mesh: Mesh, path: ScoringPath, *, gather_as: torch.dtype | None
) -> tuple[Scorer, list[nn.Module]]:
    """Return a scorer with this process's part of the weights, and the regions that tensor parallelism made."""
    dims, device, dtype = mesh.dims, spec.device, spec.precision.compute
    model = copy.deepcopy(meta.model)
    all_blocks = list(architecture.blocks(model))
    blocks, regions = all_blocks, []

    scorer: Scorer
    if dims.pipeline > 1:
        stages = PipelineScorer(model, dtype, path, mesh)
        scorer, blocks = stages, [all_blocks[index] for index in stages.own_layers]
    elif mesh.expert is not None:
        scorer = Scorer(model, dtype, path, partial(dispatch, mesh.expert.get_group()), spec.source.processor)
        for experts in architecture.stacked_experts(model).values():
            split_experts(experts, mesh.expert)
    else:
        scorer = Scorer(model, dtype, path, processor=spec.source.processor)
    if dims.tensor > 1:
        plan, head = tp_plan(spec.source.config), scorer.head
        for block in blocks:
            regions += split_block(block, plan, mesh.tensor, sequence=dims.sequence)
        if dims.sequence:
            split_sequence(all_blocks, mesh.tensor)
        split_vocabulary(unwrapped(model).get_input_embeddings(), head.module, mesh.tensor)
        scorer.head = SplitHead(**vars(head), group=mesh.tensor.get_group())
        regions.append(head.module)
    if mesh.context is not None:
        scorer.attend = partial(attend_across, mesh.context, scorer.attention)
    # Autocast would keep a cast of a stage's weights for each pack in flight. FSDP2 frees its casts.
    casts = dims.pipeline > 1 and dtype != torch.float32 and unwrapped(model) is model and not spec.precision.lean
    if dims.shards_weights or casts:
        shard(scorer, blocks, mesh, gather_as, spec.precision.gradients, offload=dims.offload)

    for buffer in model.buffers():
        buffer.data = buffer.to(device)
    meta.fill(model, lambda weight: torch.device("cpu") if dims.offload and is_sharded(weight) else device)
    world.all_gather(None)  # a slow disk is waited for here, where no time limit applies
    return scorer, regions

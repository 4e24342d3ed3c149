"""The order in which a model is split, loaded and checked."""

from __future__ import annotations

import copy
import gc
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from preftune.core import world
from preftune.core.console import log
from preftune.core.errors import InputError, first_line
from preftune.core.types import Needs
from preftune.parallel.allocator import return_large_blocks
from preftune.parallel.context import attend_across
from preftune.parallel.engine import ReplicatedEngine
from preftune.parallel.hollow import HollowModel
from preftune.parallel.layout import Layout, tensor_plan
from preftune.parallel.mesh import Mesh, make_mesh
from preftune.parallel.pipeline import PipelineScorer
from preftune.parallel.sharding import is_sharded, shard
from preftune.parallel.split_engine import SplitEngine
from preftune.parallel.tensor import split_block, split_sequence
from preftune.parallel.vocabulary import SplitHead, split_vocabulary
from preftune.scoring.blocks import decoder_layers
from preftune.scoring.engine import Blueprint, Engine, build_engine
from preftune.scoring.kernels import choose_kernels
from preftune.scoring.readout import join
from preftune.scoring.scorer import Path, Scorer, unwrapped
from preftune.scoring.selfcheck import choose_path, disagreement, probe_examples


def build_parallel_engine(blueprint: Blueprint, layout: Layout) -> Engine:
    source = blueprint.source
    if source.loaded is not None and len(set(world.gather(source.fingerprint))) > 1:
        raise InputError("model: the processes were given different weights. Load or seed them alike.")
    mesh = make_mesh(layout, blueprint.device.type, dist.group.WORLD)
    log.info(f"{layout.processes} processes: {layout}")
    if layout.keeps_model_whole:
        return build_engine(blueprint, partial(ReplicatedEngine, mesh=mesh))

    if blueprint.device.type == "cpu":
        return_large_blocks()
    hollow = HollowModel(blueprint)
    path, expected = _survey(hollow, blueprint, layout)
    gc.collect()  # FSDP2's hooks hold the surveyed model in cycles
    torch.cuda.empty_cache()  # the pack size is chosen from free memory
    if fault := _path_fault(path, layout):
        raise _refusal(hollow, layout, fault)
    scorer, regions = _split(hollow, blueprint, mesh, path, gather_as=blueprint.dtype)
    engine = SplitEngine(scorer, blueprint, mesh, hollow, regions)
    if fault := _split_fault(engine, expected):
        raise _refusal(hollow, layout, fault)
    choose_kernels(scorer, source.settings, blueprint.device, whole=False)
    return engine


def _survey(hollow: HollowModel, blueprint: Blueprint, layout: Layout) -> tuple[Path, Tensor]:
    """The self-check's path, and the scores of the model's own forward, which the split model must repeat.

    It runs on a passing copy that is sharded over all processes, which leaves the forward as it is.
    """
    device = blueprint.device
    mesh = make_mesh(Layout(shard=layout.processes, offload=layout.offload), device.type, dist.group.WORLD)
    scorer, _ = _split(hollow, blueprint, mesh, "forward", gather_as=None)
    scorer.requires_grad_(False)
    expected = choose_path(scorer, blueprint.source.settings.share_prefixes, device).cpu()
    return world.on_main(lambda: (scorer.path, expected))


def _path_fault(path: Path, layout: Layout) -> str | None:
    if path != "shared" and (layout.context > 1 or layout.sequence):
        return "it cannot share prefixes, so there is no packed row to split"
    if path == "forward" and (layout.tensor > 1 or layout.pipeline > 1):
        return "its head cannot be run apart from its blocks"
    return None


def _split_fault(engine: Engine, expected: Tensor) -> str | None:
    probe = probe_examples(engine.scorer.head.vocab_size)
    try:
        with torch.compiler.set_stance("force_eager"):  # a compiler's error is not the layout's fault
            found = join(engine.score(probe, Needs())).token_logps
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a model that was not written to be split can fail in any way
        return first_line(error)
    assert found is not None
    return disagreement(found, expected, coarse=engine.blueprint.dtype != torch.float32)


def _refusal(hollow: HollowModel, layout: Layout, fault: str) -> InputError:
    return InputError(
        f"{type(unwrapped(hollow.model)).__name__} cannot be split as {layout}: {fault}. "
        f"This layout would work: {Layout(shard=layout.processes, offload=layout.offload)}."
    )


def _split(
    hollow: HollowModel, blueprint: Blueprint, mesh: Mesh, path: Path, *, gather_as: torch.dtype | None
) -> tuple[Scorer, list[nn.Module]]:
    """This process's part of the model with its weights, and the regions that tensor parallelism made."""
    layout, device, dtype = mesh.layout, blueprint.device, blueprint.dtype
    model = copy.deepcopy(hollow.model)
    all_blocks = list(decoder_layers(model))
    blocks, regions = all_blocks, []

    scorer: Scorer
    if layout.pipeline > 1:
        stages = PipelineScorer(model, dtype, path, mesh)
        scorer, blocks = stages, [all_blocks[index] for index in stages.own_layers]
    else:
        scorer = Scorer(model, dtype, path)
    if layout.tensor > 1:
        plan, head = tensor_plan(blueprint.source.config), scorer.head
        for block in blocks:
            regions += split_block(block, plan, mesh.tensor, sequence=layout.sequence)
        if layout.sequence:
            split_sequence(all_blocks, mesh.tensor)
        split_vocabulary(unwrapped(model).get_input_embeddings(), head.module, mesh.tensor)
        scorer.head = SplitHead(**vars(head), group=mesh.tensor.get_group())
        regions.append(head.module)
    if mesh.context is not None:
        scorer.attend = partial(attend_across, mesh.context, scorer.attention)
    # Autocast would keep a cast of a stage's weights for each pack in flight. FSDP2 frees its casts.
    casts = layout.pipeline > 1 and dtype != torch.float32 and unwrapped(model) is model
    if layout.shards_weights or casts:
        shard(scorer, blocks, mesh.shard, gather_as, offload=layout.offload)

    for buffer in model.buffers():
        buffer.data = buffer.to(device)
    hollow.fill(model, lambda weight: torch.device("cpu") if layout.offload and is_sharded(weight) else device)
    world.gather(None)  # a slow disk is waited for here, where no time limit applies
    return scorer, regions

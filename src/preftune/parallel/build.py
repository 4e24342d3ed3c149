"""The order in which a model is split, loaded and checked."""

from __future__ import annotations

import copy
import gc
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from preftune import world
from preftune.console import log
from preftune.errors import InputError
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
from preftune.scoring.engine import Blueprint, Engine
from preftune.scoring.loading import load_model
from preftune.scoring.scorer import Path, Scorer, unwrapped
from preftune.scoring.selfcheck import choose_path, disagreement, probe_examples
from preftune.types import Needs


def build_parallel_engine(blueprint: Blueprint, layout: Layout) -> Engine:
    source = blueprint.source
    if source.loaded is not None and len(set(world.gather(source.fingerprint))) > 1:
        raise InputError("model: the processes were given different weights. Load or seed them alike.")
    mesh = make_mesh(layout, blueprint.device.type, dist.group.WORLD)
    log.info(f"{layout.processes} processes: {layout}")
    if layout.keeps_model_whole:
        return _replicated(blueprint, mesh)

    hollow = HollowModel(blueprint)
    path, expected = _survey(hollow, blueprint, layout)
    gc.collect()  # FSDP2's hooks hold the surveyed model in cycles
    _check_path(path, layout, hollow)
    scorer, regions = _split(hollow, blueprint, mesh, path, gather_as=blueprint.dtype)
    engine = SplitEngine(scorer, blueprint, mesh, hollow, regions)

    readouts = engine.score(probe_examples(source.vocab_size), Needs())
    found = torch.cat([readout.token_logps for readout in readouts if readout.token_logps is not None])
    fault = disagreement(found, expected, coarse=blueprint.dtype != torch.float32)
    if fault is not None:
        raise InputError(
            f"{_name(hollow)} cannot be split as {layout}: {fault}. "
            f"This layout would work: {Layout(shard=layout.processes)}."
        )
    return engine


def _replicated(blueprint: Blueprint, mesh: Mesh) -> Engine:
    torch.manual_seed(blueprint.seed)
    model = load_model(blueprint.source, blueprint.lora, blueprint.device, blueprint.dtype)
    scorer = Scorer(model, blueprint.dtype, "forward")
    try:
        choose_path(scorer, blueprint.source.settings.share_prefixes, blueprint.device)
        scorer.take(world.on_main(lambda: scorer.path))
        return ReplicatedEngine(scorer, blueprint, mesh)
    except BaseException:
        scorer.release()
        raise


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


def _check_path(path: Path, layout: Layout, hollow: HollowModel) -> None:
    needs_tree = layout.context > 1 or layout.sequence
    needs_head = layout.tensor > 1 or layout.pipeline > 1
    if (needs_tree and path != "shared") or (needs_head and path == "forward"):
        reason = "it cannot share prefixes" if needs_tree else "its head cannot be run apart from its blocks"
        raise InputError(
            f"{_name(hollow)} cannot be split as {layout}, since {reason}. "
            f"This layout would work: {Layout(shard=layout.processes)}."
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
        scorer.attend = partial(attend_across, mesh.context)
    if layout.shards_weights:
        shard(scorer, blocks, mesh.shard, gather_as, offload=layout.offload)

    for buffer in model.buffers():
        buffer.data = buffer.to(device)
    hollow.fill(model, lambda weight: torch.device("cpu") if layout.offload and is_sharded(weight) else device)
    world.gather(None)  # a slow disk is waited for here, where no time limit applies
    return scorer, regions


def _name(hollow: HollowModel) -> str:
    return type(unwrapped(hollow.model)).__name__

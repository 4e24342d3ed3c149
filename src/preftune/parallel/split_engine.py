"""The engine for a model of which each process holds a part."""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from preftune.core import world
from preftune.core.errors import InputError
from preftune.core.tensors import to_local, total_norm
from preftune.core.types import Example, Needs
from preftune.models.architecture import unwrapped
from preftune.models.meta import MetaModel
from preftune.models.residuals import in_fp32
from preftune.models.rounding import Rounding
from preftune.parallel.context import PackShard
from preftune.parallel.engine import ReplicatedEngine
from preftune.parallel.export import save_gathered
from preftune.parallel.gradients import Sum
from preftune.parallel.mesh import Mesh
from preftune.parallel.pipeline import PipelineScorer
from preftune.parallel.sharding import gathered, is_sharded, reshard
from preftune.parallel.tensor import is_split
from preftune.scoring.engine import Consumer, EngineSpec
from preftune.scoring.head import Head
from preftune.scoring.output import ScorerOutput
from preftune.scoring.pack import Pack
from preftune.scoring.packing import PackGroup
from preftune.scoring.passes import run_passes
from preftune.scoring.prefix_cache import PrefixCache
from preftune.scoring.scorer import Scorer
from preftune.scoring.selfcheck import probe_examples


class SplitEngine(ReplicatedEngine):
    """An engine for a model of which each process holds only a part."""

    can_retry = False  # the other ranks are already inside the next collective

    def __init__(self, scorer: Scorer, spec: EngineSpec, mesh: Mesh, meta: MetaModel, regions: list[nn.Module]) -> None:
        """Wrap a split scorer. In `regions`, each tensor rank gets only part of an unsplit weight's gradient."""
        self._whole_model, self._names, self._regions = meta.model, meta.names, regions
        super().__init__(scorer, spec, mesh)
        held: list[Any] = [None] * mesh.dims.pipeline
        dist.all_gather_object(held, list(self._tensors()), group=mesh.pipeline)
        self._stages_holding = Counter(name for names in held for name in names)
        self._first_holder = {name: rank for rank, names in reversed(list(enumerate(held))) for name in names}
        if spec.trains and not all(world.all_gather(bool(self.trainable()))):
            raise InputError(
                "parallel.pipeline: some stage has no weight to train. Let lora.targets name layers of every "
                "block, or set parallel.pipeline=1."
            )

    def trainable(self) -> dict[str, nn.Parameter]:
        """Return this process's trainable weights, by their names in the unsplit model."""
        return {self._names[name]: weight for name, weight in super().trainable().items()}

    def weights(self) -> dict[str, Tensor]:
        """Return this process's part of what a checkpoint saves, by the names in the unsplit model."""
        return {self._names.get(name, name): tensor for name, tensor in super().weights().items()}

    def parameter_groups(self) -> list[list[nn.Parameter]]:
        """Return the trainable weights grouped by device mesh, since a fused kernel takes only one."""
        groups: dict[Any, list[nn.Parameter]] = {}
        for weight in self.trainable().values():
            groups.setdefault(weight.device_mesh if isinstance(weight, DTensor) else None, []).append(weight)
        return list(groups.values())

    def gradient_norm(self) -> float:
        """Return the norm of the whole gradient, counting each weight once however many ranks hold it."""
        squares: dict[torch.device, list[Tensor]] = {}
        for name, weight in self.trainable().items():
            if weight.grad is not None:
                shards = weight.device_mesh.size() if isinstance(weight, DTensor) else 1
                copies = self._stages_holding[name] * world.size() // self.mesh.dims.pipeline // shards
                norm = total_norm([to_local(weight.grad)])
                squares.setdefault(norm.device, []).append(norm.double().square() / copies)
        return math.sqrt(sum(world.all_gather(sum(float(torch.stack(part).sum()) for part in squares.values()))))

    @contextmanager
    def unsharded(self) -> Iterator[None]:
        """Gather all weights within this context, so that each process can run the model alone."""
        assert self.mesh.dims.can_unshard
        with gathered(self.scorer):
            yield
            # A backward pass prefetches the module that ran last, so that must be the same on a process that sat idle.
            with torch.no_grad():
                probe = probe_examples(self.scorer.head.vocab_size)
                self.scorer(Pack(probe, [1], share=self.scorer.shares, device=self.device), Needs())

    def frozen_head(self) -> Head:
        """Gather a frozen copy of the whole head on every rank."""
        if self.scorer.path == "forward":
            return super().frozen_head()
        head = Head.of(unwrapped(self._whole_model))
        prefix = next(name for name, module in self._whole_model.named_modules() if module is head.module)
        module, whole = copy.deepcopy(head.module), self._gatherer()
        values = {name: whole(self._names[f"{prefix}.{name}"]) for name, _ in module.named_parameters()}
        module.load_state_dict(values, strict=False, assign=True)
        return replace(head, module=module.requires_grad_(False).eval())

    def whole_weights(self) -> tuple[Any, Callable[[str], Tensor]]:
        """Return the unsplit model on the meta device, and a collective that gathers one weight by name."""
        return self._whole_model, self._gatherer()

    def save(self, folder: Path, rounding: Rounding) -> None:
        """Gather the weights, and save them as a Hugging Face folder."""
        save_gathered(*self.whole_weights(), folder, rounding)

    def _tensors(self) -> dict[str, Tensor]:
        return {
            self._names.get(name, name): tensor for name, tensor in self.scorer.model.state_dict(keep_vars=True).items()
        }

    def _gatherer(self) -> Callable[[str], Tensor]:
        """Return a collective that gathers a copy of a whole tensor, by name, on every rank's device."""
        own, shapes = self._tensors(), self._whole_model.state_dict(keep_vars=True)

        def whole(name: str) -> Tensor:
            name = self._names.get(name, name)
            holder = self._first_holder[name]
            if holder == self.mesh.pipeline.rank():
                tensor = in_fp32(own[name]).to(self.device, copy=True)
                tensor = (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).contiguous()
            else:
                dtype = torch.float32 if shapes[name].requires_grad and self.spec.has_residuals else None
                tensor = torch.empty_like(shapes[name], dtype=dtype, device=self.device)
            if self.mesh.dims.pipeline > 1:
                dist.broadcast(tensor, group=self.mesh.pipeline, group_src=holder)
            return tensor

        return whole

    def _gradient_sums(self) -> list[Sum]:
        mesh, weights = self.mesh, dict(sorted(self.trainable().items()))
        in_regions = {weight for region in self._regions for weight in region.parameters()}
        sums = [
            *super()._gradient_sums(),
            (mesh.shard.get_group(), [w for w in weights.values() if not is_sharded(w)]),
            (mesh.tensor.get_group(), [w for w in weights.values() if w in in_regions and not is_split(w)]),
        ]
        # All stages hold what lies outside blocks, embedding and head. The two ends hold a tied weight.
        stages = mesh.dims.pipeline
        sums.append((mesh.pipeline, [w for name, w in weights.items() if self._stages_holding[name] == stages]))
        if stages > 2 and mesh.pipeline_ends is not None:
            sums.append((mesh.pipeline_ends, [w for name, w in weights.items() if self._stages_holding[name] == 2]))
        return sums

    def _run(self, batch: Sequence[Example], needs: Needs, consume: Consumer) -> None:
        """Run every pack, even an empty one, since the other ranks need this one's part in every collective."""

        def forward(pack: Pack, cache: PrefixCache) -> Tensor:
            microbatch = _Microbatch(pack, self.mesh, consume)
            return microbatch.finish(self.scorer(microbatch.fed, needs, cache))

        if not isinstance(self.scorer, PipelineScorer):
            run_passes(self.scorer, self._packs(batch), forward)
        elif queue := [_Microbatch(pack, self.mesh, consume) for pack in self._packs(batch)]:
            self.scorer.run(
                [microbatch.fed for microbatch in queue], needs, lambda index, own: queue[index].finish(own)
            )
        reshard(self.scorer)

    def _pack(self, batch: Sequence[Example], group: PackGroup) -> Pack:
        dims = self.mesh.dims
        return self.scorer.pack(batch, group, self.device, dims.context * (dims.tensor if dims.sequence else 1))


class _Microbatch:
    """A pack, the part of it that this rank feeds, and the step from this rank's output to the loss."""

    def __init__(self, pack: Pack, mesh: Mesh, consume: Consumer) -> None:
        self._pack, self._consume = pack, consume
        self._shard = None if mesh.context is None else PackShard(pack, mesh.context)
        self.fed = pack if self._shard is None else self._shard.pack

    def finish(self, own: ScorerOutput) -> Tensor:
        assert own.token_logps is not None
        nothing = own.token_logps[:0].sum()  # zero, but its backward passes through every layer
        if not self._pack.examples:
            return nothing
        loss = self._consume(self._pack, own if self._shard is None else self._shard.joined(own))
        return nothing if loss is None else nothing + loss

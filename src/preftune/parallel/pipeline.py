"""Pipeline parallelism on torch's 1F1B schedules.

Every stage runs the model's own forward, with stand-ins for what other stages hold. That keeps the weights'
names, the layers' indices, and whatever the model does round its blocks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

from preftune.core.types import Needs
from preftune.models import architecture
from preftune.models.architecture import unwrapped
from preftune.parallel.mesh import Mesh
from preftune.scoring.output import ScorerOutput
from preftune.scoring.pack import Pack
from preftune.scoring.scorer import Scorer, ScoringPath

# Given a pack's index and its output on the last stage, the scalar to run backward from.
Finish = Callable[[int, ScorerOutput], Tensor]


def stage_layers(layers: int, stages: int) -> list[range]:
    """Return each stage's range of layers. The early stages take the extra ones, since the last also runs the head."""
    counts = [layers // stages + (stage < layers % stages) for stage in range(stages)]
    return [range(start, stop) for start, stop in pairwise(accumulate(counts, initial=0))]


class _Placeholder(nn.Module):
    """Stands in for a module of another stage. `action` maps its first input to its output."""

    def __init__(self, module: nn.Module, action: Callable[[Tensor], Tensor] = lambda states: states) -> None:
        super().__init__()
        # Some models ask a block for its kind of attention before they call it.
        vars(self).update({name: value for name, value in vars(module).items() if isinstance(value, str | int)})
        self.action = action

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        return self.action(hidden_states)


class PipelineScorer(Scorer):
    """A scorer that holds this rank's pipeline stages. With P ranks, those are every Pth stage."""

    def __init__(self, model: Any, dtype: torch.dtype, path: ScoringPath, mesh: Mesh) -> None:
        dims, inner = mesh.dims, unwrapped(model)
        self._mesh = mesh
        blocks = architecture.blocks(model)
        self._layers = stage_layers(len(blocks), dims.pipeline * dims.virtual_stages)
        self._stages = range(mesh.pipeline.rank(), len(self._layers), dims.pipeline)
        self.own_layers = [index for stage in self._stages for index in self._layers[stage]]
        embedding, head = inner.get_input_embeddings(), inner.get_output_embeddings()
        self._width, self._wire = width, wire = embedding.weight.shape[1], embedding.weight.dtype

        for index in set(range(len(blocks))).difference(self.own_layers):
            blocks[index] = _Placeholder(blocks[index])
        if 0 not in self._stages:
            blank = _Placeholder(embedding, lambda ids: ids.new_zeros((*ids.shape, width), dtype=wire))
            inner.set_input_embeddings(blank)
        if len(self._layers) - 1 not in self._stages:
            inner.set_output_embeddings(_Placeholder(head))
        super().__init__(model, dtype, path)
        vars(self)["_blocks"] = blocks  # as a submodule it would give its weights second names

    def run(self, packs: Sequence[Pack], needs: Needs, finish: Finish) -> None:
        """Run the packs through the pipeline, and also backward if gradients are enabled.

        Every stage is given the same packs, so only hidden states are sent between them.
        """
        device, training = packs[0].tokens.device, torch.is_grad_enabled()
        # A schedule's buffers have one shape. Only what is sent is padded to it, never what is computed.
        longest = max(map(self._held_tokens, packs))

        def forward(stage: int, received: Tensor, index: int) -> Tensor:
            output = self(packs[index], needs, stage, received)
            if isinstance(output, ScorerOutput):
                output = finish(index, output)
            else:
                output = F.pad(output.flatten(0, 1).to(self._wire), (0, 0, 0, longest - output[..., 0].numel()))
            return output.requires_grad_() if training else output

        def example(stage: int) -> Tensor:
            if 0 < stage < len(self._layers):
                return torch.empty(longest, self._width, dtype=self._wire, device="meta", requires_grad=training)
            return torch.empty((), device="meta") if stage else torch.empty(1, dtype=torch.int64, device="meta")

        count, group = len(self._layers), self._mesh.pipeline
        stages: list[Any] = [
            PipelineStage(_Stage(forward, stage), stage, count, device, example(stage), example(stage + 1), group=group)
            for stage in self._stages
        ]
        options: dict[str, Any] = {"loss_fn": lambda loss, _: loss, "scale_grads": False}
        if len(stages) == 1:
            schedule: Any = Schedule1F1B(stages[0], len(packs), **options)
        else:
            schedule = ScheduleInterleaved1F1B(stages, len(packs), **options)
        indices = torch.arange(len(packs))
        inputs = [indices] if 0 in self._stages else []
        try:
            (schedule.step if training else schedule.eval)(*inputs, index=indices, target=indices, return_outputs=False)
        except RuntimeError as error:
            raise error.__cause__ or error from None  # torch wraps a stage's error in a list of its inputs

    def forward(self, pack: Pack, needs: Needs, stage: int, received: Tensor) -> ScorerOutput | Tensor:  # type: ignore[override]
        """Run one stage on a pack, and return its hidden states or, from the last stage, the pack's output."""
        layers, sent = self._layers[stage], []

        def receive(_: Tensor) -> Tensor:
            return received[: self._held_tokens(pack)].unflatten(0, (len(pack.tokens), -1))

        def send(states: Tensor) -> Tensor:
            sent.append(states)
            return states.detach()

        actions = {layers.start - 1: receive, layers.stop: send}
        with self._only(layers, actions):
            states = self.states(pack)
        return sent[0] if sent else self.read(states, pack, needs)

    def _held_tokens(self, pack: Pack) -> int:
        dims = self._mesh.dims
        return pack.tokens.numel() // (dims.tensor if dims.sequence else 1)

    @contextmanager
    def _only(self, layers: range, actions: dict[int, Any]) -> Iterator[None]:
        """Leave out this rank's other stages, and put `actions` in place of the neighbouring blocks."""
        blocks: Any = self._blocks
        others = {*self.own_layers, *actions}.intersection(range(len(blocks))).difference(layers)
        held = {index: blocks[index] for index in others}
        try:
            for index, block in held.items():
                blocks[index] = _Placeholder(block, actions[index]) if index in actions else _Placeholder(block)
            yield
        finally:
            for index, block in held.items():
                blocks[index] = block


class _Stage(nn.Module):
    """The module that a pipeline schedule calls. Each of its micro-batches is the index of one pack."""

    def __init__(self, forward: Callable[[int, Tensor, int], Tensor], stage: int) -> None:
        super().__init__()
        self._forward, self._stage = forward, stage

    def forward(self, received: Tensor, index: Tensor) -> Tensor:
        return self._forward(self._stage, received, int(index))

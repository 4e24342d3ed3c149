"""The engine runs a batch through the scorer. This one is a single process; `parallel` has the others."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from preftune.core import world
from preftune.core.allocator import keep_freed_memory
from preftune.core.tensors import total_norm
from preftune.core.types import Example, Needs, Totals
from preftune.models.architecture import unwrapped
from preftune.models.loading import ModelSpec, load_model
from preftune.models.precision import autocast
from preftune.models.residuals import restore_fp32
from preftune.models.rounding import Rounding
from preftune.models.saving import distinct_weights, save_model
from preftune.scoring.blocks import Blocks
from preftune.scoring.compile_check import compile_blocks
from preftune.scoring.head import Head
from preftune.scoring.kernels.choice import choose_kernels
from preftune.scoring.output import ScorerOutput, by_position
from preftune.scoring.pack import Pack
from preftune.scoring.packing import DEFAULT_BUDGETS, Budget, PackGroup, group_into_packs
from preftune.scoring.passes import run_passes
from preftune.scoring.prefix_cache import PrefixCache
from preftune.scoring.scorer import Scorer
from preftune.scoring.selfcheck import check_carrying, choose_path
from preftune.scoring.walk import plan_walk

# A pack's share of the batch's loss. It adds its metrics to the totals.
Loss = Callable[[Pack, ScorerOutput, Totals], Tensor]
Work = Callable[[], None]
# Takes a pack's whole output, and gives the loss to run backward from, if any.
Consumer = Callable[[Pack, ScorerOutput], Tensor | None]


@dataclass(frozen=True)
class EngineSpec(ModelSpec):
    """All that is needed to build an engine: the model to load, and the sizes that the memory plan chose."""

    pack_tokens: int | Literal["auto"] = "auto"
    budget: Budget | None = None  # what a plan has made of `auto`
    kept_chunks: int | None = None  # of logits, which backward then need not compute again
    examples: Sequence[Example] = ()  # a few of the run's, to check compiled blocks on
    largest_pack: int | None = None  # the most tokens that the memory plan allows at once


class Engine:
    """Runs batches through a model in packs, to score them or to take their gradient.

    Every process calls each method with the same arguments, and gets the same result.
    """

    data_ranks = 1  # the groups of processes that take different examples
    reports = True  # False on all but one of the processes that work on the same packs
    can_retry = True  # whether a pass that ran out of memory can be run again

    def __init__(self, scorer: Scorer, spec: EngineSpec) -> None:
        self.scorer, self.spec, self.device = scorer, spec, spec.device
        settings = spec.source.settings
        self.blocks = Blocks(scorer.model, recompute=settings.recompute is True, may_compile=settings.compile is True)
        self.follow_plan(spec)
        self.tokens_computed = 0  # in the last `backward`; over all processes, each token counts once
        self._prepared: tuple[Sequence[Example], Budget, list[Pack]] | None = None
        # cuDNN's attention builds a plan for each new shape, and the plain path and the sampler have many.
        self._had_cudnn = self.device.type == "cuda" and torch.backends.cuda.cudnn_sdp_enabled()
        if self._had_cudnn:
            torch.backends.cuda.enable_cudnn_sdp(False)

    def follow_plan(self, spec: EngineSpec) -> None:
        """Take the pack size and the number of kept logit chunks from `spec`."""
        self.budget = spec.budget or DEFAULT_BUDGETS[self.device.type]
        if isinstance(spec.pack_tokens, int):
            self.budget = Budget(spec.pack_tokens, spec.pack_tokens)
        self.scorer.head.kept_chunks = spec.kept_chunks

    @torch.no_grad()
    def score(self, batch: Sequence[Example], needs: Needs) -> list[ScorerOutput]:
        """Return each example's output, on the CPU and without gradient."""
        scored: list[tuple[Pack, ScorerOutput]] = []
        self._run(batch, needs, lambda pack, output: scored.append((pack, output)))
        outputs = by_position(scored)
        return [outputs[position] for position in range(len(batch))]

    def backward(self, batch: Sequence[Example], needs: Needs, loss: Loss, meanwhile: Work = lambda: None) -> Totals:
        """Add the whole batch's gradient to the trainable weights, and return the whole batch's totals.

        `meanwhile` is called when all packs are queued on the device, before the host waits for them.
        """
        totals = Totals()
        self._run(batch, needs, lambda pack, output: loss(pack, output, totals))
        meanwhile()
        return totals.floats()

    def prepare(self, batch: Sequence[Example]) -> None:
        """Build a batch's packs ahead of its `backward`."""
        self._prepared = batch, self.budget, [self._pack(batch, group) for group in self._own_groups(batch)]

    def carries(self, batch: Sequence[Example]) -> bool:
        """Return whether this batch's shared prefixes are carried across packs."""
        return self.scorer.carries and self.budget.carries and not any(example.images for example in batch)

    def walk(
        self, batch: Sequence[Example], positions: Sequence[int], pack_tokens: int, even: bool = False
    ) -> list[PackGroup]:
        """Plan the forward passes for some of a batch's examples, with shared prefixes carried across packs."""
        scorer = self.scorer
        return plan_walk(
            batch, positions, pack_tokens, even=even, rewards=scorer.rewards, rope_length=scorer.rope.length_for
        )

    def _run(self, batch: Sequence[Example], needs: Needs, consume: Consumer) -> None:
        """Score this process's packs, and run each backward from the loss that `consume` gives."""

        def forward(pack: Pack, cache: PrefixCache) -> Tensor | None:
            if not pack.examples and pack.subtree is None:  # a filler, which only a split model needs
                return None
            output = self.scorer(pack, needs, cache)
            return consume(pack, output) if pack.examples else None

        run_passes(self.scorer, self._packs(batch), forward)

    def _packs(self, batch: Sequence[Example]) -> Iterator[Pack]:
        packs: Iterable[Pack] = (self._pack(batch, group) for group in self._own_groups(batch))
        if self.scorer.images:  # which are then decoded while the pack before them runs
            packs = (pack for pack, _ in pairwise(chain(packs, [None])) if pack)
        if self._prepared is not None and self._prepared[:2] == (batch, self.budget):  # examples compare by identity
            packs = self._prepared[2]
        counted = 0
        for pack in packs:
            counted += pack.tokens.numel() if pack.examples or pack.subtree else 0
            yield pack
        if torch.is_grad_enabled():
            self.tokens_computed = counted if self.reports else 0

    def _own_groups(self, batch: Sequence[Example]) -> list[PackGroup]:
        """Plan this process's forward passes."""
        if self.carries(batch):
            return self.walk(batch, range(len(batch)), self.budget.tokens)
        # The largest first: if memory runs out, it does so at once, and later packs reuse its blocks.
        return sorted(group_into_packs(batch, self.budget, share=self.scorer.shares), key=lambda group: -group.tokens)

    def _pack(self, batch: Sequence[Example], group: PackGroup) -> Pack:
        return self.scorer.pack(batch, group, self.device)

    @contextmanager
    def uncompiled(self) -> Iterator[None]:
        """Run the blocks uncompiled within this context."""
        self.blocks.paused = True
        try:
            yield
        finally:
            self.blocks.paused = False

    @contextmanager
    def unsharded(self) -> Iterator[None]:
        """Gather the weights within this context, so that each process can run the model without the others."""
        yield

    @contextmanager
    def for_generating(self) -> Iterator[Any]:
        """Yield the model as transformers' `generate` needs it, with its own attention and uncompiled blocks."""
        with self.uncompiled(), self.scorer.own_attention() as model, autocast(self.device, self.scorer.dtype):
            yield model

    def trainable(self) -> dict[str, nn.Parameter]:
        """Return the trainable weights, by names that do not depend on how the model is split.

        A weight that the embedding and the head share is listed once, under the embedding's name.
        """
        return {name: weight for name, weight in self.scorer.model.named_parameters() if weight.requires_grad}

    def weights(self) -> dict[str, Tensor]:
        """Return the tensors that a checkpoint saves or overwrites in place: the adapter's, or else all."""
        model = self.scorer.model
        if unwrapped(model) is not model:
            return {name: weight.detach() for name, weight in self.trainable().items()}
        return distinct_weights(model)

    def parameter_groups(self) -> list[list[nn.Parameter]]:
        """Return the trainable weights in groups, each of which one fused optimiser kernel can update."""
        return [list(self.trainable().values())]

    def gradient_norm(self) -> float:
        """Return the norm of the whole gradient."""
        gradients = [weight.grad for weight in self.trainable().values() if weight.grad is not None]
        return float(total_norm(gradients))

    def frozen_head(self) -> Head:
        """Return the whole head as it is now, on this device."""
        return self.scorer.head.frozen()

    def whole_weights(self) -> tuple[Any, Callable[[str], Tensor]]:
        """Return the unsplit model, and a function that gives a whole weight by its name."""
        return self.scorer.model, self.scorer.model.state_dict().__getitem__

    def save(self, folder: Path, rounding: Rounding) -> None:
        """Save the model or its adapter as a Hugging Face folder."""
        save_model(self.scorer.model, folder, rounding)

    def release(self) -> None:
        """Undo all changes to the model's layers and attention, so that transformers can use it again."""
        if self._had_cudnn:
            torch.backends.cuda.enable_cudnn_sdp(True)
        self.blocks.undo()
        self.scorer.release()
        self.scorer.zero_grad()
        if self.spec.source.loaded is not None:
            restore_fp32(self.spec.source.loaded)  # the caller's model keeps all of the update


def whole_engine(spec: EngineSpec, make: Callable[[Scorer, EngineSpec], Engine] = Engine) -> Engine:
    """Load a model that this process holds whole, check it, choose its kernels, and return its engine."""
    with ExitStack() as on_failure:
        if spec.source.loaded is not None:
            on_failure.callback(restore_fp32, spec.source.loaded)
        scorer = Scorer(load_model(spec), spec.precision.compute, "forward", processor=spec.source.processor)
        on_failure.callback(scorer.release)
        if spec.device.type == "cpu":  # after loading, whose copies are not needed again
            keep_freed_memory()
        expected = choose_path(scorer, spec.source.settings.share_prefixes, spec.device)
        scorer.use_path(world.on_main(lambda: scorer.path))
        check_carrying(scorer, expected, spec.device)
        choose_kernels(scorer, spec.source.settings, spec.device, whole=True)
        engine = make(scorer, spec)
        on_failure.callback(engine.blocks.undo)
        if spec.source.settings.compile is True:
            compile_blocks(engine)
        on_failure.pop_all()
    return engine

"""The scorer: one module that owns decoder and head, and turns a pack into log-probabilities."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from preftune.core.tensors import on_device
from preftune.core.types import Example, Needs, TeacherOutput
from preftune.models.architecture import decoder, is_classifier, unwrapped
from preftune.models.precision import autocast
from preftune.models.private.transformers import attention_of, set_attention
from preftune.models.processor import ImageProcessor
from preftune.scoring.head import Head, RewardHead
from preftune.scoring.images import ImageFeed
from preftune.scoring.kernels.attention import TREE_ATTENTION, GraphMasks, TreeAttention, flex
from preftune.scoring.kernels.experts import Dispatch, group_experts
from preftune.scoring.kernels.recurrent import TreeScans, wrap_scans
from preftune.scoring.output import ScorerOutput
from preftune.scoring.pack import Pack
from preftune.scoring.packing import PackGroup
from preftune.scoring.prefix_cache import EmptyKeys, PrefixCache
from preftune.scoring.rope import SwitchingRope
from preftune.scoring.tree import Tree

# shared: trees and the chunked head. rows: one sequence a row and the chunked head.
# forward: one sequence a row through the model's own forward, with its full logits.
ScoringPath = Literal["shared", "rows", "forward"]


class Scorer(nn.Module):
    """Wraps a model, and turns a pack into log-probabilities.

    The model stays in eval mode, which turns off its own dropout without changing its config.
    """

    def __init__(
        self,
        model: Any,
        dtype: torch.dtype = torch.float32,
        path: ScoringPath = "shared",
        dispatch: Dispatch | None = None,
        processor: ImageProcessor | None = None,
    ) -> None:
        super().__init__()
        self.model = model.eval()
        self.dtype, self.rewards = dtype, is_classifier(model)
        self.tolerance = 0.0  # how far rounding may move a score at this precision; the self-check measures it
        self.carries = False  # whether a prefix can be carried across packs; the self-check decides it
        self.attention = TreeAttention()
        self.empty_keys: EmptyKeys = {}
        self.attend: Callable[..., Tensor] = self.attention  # context parallelism wraps it
        self.scans, self.rope = TreeScans(), SwitchingRope(model)
        self.images = None if processor is None else ImageFeed(model, processor)
        self._unwrap_scans = wrap_scans(model)
        self._ungroup = group_experts(model, dispatch)
        self.unfuse: Callable[[], None] = lambda: None
        config = unwrapped(model).config
        # Of the stock kernels, only the eager one applies a soft cap to attention scores.
        capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
        self._loaded_attention = attention_of(config)
        self._own_attention = "eager" if capped else self._loaded_attention
        self.use_path(path)

    def use_path(self, path: ScoringPath) -> None:
        """Switch to a scoring path, with the head and the attention that it needs."""
        model = unwrapped(self.model)
        self.path = path
        self.head = Head(nn.Identity(), model.config.get_text_config().vocab_size)
        if self.rewards:
            self.head = RewardHead(self.head.module if path == "forward" else model.score, self.head.vocab_size)
        elif path != "forward":
            self.head = Head.of(model)
        self._set_attention(TREE_ATTENTION if self.shares else self._own_attention)

    @property
    def shares(self) -> bool:
        """Return whether sequences are merged into trees, so that a shared prefix is computed once."""
        return self.path == "shared"

    def pack(self, batch: Sequence[Example], group: PackGroup, device: torch.device, multiple: int = 1) -> Pack:
        """Build a group's pack on the device, with its row padded to a multiple of `multiple` tokens."""
        build = partial(
            Pack,
            batch,
            group.positions,
            share=self.shares,
            rewards=self.rewards,
            rope_length=self.rope.length_for,
            subtree=group.subtree,
        )
        tokens = group.tokens
        if group.subtree is None and self.rope and self.shares:
            # Sequences that are encoded differently share less than the group counted on.
            tokens = build(device=torch.device("cpu")).tokens.numel()
        elif group.subtree is None and self.rewards:
            tokens += sum(len(batch[position].answers) for position in group.positions)
        length = math.ceil(max(tokens, 1) / multiple) * multiple if multiple > 1 else 1
        if self.attention.in_graph and self.attention.kernel == "flex":
            step = math.lcm(multiple, flex.BLOCK)  # once for the pack, so that no layer pads its own inputs
            length = math.ceil(flex.padded_length(tokens) / step) * step
        pack = build(device=device, min_length=length)
        pack.is_prefix, pack.waits = group.is_prefix, group.waits
        if pack.tree is not None:
            self.attention.graph_masks(pack.tree, device)  # the tree keeps them
        if self.images and pack.images:
            self.images.decode_ahead(pack)
        return pack

    def forward(self, pack: Pack, needs: Needs, cache: PrefixCache | None = None) -> ScorerOutput:
        """Score a pack. A prefix, or a pack that reads from one, needs its `cache`."""
        states = self.states(pack, cache=cache)
        return self.read(states if cache is None else cache.joined("states", states), pack, needs)

    def states(
        self, pack: Pack, attend: Callable[..., Tensor] | None = None, cache: PrefixCache | None = None
    ) -> Tensor:
        """Return the head's input for every token of the pack, as [rows x length, width]."""
        if pack.tree is not None:
            assert pack.position_ids is not None
            masks = None if attend else self.attention.graph_masks(pack.tree, pack.tokens.device)
            attend = attend or self.attend
            shown: dict[str, Any] = {}
            cache = cache or PrefixCache(self.empty_keys)
            if pack.images:
                assert self.images is not None
                with autocast(pack.tokens.device, self.dtype):
                    attend, shown = self.images.attention(attend, pack), self.images.tree_inputs(pack)
            with self.rope.encoding(pack):
                return self.states_of(pack.tokens, pack.position_ids, attend, pack.tree, masks, cache, **shown)
        model: Any = unwrapped(self.model) if self.path == "forward" else decoder(self.model)
        # Padding lies on the right, where a causal model never looks, so nothing need be masked.
        inputs = {"attention_mask": torch.ones_like(pack.tokens), "use_cache": False}
        accepted = inspect.signature(model.forward).parameters
        inputs = {name: value for name, value in inputs.items() if name in accepted}
        if pack.images:
            assert self.images is not None
            inputs |= self.images.plain_inputs([one for one, _ in pack.images], pack.tokens, pack.pixels.get(0))
        scores: list[Tensor] = []
        with autocast(pack.tokens.device, self.dtype), self.rope.encoding(pack), ExitStack() as hooks:
            if self.rewards and self.path == "forward":  # it returns one score a row, and a pack reads by token
                hooks.enter_context(model.score.register_forward_hook(lambda _, __, output: scores.append(output)))
            output = model(pack.tokens, **inputs)
        return _first_tensor(scores or output).flatten(0, 1)

    def states_of(
        self,
        tokens: Tensor,
        depths: Tensor,
        attend: Callable[..., Tensor],
        tree: Tree | None = None,
        masks: GraphMasks | None = None,
        cache: PrefixCache | None = None,
        **shown: Any,  # the inputs for images
    ) -> Tensor:
        """Return the head's input for one row of tokens at these depths, with attention computed by `attend`."""
        with autocast(tokens.device, self.dtype):
            output = decoder(self.model)(
                tokens,
                attention_mask=torch.ones_like(tokens),
                use_cache=False,
                preftune_tree=tree,
                preftune_depths=depths,
                preftune_attend=attend,
                preftune_scans=self.scans,
                preftune_masks=masks,
                preftune_cache=cache,
                **{"position_ids": depths} | shown,
            )
        return _first_tensor(output).flatten(0, 1)

    def read(self, states: Tensor, pack: Pack, needs: Needs) -> ScorerOutput:
        """Pass the states through the head, for what `needs` asks."""
        teacher = _teacher_output(pack) if needs.divergence else None
        # Answers that share a token may differ in what their teacher saw, so these are by token and not by read.
        by_token = states.index_select(0, pack.read_at[pack.read_of_token]) if teacher or needs.states else None
        with autocast(states.device, self.dtype):
            divergences = None
            if needs.divergence and teacher and by_token is not None:
                targets = pack.targets[pack.read_of_token]
                divergences, correct, logps = self.head.divergences(by_token, targets, teacher, needs.divergence)
            if divergences is None or needs.logp_gradient:
                reads = self.head.read(states.index_select(0, pack.read_at), pack.targets, needs)
                logps, correct, squares = (values.index_select(0, pack.read_of_token) for values in reads)
            prompt_states = states.index_select(0, pack.prompt_ends) if needs.logits else None
            logits = None if prompt_states is None else self.head.logits(prompt_states)
        return ScorerOutput(
            logps,
            correct,
            squares if needs.log_sum_sq else None,
            logits,
            prompt_states,
            token_states=by_token.to(self.dtype) if needs.states and by_token is not None else None,
            divergences=divergences,
        )

    @contextmanager
    def own_attention(self) -> Iterator[Any]:
        """Yield the model with its own attention in place of tree attention, as `generate` needs."""
        self._set_attention(self._own_attention)
        try:
            yield self.model
        finally:
            self._set_attention(TREE_ATTENTION if self.shares else self._own_attention)

    def release(self) -> None:
        """Restore the attention and the layers that the model came with."""
        self.unfuse()
        self._ungroup()
        self._unwrap_scans()
        self._set_attention(self._loaded_attention)

    def _set_attention(self, name: str | None) -> None:
        """Set the text model's attention implementation, and leave that of the vision or audio towers alone."""
        config = unwrapped(self.model).config
        parts = (getattr(config, key, None) for key in getattr(config, "sub_configs", ()))
        kept = [(part, attention_of(part)) for part in parts if part not in (None, config.get_text_config())]
        set_attention(config, name)
        for part, own in kept if config.get_text_config() is not config else ():
            set_attention(part, own)


def _teacher_output(pack: Pack) -> TeacherOutput | None:
    """Join the teacher's outputs for a pack's answers on its device, if they carry any."""
    parts = [answer.teacher for example in pack.examples for answer in example.answers if answer.teacher]
    if not parts:
        return None
    device, ids = pack.tokens.device, [part.token_ids for part in parts if part.token_ids is not None]
    values = on_device(torch.cat([part.values for part in parts]), device)
    return TeacherOutput(values, parts[0].head, on_device(torch.cat(ids), device) if ids else None)


def _first_tensor(output: Any) -> Tensor:
    """Return the logits or the last hidden states, from a tensor, a tuple or a dict."""
    if isinstance(output, Tensor):
        return output
    values = output.values() if isinstance(output, dict) else output
    return next(value for value in values if isinstance(value, Tensor) and value.ndim == 3)

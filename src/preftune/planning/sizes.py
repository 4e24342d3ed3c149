"""How large the model and the data are, in the terms that memory and time depend on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from preftune.core.types import Example
from preftune.models import architecture
from preftune.models.config import LoraConfig
from preftune.models.lora_targets import target_modules, target_parameters, vision_targets, whole_modules
from preftune.models.source import ModelSource
from preftune.scoring.pack import Pack, fed_sequences
from preftune.scoring.packing import Budget, group_into_packs


@dataclass(frozen=True)
class ModelSize:
    """A model's weight counts and dimensions."""

    weights: int  # of the base model
    trained: int
    embeddings: int  # the weights of the input embedding and the head, a tied pair once
    active: int  # the weights in the blocks that one token passes through
    dims: architecture.Dimensions
    has_blocks: bool  # to compile or recompute one by one
    experts: int = 0  # the weights in stacked experts

    @classmethod
    def of(cls, source: ModelSource, lora: LoraConfig) -> ModelSize:
        """Count a model's weights, and those that would be trained, without loading them."""
        model = source.loaded
        if model is None:
            model = source.on_meta()
            model.tie_weights()
        dims, parameters = architecture.dimensions(source.config), list(model.parameters())
        in_towers = {weight for tower in architecture.towers(model) for weight in tower.parameters()}
        weights, of_towers = sum(map(_count, parameters)), sum(map(_count, in_towers))
        which = source.settings.tune_vision
        frozen = in_towers - {
            weight for part in architecture.vision_parts(model, which) for weight in part.parameters()
        }
        trained = sum(_count(p) for p in parameters if p.requires_grad and p not in frozen)
        if lora.rank is not None:
            names = target_modules(model, lora) + vision_targets(model, which)[0]
            layers = (_shape(model.get_submodule(name).weight) for name in names)
            stacks = (model.get_parameter(name).shape for name in target_parameters(model, lora))
            trained = lora.rank * (sum(map(sum, layers)) + sum(count * sum(sides) for count, *sides in stacks))
            trained += sum(
                _count(p) for name in whole_modules(model, lora) for p in model.get_submodule(name).parameters()
            )
        elif source.adapter is not None:
            trained = sum(file.stat().st_size for file in source.adapter_files) // 4
        embeddings = sum(_count(p) for p in parameters if _shape(p) == (source.vocab_size, dims.width))
        experts = sum(_count(p) for stack in architecture.stacked_experts(model).values() for p in stack.parameters())
        active = weights - of_towers - embeddings - int(experts * (1 - dims.active_experts))
        return cls(weights, trained, embeddings, active, dims, bool(architecture.module_lists(model)), experts)


def _shape(weight: Any) -> tuple[int, ...]:
    """Return a weight's shape as the model uses it. A 4-bit weight is stored in another shape."""
    return tuple(getattr(getattr(weight, "quant_state", None), "shape", weight.shape))


def _count(weight: Any) -> int:
    return int(np.prod(_shape(weight)))


@dataclass(frozen=True)
class DataSize:
    """Token counts of a run's steps. The first three are means over some batches, and the next two are maxima."""

    tokens: float  # fed to the model in a step
    scored: float  # of those, the ones that pass through the head
    attended: float  # pairs of a query and a key that it sees
    largest_batch: int
    largest_prompt: int  # all the examples of one prompt, which a pack keeps together if it can
    longest: int  # the largest example in all of the data, which must fit into one pack
    answers: int  # of that example

    @classmethod
    def of(cls, batches: Sequence[Sequence[Example]], longest: Example, *, share: bool) -> DataSize:
        """Count the tokens of some typical batches and of the largest example."""
        counts, prompts = [], [0]
        for batch in batches:
            pack = Pack(batch, range(len(batch)), share=share, device=torch.device("cpu"))
            rows = [np.arange(len(sequence)) for example in batch for sequence in fed_sequences(example)]
            depths = np.concatenate(rows) if pack.tree is None else pack.tree.positions
            counts.append((len(depths), len(pack.read_at), int((depths + 1).sum())))
            prompts += [group.tokens for group in group_into_packs(batch, Budget(1, 2**31), share=share)]
        (alone,) = group_into_packs([longest], Budget(1, 1), share=share)
        tokens, scored_tokens, attended = np.mean(counts or [(0, 0, 0)], axis=0).tolist()
        largest = max((count[0] for count in counts), default=0)
        return cls(tokens, scored_tokens, attended, largest, max(prompts), alone.tokens, len(longest.answers))


@dataclass(frozen=True)
class TeacherSize:
    """What the memory plan needs to know about a teacher."""

    model: ModelSize | None  # None where it does not run in these processes at each step
    quantize: str | None = None
    is_start: bool = False  # it then has the policy's frozen weights, and a copy of the trained ones


@dataclass(frozen=True)
class SamplingSize:
    """The size of a step that samples its answers, with each at full length."""

    prompts: int
    answers: int  # to each
    tokens: int  # in each
    prompt_tokens: int  # of the longest prompt
    shared: int  # the tokens that all prompts begin with, which a cache holds once
    judge_bytes: int  # of a reward model
    engine: Literal["builtin", "vllm", "server"] = "builtin"
    may_fall_back: bool = False  # whether the built-in decoder takes over from a vLLM that does not fit
    own_gpus: int = 0  # of vLLM. With none, it shares the trainer's
    gpus_per_server: int = 1

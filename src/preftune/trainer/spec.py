"""What a Trainer is built from. All of it is read and checked before any weights load."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

from preftune.config import Config
from preftune.core import world
from preftune.core.errors import InputError
from preftune.models.config import LoraConfig
from preftune.models.device import choose_device
from preftune.models.quantized import check_quantizer
from preftune.models.source import find_reference
from preftune.objectives import Objective, build_objective
from preftune.parallel.dims import check_dims
from preftune.sampling.sampler import Sampler
from preftune.scoring.engine import EngineSpec
from preftune.setup.arguments import InMemory
from preftune.setup.policy import find_policy
from preftune.setup.teacher import TeacherSpec, find_teacher
from preftune.training.lean import check_8bit_kernel


@dataclass(frozen=True)
class TrainerSpec:
    """A resolved config, with the models that it names."""

    config: Config
    policy: EngineSpec
    tokenizer: Any
    fingerprint: str  # of the starting weights
    reference: EngineSpec | None = None  # only where it is another model
    teacher: TeacherSpec | None = None  # by default, the starting model
    sampler: Sampler | None = None  # by default, it is built from the `sample` section when first needed


def read_trainer_spec(config: Config, objects: InMemory) -> TrainerSpec:
    """Read the models that a config names, for a loop whose data and objectives are not known yet."""
    check_optional_kernels(config)
    policy, tokenizer = find_policy(config, objects, world.size())
    config, teacher = config.with_values(lora=policy.lora), None
    reference = other_reference(config, build_objective("sft"), policy, tokenizer, world.size())
    if config.teacher.model_fields_set or objects.teacher is not None:
        teacher = find_teacher(config, objects, policy, tokenizer, world.size())
    return TrainerSpec(config, policy, tokenizer, world.on_main(lambda: policy.source.fingerprint), reference, teacher)


def check_optional_kernels(config: Config) -> None:
    """Refuse quantised weights or 8-bit AdamW where the library for them is missing or cannot run."""
    check_quantizer(config.lora)
    if config.optim.name == "adamw8bit":
        check_8bit_kernel(torch.device("cpu") if config.parallel.offload else choose_device(config.model.device))


def other_reference(
    config: Config, objective: Objective, policy: EngineSpec, tokenizer: Any, processes: int
) -> EngineSpec | None:
    """Return the model of `reference.path`, if that is set, or refuse one that does not suit the objective."""
    if config.model.weights == "bf16" and config.reference.sync_every:
        raise InputError(
            "reference.sync_every: a reference in bf16 would lose its small moves. Set model.weights=fp32."
        )
    if not config.reference.path:
        return None
    other = frozen_spec(config, "reference.path", config.reference.path, policy, tokenizer, processes)
    if objective.needs.logits and other.source.vocab_size != policy.source.vocab_size:
        raise InputError(
            f"reference.path: its logit rows have {other.source.vocab_size} entries and the model's "
            f"{policy.source.vocab_size}, but this objective compares them whole. Name one with the same vocab_size."
        )
    return other


def frozen_spec(config: Config, key: str, path: str, policy: EngineSpec, tokenizer: Any, processes: int) -> EngineSpec:
    """Return the spec of another model with the policy's tokenizer, held as the policy is. `key` names its `path`."""
    other, lora = find_reference(path, policy.source, tokenizer, key), LoraConfig(quantize=config.lora.quantize)
    check_dims(config.parallel, other, lora, processes)
    return replace(policy, source=other, lora=lora, trains=False, frozen_base=policy.adapted)

"""The trainers whose configs convert: how to tell them apart, and the defaults in which they differ from ours."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from preftune.config import Config
from preftune.core.errors import InputError
from preftune.core.foreign_keys import OURS


@dataclass(frozen=True)
class Trainer:
    name: str
    marks: str  # keys that the trainers after it in the list lack
    defaults: Mapping[str, Any]


def _defaults(**values: Any) -> dict[str, Any]:
    return {"num_train_epochs": 3, "lr_scheduler_type": "linear", "warmup_steps": 0} | values


AXOLOTL = Trainer(
    "Axolotl",
    "base_model rl sequence_len micro_batch_size",
    {"micro_batch_size": 1, "warmup_ratio": 0.03, "sequence_len": 512, "excess_length_strategy": "drop"},
)
LLAMA_FACTORY = Trainer(
    "LLaMA-Factory",
    "stage finetuning_type cutoff_len pref_loss pref_beta lora_target dataset_dir",
    _defaults(stage="sft", finetuning_type="lora", lora_rank=8, learning_rate=5e-5, per_device_train_batch_size=8)
    | {"cutoff_len": 2048, "simpo_gamma": 0.5},
)
SWIFT = Trainer(
    "ms-swift",
    "rlhf_type tuner_type train_type split_dataset_ratio model",
    _defaults(lr_scheduler_type="cosine", tuner_type="lora", lora_rank=8, lora_alpha=32, weight_decay=0.1)
    | {"adam_beta2": 0.95, "simpo_gamma": 1, "truncation_strategy": "delete", "strict": False},
)
TRL = Trainer(
    "TRL",
    " ".join(OURS.keys() - Config.model_fields.keys()),
    _defaults(learning_rate=1e-6, per_device_train_batch_size=8, max_length=1024, lora_r=16, lora_alpha=32),
)
TRL_RATES = {"sft": 2e-5, "reward_model": 1e-4}  # the defaults of SFTConfig and RewardConfig
_SAMPLING = {"max_completion_length": 512, "temperature": 1.0}
TRL_ONLINE: dict[str, dict[str, Any]] = {
    "grpo": _SAMPLING | {"num_generations": 8, "loss_type": "dapo"},
    "rloo": _SAMPLING | {"num_generations": 2, "beta": 0.05},
    "online_dpo": {"learning_rate": 5e-7, "max_new_tokens": 64, "temperature": 0.9},
}


def trainer_of(theirs: Mapping[str, Any], file: Path) -> Trainer:
    if theirs.keys() <= Config.model_fields.keys():
        raise InputError(f"{file} has only preftune's own keys. Give it to `preftune train` as it is.")
    if not isinstance(theirs.get("model"), dict):  # as in NeMo's configs
        for trainer in (AXOLOTL, LLAMA_FACTORY, SWIFT, TRL):
            if theirs.keys() & trainer.marks.split():
                return trainer
    raise InputError(
        f"{file} is not a config of TRL, LLaMA-Factory, Axolotl or ms-swift. "
        "Expected keys such as model_name_or_path, base_model or learning_rate at its top level."
    )

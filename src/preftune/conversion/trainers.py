"""The trainers whose configs convert: how to tell them apart, and the defaults in which they differ from ours."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from preftune.config import Config
from preftune.core.errors import InputError


@dataclass(frozen=True, eq=False)
class OtherTrainer:
    """Describes another training library: the keys that identify its configs, and its defaults."""

    name: str
    model_key: str
    marks: str  # keys that at most one other trainer has
    defaults: Mapping[str, Any]


def _defaults(**values: Any) -> dict[str, Any]:
    return {"num_train_epochs": 3, "lr_scheduler_type": "linear", "warmup_steps": 0} | values


AXOLOTL = OtherTrainer(
    "Axolotl",
    "base_model",
    "datasets rl sequence_len micro_batch_size num_epochs val_set_size adapter sample_packing lora_target_linear "
    "pretraining_dataset process_reward_model",
    {"micro_batch_size": 1, "warmup_ratio": 0.03, "sequence_len": 512, "excess_length_strategy": "drop"},
)
LLAMA_FACTORY = OtherTrainer(
    "LLaMA-Factory",
    "model_name_or_path",
    "dataset template stage finetuning_type cutoff_len pref_loss pref_beta pref_ftx lora_target dataset_dir val_size "
    "plot_loss preprocessing_num_workers",
    _defaults(stage="sft", finetuning_type="lora", lora_rank=8, learning_rate=5e-5, per_device_train_batch_size=8)
    | {"cutoff_len": 2048, "simpo_gamma": 0.5},
)
SWIFT = OtherTrainer(
    "ms-swift",
    "model",
    "dataset template rlhf_type tuner_type train_type split_dataset_ratio val_dataset use_hf attn_impl "
    "truncation_strategy freeze_vit",
    _defaults(lr_scheduler_type="cosine", tuner_type="lora", lora_rank=8, lora_alpha=32, weight_decay=0.1)
    | {"adam_beta2": 0.95, "simpo_gamma": 1, "truncation_strategy": "delete", "strict": False},
)
TRL = OtherTrainer(
    "TRL",
    "model_name_or_path",
    "datasets dataset_name dataset_config dataset_train_split dataset_mixture dataset_mixer dataset_prompt_column "
    "use_peft lora_task_type reward_model_name_or_path reward_model_path teacher_model_name_or_path "
    "teacher_model_server_url",
    _defaults(learning_rate=1e-6, per_device_train_batch_size=8, max_length=1024, lora_r=16, lora_alpha=32),
)
# Keys of TRL's config classes. Other trainers have many of them too, but their files also have a mark.
_OF_TRL_CONFIGS = (
    "per_device_train_batch_size num_train_epochs lr_scheduler_type output_dir beta loss_type max_length "
    "max_completion_length num_generations reward_funcs desirable_weight undesirable_weight cpo_alpha simpo_gamma "
    "center_rewards_coefficient assistant_only_loss completion_only_loss lmbda seq_kd"
)
TRL_RATES = {"sft": 2e-5, "reward_model": 1e-4}  # the defaults of SFTConfig and RewardConfig
_SAMPLING = {"max_completion_length": 512, "temperature": 1.0}
TRL_ONLINE: dict[str, dict[str, Any]] = {
    "grpo": _SAMPLING | {"num_generations": 8, "loss_type": "dapo"},
    "rloo": _SAMPLING | {"num_generations": 2, "beta": 0.05},
    "online_dpo": {"learning_rate": 5e-7, "max_new_tokens": 64, "temperature": 0.9},
}
TRL_DISTILLATION: dict[str, dict[str, Any]] = {
    "distillation": _SAMPLING | {"beta": 1.0, "disable_dropout": False},
    "server": {"loss_top_k": 1},
    "gkd": {"learning_rate": 2e-5, "beta": 0.5, "lmbda": 0.5, "max_new_tokens": 128, "temperature": 0.9}
    | {"disable_dropout": True},
}


# Configs that share keys with those above but mean other things by them, and the keys that give each away.
_OTHERS = {
    "accelerate's launcher": "compute_environment distributed_type",
    "AutoTrain": "params",
    "LitGPT": "checkpoint_dir+out_dir",
    "LLaMA-Factory v1": "model_class dist_config kernel_config sample_backend model+cutoff_len model+peft_config",
    "Ludwig": "input_features",
    "Megatron-SWIFT": "model+global_batch_size model+micro_batch_size model+tensor_model_parallel_size",
    "MLX-LM": "iters fine_tune_type lora_parameters lora_layers",
    "NeMo": "exp_manager policy",
    "OpenRLHF": "pretrain",
    "torchtune": "checkpointer",
    "verl": "actor_rollout_ref",
}
_CONVERTED = "TRL, LLaMA-Factory, Axolotl or ms-swift"


def trainer_of(theirs: Mapping[str, Any], file: Path) -> OtherTrainer:
    """Return the trainer that most of the file's keys point to. Its defaults change the job, so a guess is refused."""
    keys = theirs.keys()
    if keys <= Config.model_fields.keys():
        raise InputError(f"{file} has only preftune's own keys. Give it to `preftune train` as it is.")
    for name, signs in _OTHERS.items():
        if sign := next((sign for sign in signs.split() if keys >= set(sign.split("+"))), None):
            raise InputError(
                f"{file} is not a config of {_CONVERTED}: it has {sign.replace('+', ' and ')}, as those of {name} do. "
                "Write the config by hand, from docs/config.md."
            )
    if not isinstance(theirs.get("model"), dict):
        # A key that names the model is common to many trainers, so it only adds to other evidence.
        evidence = {
            trainer: [*marks, *keys & {trainer.model_key}]
            for trainer in (AXOLOTL, LLAMA_FACTORY, SWIFT, TRL)
            if (marks := sorted(keys & set(trainer.marks.split())))
        }
        ranked = sorted(evidence, key=lambda trainer: -len(evidence[trainer]))
        if len(ranked) > 1 and len(evidence[ranked[0]]) == len(evidence[ranked[1]]):
            one, other = (f"{trainer.name}'s ({', '.join(evidence[trainer])})" for trainer in ranked[:2])
            raise InputError(f"{file} has keys that are {one}, and {other}. Remove those that its trainer ignores.")
        if ranked:
            return ranked[0]
        names_anothers_model = not keys.isdisjoint((AXOLOTL.model_key, SWIFT.model_key))
        if TRL.model_key in keys or (keys & set(_OF_TRL_CONFIGS.split()) and not names_anothers_model):
            return TRL
    raise InputError(
        f"{file} is not a config of {_CONVERTED}. Expected keys such as model_name_or_path, base_model with datasets, "
        "or model with dataset at its top level."
    )

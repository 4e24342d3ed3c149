"""Maps config keys of TRL, LLaMA-Factory, Axolotl and ms-swift to ours, for error messages and `convert`."""

from __future__ import annotations

# Our key, and theirs that take the same value.
SAME = {
    "out": "output_dir",
    "model.path": "model_name_or_path base_model",
    "model.revision": "model_revision revision_of_model",
    "model.tokenizer": "tokenizer_config tokenizer_name",
    "model.imports": "external_plugins",
    "model.trust_remote_code": "trust_remote_code",
    "model.compile": "torch_compile",
    "data.split": "dataset_train_split",
    "data.subset": "dataset_config",
    "data.limit": "max_samples",
    "train.seed": "seed",
    "optim.lr": "learning_rate",
    "optim.weight_decay": "weight_decay",
    "optim.eps": "adam_epsilon",
    "optim.clip": "max_grad_norm",
    "checkpoint.keep_last": "save_total_limit",
    "log.every": "logging_steps",
    "parallel.tensor": "tensor_parallel_size",
    "parallel.context": "context_parallel_size sequence_parallel_size sequence_parallel_degree",
}
# Our key, and theirs whose value needs translating, or counts only beside another key.
RELATED = {
    "model.path": "adapter_name_or_path adapters lora_model_dir",
    "model.precision": "bf16 fp16 dtype torch_dtype",
    "model.weights": "pure_bf16",
    "model.recompute": "gradient_checkpointing activation_checkpointing disable_gradient_checkpointing",
    "model.tune_vision": "freeze_vision_tower freeze_multi_modal_projector freeze_vit freeze_aligner",
    "lora.rank": "r lora_r lora_rank use_peft adapter finetuning_type tuner_type train_type peft_config",
    "lora.alpha": "lora_alpha",
    "lora.targets": "lora_target_modules lora_target target_modules target_regex lora_target_linear",
    "lora.variant": "use_dora use_rslora peft_use_dora peft_use_rslora",
    "lora.dropout": "lora_dropout",
    "lora.also_train": "lora_modules_to_save modules_to_save additional_target",
    "lora.experts": "lora_target_parameters target_parameters",
    "lora.quantize": "load_in_4bit load_in_8bit quantization_bit quant_bits",
    "reference.path": "ref_model ref_adapters ref_model_adapters",
    "reference.mode": "precompute_ref_log_probs",
    "reference.sync_every": "sync_ref_model ref_model_sync_steps",
    "reference.sync_alpha": "ref_model_mixup_alpha",
    "data.path": "dataset datasets dataset_name train_dataset dataset_mixture dataset_mixer",
    "data.turns": "mask_history",
    "data.columns": "columns dataset_prompt_column",
    "data.system": "system_prompt system default_system default_system_message",
    "data.template": "template chat_template chat_template_path chat_template_jinja",
    "data.max_tokens": "max_length max_seq_length cutoff_len sequence_len",
    "data.overlong": "truncation_mode truncation_strategy excess_length_strategy",
    "data.invalid": "strict",
    "data.image_root": "media_dir",
    "data.processor": "image_max_pixels image_min_pixels",
    "objective.name": "loss_type pref_loss stage rl rlhf_type dpo_loss_type",
    "objective.beta": "beta pref_beta rl_beta dpo_beta orpo_alpha",
    "objective.label_smoothing": "label_smoothing dpo_label_smoothing",
    "objective.sft_weight": "rpo_alpha cpo_alpha pref_ftx",
    "objective.gamma": "simpo_gamma",
    "objective.ld_alpha": "ld_alpha",
    "objective.wpo": "use_weighting dpo_use_weighting",
    "objective.f_divergence": "f_divergence_type",
    "objective.f_alpha": "f_alpha_divergence_coef",
    "objective.discopop_tau": "discopop_tau",
    "objective.length_average": "dpo_norm_loss",
    "objective.desirable_weight": "desirable_weight kto_chosen_weight kto_desirable_weight",
    "objective.undesirable_weight": "undesirable_weight kto_rejected_weight kto_undesirable_weight",
    "objective.center": "center_rewards_coefficient",
    "sample.count": "num_generations",
    "sample.max_tokens": "max_completion_length max_new_tokens",
    "sample.engine": "use_vllm vllm_mode",
    "sample.server": "vllm_server_base_url vllm_server_host vllm_server_port",
    "judge.function": "reward_funcs",
    "judge.weights": "reward_weights",
    "judge.model": "reward_model_name_or_path reward_model_path",
    "log.samples": "log_completions num_completions_to_print",
    "train.batch_size": "per_device_train_batch_size micro_batch_size gradient_accumulation_steps batch_size",
    "train.epochs": "num_train_epochs num_epochs",
    "train.max_steps": "max_steps",
    "train.shuffle": "disable_shuffling shuffle_dataset",
    "optim.name": "optim optimizer",
    "optim.schedule": "lr_scheduler_type lr_scheduler",
    "optim.warmup": "warmup_steps warmup_ratio",
    "optim.betas": "adam_beta1 adam_beta2",
    "eval.data": "eval_dataset val_dataset test_datasets dataset_test_split",
    "eval.holdout": "val_size val_set_size split_dataset_ratio test_split_size",
    "eval.every": "eval_steps eval_strategy evaluation_strategy evals_per_epoch",
    "eval.samples": "generate_during_eval",
    "eval.stop.patience": "early_stopping_patience early_stopping_steps early_stop_interval",
    "checkpoint.every": "save_steps save_strategy saves_per_epoch",
    "checkpoint.keep_best": "load_best_model_at_end",
    "checkpoint.metric": "metric_for_best_model",
    "log.trackers": "report_to use_wandb wandb_project use_tensorboard use_mlflow",
    "parallel.shard": "fsdp fsdp_config deepspeed",
}
# Why there is no such setting here.
ABSENT = {
    "The model's own dropout is always off.": "disable_dropout",
    "Answers are always packed, with no padding.": (
        "packing sample_packing eval_sample_packing padding_free dpo_padding_free pad_to_multiple_of "
        "pad_to_sequence_len group_by_length"
    ),
    "Fast kernels are chosen for you (model.kernels).": (
        "attn_implementation attn_impl flash_attn flash_attention use_liger_kernel enable_liger_kernel tf32"
    ),
    "Data is tokenized once, and cached for you.": (
        "dataset_num_proc preprocessing_num_workers dataloader_num_workers dataset_prepared_path overwrite_cache "
        "load_from_cache_file remove_unused_columns"
    ),
    "A prompt is never cut. data.max_tokens limits prompt plus answer.": "max_prompt_length max_prompt_len",
    "train.pack_tokens bounds memory, in validation too.": "per_device_eval_batch_size eval_batch_size",
    "Experts get no balancing loss.": "router_aux_loss_coef moe_aux_loss_coef",
    "Pass --resume to go on from the run's own checkpoints.": "resume_from_checkpoint auto_resume_from_checkpoints",
    "Upload the folder that `preftune export` writes.": "push_to_hub hub_model_id",
    "Use `preftune export --merge`.": "merge_lora",
    "Every run writes report.html.": "plot_loss",
}


def _by_their_key(table: dict[str, str]) -> dict[str, str]:
    return {theirs: ours for ours, names in table.items() for theirs in names.split()}


OURS = _by_their_key(SAME) | _by_their_key(RELATED)
REASONS = _by_their_key(ABSENT)


def foreign_hint(key: str) -> str | None:
    """Return a sentence on what replaces another trainer's config key here, or None if the key is unknown."""
    if OURS.get(key) == "train.batch_size":
        return "Here train.batch_size is the whole batch: batch size x accumulation steps x processes."
    if key in OURS:
        return f"Here that is {OURS[key]}."
    return REASONS.get(key)

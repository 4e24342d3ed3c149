"""Their settings for the model, the adapter, the optimiser and the run, as ours."""

from __future__ import annotations

from preftune.conversion.draft import Draft
from preftune.conversion.online import prompts_in_a_step
from preftune.conversion.trainers import AXOLOTL, LLAMA_FACTORY, SWIFT, TRL
from preftune.core.errors import InputError
from preftune.core.foreign_keys import RELATED, SAME
from preftune.data import is_jinja
from preftune.objectives.term import PRESETS

_OPTIMISERS = (
    dict.fromkeys(("adamw", "adamw_hf", "adamw_torch", "adamw_torch_fused", "paged_adamw_32bit"), "adamw")
    | dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit", "paged_adamw_8bit"), "adamw8bit")
    | {"sgd": "sgd"}
)
_SCHEDULES = {"cosine": "cosine", "linear": "linear", "constant": "constant", "constant_with_warmup": "constant"}
_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "auto": None}
_OVERLONG = {"keep_start": "truncate", "right": "truncate", "truncate": "truncate"}
_OVERLONG |= {"delete": "drop", "drop": "drop", "raise": "error"}
_TRACKERS = ("tensorboard", "wandb", "mlflow")


def translate(draft: Draft) -> None:
    """Fill in the settings of the model, the adapter, the optimiser and the run."""
    for ours, theirs in SAME.items():
        draft.set(ours, draft.take(theirs))
    for step in (
        _model,
        _images,
        _adapter,
        _tokens,
        _batch,
        _length,
        _optimiser,
        _validation,
        _checkpoints,
        _trackers,
    ):
        step(draft)


def _model(draft: Draft) -> None:
    if not draft.get("model.path"):
        draft.set("model.path", draft.word("model"))
    if draft.trainer is SWIFT and not draft.flag("use_hf"):
        draft.notes.append("Names are looked up on Hugging Face, not ModelScope.")
    if draft.flag("pure_bf16"):
        draft.set("model.weights", "bf16")
    bf16 = draft.take("bf16") if draft.theirs.get("bf16") == "auto" else draft.flag("bf16")
    if (fp16 := draft.flag("fp16")) or bf16 is True:
        draft.set("model.precision", "fp16" if fp16 and not bf16 else "bf16")
        draft.take("torch_dtype dtype")
    elif draft.trainer is TRL and bf16 is None:  # its dtype is that of the weights, and it computes in bf16 by default
        draft.set("model.precision", "bf16" if draft.word("torch_dtype dtype") == "bfloat16" else None)
    else:
        draft.set("model.precision", "fp32" if bf16 is False else None)
        draft.choose("torch_dtype dtype", "model.precision", _PRECISIONS)
    if draft.theirs.get("gradient_checkpointing") in ("offload", "offload_disk", "unsloth"):
        draft.set("model.recompute", True)
        draft.leave("gradient_checkpointing", "Activations are recomputed, and not offloaded.")
    elif (recompute := draft.flag("gradient_checkpointing activation_checkpointing")) is not None:
        draft.set("model.recompute", recompute)
    elif (disabled := draft.flag("disable_gradient_checkpointing")) is not None:
        draft.set("model.recompute", not disabled)
    for key in draft.theirs.keys() & set(RELATED["parallel.shard"].split()):
        draft.leave(key, "Under torchrun, processes shard a model that is too large for one. See the parallel section.")


def _images(draft: Draft) -> None:
    draft.set("data.image_root", draft.word("media_dir"))
    tower = draft.flag("freeze_vision_tower freeze_vit") is False
    projector = draft.flag("freeze_multi_modal_projector freeze_aligner") is False
    if tower or projector:
        draft.set("model.tune_vision", "all" if tower else "projector")
        draft.notes.append("model.tune_vision needs data with images. Remove it for text alone.")
    if tower and not projector:
        draft.notes.append("The projector is tuned with the vision tower here.")


def _adapter(draft: Draft) -> None:
    if draft.trainer is TRL:
        tuner = "lora" if draft.flag("use_peft") else "full"
    else:
        tuner = draft.word("adapter finetuning_type tuner_type train_type") or "full"
    if tuner not in ("full", "lora", "qlora"):
        raise InputError(f"{draft.file}: {draft.key}: preftune has no {tuner} tuning. Change it to lora or full.")
    adapts = tuner in ("lora", "qlora")
    if draft.trainer is SWIFT and not draft.get("optim.lr"):
        draft.set("optim.lr", draft.assume("learning_rate", 1e-4 if adapts else 1e-5))
    if not adapts:
        return
    four, eight = draft.flag("load_in_4bit"), draft.flag("load_in_8bit")
    draft.set("lora.quantize", "4bit" if four else "8bit" if eight else None)
    draft.choose("quantization_bit quant_bits", "lora.quantize", {"4": "4bit", "8": "8bit"})
    if adapters := draft.words("adapter_name_or_path adapters lora_model_dir"):
        if len(adapters) > 1 or draft.flag("create_new_adapter"):
            raise InputError(f"{draft.file}: only one adapter can be loaded. Merge the others into the model first.")
        draft.notes.append("model.path is the adapter, which names its base. It is also the default reference.")
        draft.set("model.path", adapters[0])
        draft.ours["model"].pop("revision", None)
        return
    if (rank := draft.number("lora_r lora_rank")) is None:
        raise InputError(f"{draft.file}: adapter is {tuner}, so lora_r is needed. Add it.")
    draft.set("lora.rank", rank)
    draft.set("lora.alpha", draft.number("lora_alpha"))
    if pattern := draft.word("target_regex"):
        draft.set("lora.targets", pattern)
    elif draft.flag("lora_target_linear"):
        draft.set("lora.targets", "all-linear")
    elif targets := draft.words("lora_target_modules lora_target target_modules"):
        draft.set("lora.targets", "all-linear" if targets in (["all"], ["all-linear"]) else targets)
    elif draft.trainer in (TRL, AXOLOTL):
        draft.notes.append("Every linear layer gets an adapter here. peft's default is often q_proj and v_proj alone.")
    if stacks := draft.words(RELATED["lora.experts"]):
        if all("experts" in name for name in stacks):
            draft.set("lora.experts", True)
            draft.notes.append("lora.experts adapts every stacked weight of the experts.")
        else:
            draft.leave(draft.key, "Of bare weights, only stacked experts can be adapted. See lora.experts.")
    _dropout(draft)
    draft.set("lora.also_train", draft.words(RELATED["lora.also_train"]) or None)
    if draft.flag("use_dora peft_use_dora"):
        draft.set("lora.variant", "dora")
    elif draft.flag("use_rslora peft_use_rslora"):
        draft.set("lora.variant", "rslora")


def _dropout(draft: Draft) -> None:
    """Convert the adapter's dropout. `disable_dropout` turns that off too, and most preference trainers set it."""
    entry = draft.ours["objective"]
    name = entry["name"] if isinstance(entry, dict) else ""
    usually_applies = name == "sft" or name in PRESETS or (name == "reward_model" and draft.trainer is LLAMA_FACTORY)
    disabled, rate = draft.flag("disable_dropout"), draft.number("lora_dropout")
    if disabled is None and not usually_applies:
        disabled = True
        if rate:
            draft.assume("disable_dropout", True)
    if disabled:
        return
    if rate is None and draft.trainer in (TRL, SWIFT) and not draft.get("lora.experts"):
        rate = draft.assume("lora_dropout", 0.05)
    draft.set("lora.dropout", rate or None)


def _tokens(draft: Draft) -> None:
    limits = RELATED["data.max_tokens"]
    if draft.nulls.isdisjoint(limits.split()) or not draft.theirs.keys().isdisjoint(limits.split()):  # null is no limit
        draft.set("data.max_tokens", draft.number(limits))
    if draft.get("data.max_tokens") and draft.trainer in (TRL, LLAMA_FACTORY) and "truncation_mode" not in draft.theirs:
        draft.set("data.overlong", "truncate")
    draft.choose(RELATED["data.overlong"], "data.overlong", _OVERLONG)
    if draft.get("data.overlong") == "truncate":
        draft.notes.append("data.overlong=truncate cuts only answers. A row whose prompt is too long is dropped.")
    if draft.trainer is SWIFT and draft.flag("strict") is False:
        draft.set("data.invalid", "drop")
    if template := draft.word("chat_template_jinja chat_template_path chat_template template"):
        if template.endswith((".jinja", ".j2")) or is_jinja(template):
            draft.set("data.template", template)
        elif template != "tokenizer_default":
            draft.leave(draft.key, "The tokenizer's own template is used. data.template takes a Jinja file.")


def _batch(draft: Draft) -> None:
    size = draft.number("per_device_train_batch_size micro_batch_size")
    if (steps := draft.number("gradient_accumulation_steps")) is None:
        if draft.trainer is SWIFT:  # it accumulates up to 16 examples, over all processes
            draft.set("train.batch_size", max(size or 1, draft.assume("examples in a step", 16)))
            return
        if whole := draft.number("batch_size"):
            size = whole
    size = (size or 1) * (steps or 1)
    size = prompts_in_a_step(draft, size) if draft.online in ("grpo", "rloo") else size
    draft.set("train.batch_size", size)
    if draft.asked("train.batch_size") is None:
        unit = ", in prompts" if draft.online else ""
        draft.notes.append(f"train.batch_size is the whole batch{unit}. If you ran on N GPUs, set it to N x {size}.")
    if not draft.online and draft.theirs.pop("shuffle_dataset", None) is not None:
        draft.leave("shuffle_dataset", "SFT shuffles each epoch whatever this says, as preftune does.")
    if draft.flag("disable_shuffling") or draft.flag("shuffle_dataset") is False:
        draft.set("train.shuffle", "none")


def _length(draft: Draft) -> None:
    if (steps := draft.number("max_steps")) and steps > 0:  # it overrides the epochs there
        draft.set("train.max_steps", steps)
    else:
        draft.set("train.epochs", draft.number(RELATED["train.epochs"]))


def _optimiser(draft: Draft) -> None:
    draft.choose(RELATED["optim.name"], "optim.name", _OPTIMISERS)
    draft.choose(RELATED["optim.schedule"], "optim.schedule", _SCHEDULES)
    if draft.theirs.get("lr_scheduler_type", draft.theirs.get("lr_scheduler")) != "constant":  # it has no warm-up
        warmup = draft.number("warmup_steps warmup_ratio")
        if not warmup and "warmup_ratio" in draft.theirs:  # steps beat a ratio, unless they are 0
            warmup = draft.number("warmup_ratio")
        draft.set("optim.warmup", int(warmup) if draft.key == "warmup_steps" and warmup >= 1 else warmup)
    if draft.get("optim.name") == "sgd":
        if draft.ours["optim"].pop("eps", None):
            draft.leave("adam_epsilon", "sgd does not use it.")
    elif (betas := [draft.number("adam_beta1"), draft.number("adam_beta2")]) != [None, None]:
        draft.set("optim.betas", [usual if b is None else b for b, usual in zip(betas, (0.9, 0.999), strict=True)])


def _interval(draft: Draft, kind: str, ours: str) -> None:
    """Convert how often to validate (`eval`) or to `save`."""
    strategy = draft.word(f"{kind}_strategy" + (" evaluation_strategy" if kind == "eval" else ""))
    if strategy in ("no", "False"):
        if kind == "save":
            draft.set("checkpoint.keep_last", 0)
        else:
            draft.leave(draft.key, "Held-out data is always scored. eval.holdout=0 holds out none.")
    elif strategy == "epoch":
        draft.set(ours, 1.0)
    elif strategy not in (None, "steps"):
        draft.leave(draft.key, f"There is no {strategy} here. See {ours}.")
    elif count := draft.number(f"{kind}s_per_epoch"):
        draft.set(ours, 1 / count)
    elif steps := draft.number(f"{kind}_steps"):
        epochs = None if draft.get("train.max_steps") else draft.get("train.epochs") or 1
        if steps >= 1:
            draft.set(ours, int(steps))
        elif epochs is None:
            draft.set(ours, max(1, round(steps * draft.get("train.max_steps"))))
        elif steps * epochs <= 1:  # their fraction is of the run, and ours of an epoch
            draft.set(ours, float(round(steps * epochs, 6)))
        else:
            draft.leave(draft.key, f"{ours} takes steps, or at most one epoch.")


def _validation(draft: Draft) -> None:
    if draft.get("eval.holdout") == 0:
        return
    _interval(draft, "eval", "eval.every")
    draft.set("eval.stop.patience", draft.number(RELATED["eval.stop.patience"]) or None)
    if draft.flag("load_best_model_at_end"):
        draft.set("checkpoint.keep_best", 1)
        draft.notes.append("model/ holds the last step. `preftune export --checkpoint best` gives the best one.")
        if metric := draft.word("metric_for_best_model"):
            metric = metric.removeprefix("eval_")
            offline = ("loss", "rewards/accuracies", "rewards/margins", "rewards/chosen")
            if metric in (("reward",) if draft.online else offline):
                draft.set("checkpoint.metric", metric)
            else:
                draft.leave(draft.key, "Set checkpoint.metric to one of docs/metrics.md.")


def _checkpoints(draft: Draft) -> None:
    if type(limit := draft.get("checkpoint.keep_last")) is int and limit <= 0:  # there it means all, and here none
        del draft.ours["checkpoint"]["keep_last"]
        draft.leave("save_total_limit", "checkpoint.keep_last takes how many to keep.")
    _interval(draft, "save", "checkpoint.every")


def _trackers(draft: Draft) -> None:
    if type(every := draft.get("log.every")) is float and every < 1:
        del draft.ours["log"]["every"]
        draft.leave("logging_steps", "log.every takes steps, not a fraction.")
    names = draft.words("report_to")
    if others := [name for name in names if name not in (*_TRACKERS, "none")]:
        draft.leave("report_to", f"There is no {', '.join(others)} here. log.trackers takes {', '.join(_TRACKERS)}.")
    if "wandb_project" in draft.theirs:
        names.append("wandb")
        draft.leave("wandb_project", "Set WANDB_PROJECT in the environment.")
    draft.set("log.trackers", [name for name in _TRACKERS if draft.flag(f"use_{name}") or name in names] or None)

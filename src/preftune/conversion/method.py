"""Which method a config trains with. TRL and ms-swift name theirs on the command line, so the keys must tell."""

from __future__ import annotations

import re

from preftune.conversion.draft import Draft
from preftune.conversion.trainers import AXOLOTL
from preftune.core.errors import InputError

# What preftune lacks, and the keys that ask for it.
_LACKING = {
    "PPO, nor the RLOO of TRL's early releases": "num_ppo_epochs total_episodes rloo_k kl_coef",
    "Nash-MD or XPO": "mixture_coef",
    "process reward model": "process_reward_model step_separator train_on_last_step_only",
    "pre-training": "pretraining_dataset text_column",
    "loss on the prompt": "train_on_inputs train_on_prompt",
    "such variant of SFT": "use_dft_loss enable_dft_loss use_dynamic_finetuning use_eaft_loss use_eaft use_asft_loss",
    "diffusion training": "diffusion",
    "unpaired BCO": "prompt_sample_size min_density_ratio max_density_ratio",
}
_LACKING_DATA_TYPES = ("completion", "pretrain", "stepwise_supervised")
# A method, and the keys or losses that no method below it has.
_SIGNS = {
    "kto": "kto apo_zero_unpaired desirable_weight undesirable_weight",
    "cpo": "simpo alphapo cpo_alpha simpo_gamma",
    "rm": "center_rewards_coefficient",
    "dpo": "loss_weights rpo_alpha ld_alpha use_weighting f_divergence_type discopop_tau sync_ref_model",
    "sft": (
        "nll chunked_nll dft packing packing_strategy eval_packing assistant_only_loss completion_only_loss "
        "dataset_text_field dataset_kwargs max_seq_length"
    ),
}
_OF_PREFERENCES = {"beta", "max_prompt_length", "label_smoothing", "precompute_ref_log_probs", "ref_model"}
_NAMED = re.compile(r"(?<![a-z])(online.?dpo|xpo|sft|dpo|kto|orpo|cpo|simpo|reward|grpo|rloo|ppo|gkd|prm|bco)(?![a-z])")


def find_method(draft: Draft, losses: list[str]) -> str:
    """Return the name of the training method that the file describes."""
    if method := draft.word("stage rl rlhf_type"):
        return method
    if draft.trainer is AXOLOTL:
        return "rm" if draft.flag("reward_model") else "sft"
    present = {*losses, *draft.theirs}
    prefers = bool(present & _OF_PREFERENCES)
    found = [method for method, signs in _SIGNS.items() if present & set(signs.split())]
    if found and not (found == ["sft"] and prefers):
        return found[0]
    if draft.theirs.get("lora_task_type") == "SEQ_CLS":
        return "rm"
    if isinstance(asked := draft.asked("objective.name"), str):
        return asked
    if losses:
        return "dpo"
    # ORPO and a reward model may have no key of their own.
    named = named_methods(draft) - ({"sft", "reward"} if prefers else set())
    if len(named) == 1:
        draft.notes.append(f"No key names the method, so {min(named)} is taken from the file's path or output_dir.")
        return "rm" if named == {"reward"} else named.pop()
    if prefers and (not named or "dpo" in named):
        draft.notes.append("The keys are DPO's. If the file is for ORPO or CPO, convert it with objective.name set.")
        return "dpo"
    raise InputError(
        f"{draft.file} does not say which method it is for, since {draft.trainer.name} takes that from the command. "
        "Add objective.name=sft, dpo, kto, orpo, reward_model or distill after the file's name."
    )


def named_methods(draft: Draft) -> set[str]:
    """Return the methods that the file's path and its output_dir mention."""
    names = (draft.file.stem, draft.file.absolute().parent.name, draft.theirs.get("output_dir", ""))
    found = _NAMED.findall(" ".join(map(str, names)).lower())
    return {"online_dpo" if name.startswith("online") else name for name in found}


def refuse_what_we_lack(draft: Draft) -> None:
    """Refuse a file that turns on a feature that preftune does not have."""
    for what, keys in _LACKING.items():
        for key in keys.split():
            if key in draft.theirs and str(draft.take(key)).lower() not in ("false", "no", "off"):
                raise InputError(f"{draft.file}: {key}: preftune has no {what}, so it cannot give the same job.")
    entries = draft.theirs.get("datasets")
    kinds = [entry.get("type") for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []
    lacking = [kind for kind in kinds if kind in _LACKING_DATA_TYPES]
    if draft.theirs.get("task_type", "causal_lm") not in ("causal_lm", "CAUSAL_LM") and "rlhf_type" not in draft.theirs:
        lacking.append(draft.theirs["task_type"])
    if lacking:
        raise InputError(
            f"{draft.file}: preftune has no training of the type {lacking[0]}, so it cannot give the same job."
        )

"""TRL's GRPO, RLOO and online DPO, as the `objective`, `sample` and `judge` sections."""

from __future__ import annotations

from typing import Any

from preftune.conversion.draft import Draft
from preftune.conversion.method import named_methods
from preftune.conversion.trainers import TRL, TRL_ONLINE
from preftune.core.errors import InputError
from preftune.objectives.term import PRESETS

# A method, and the keys or losses that no method below it has.
_SIGNS = {
    "online_dpo": "reward_model_path missing_eos_penalty judge",
    "rloo": "normalize_advantages reward_clip_range",
    "grpo": (
        "grpo dapo dr_grpo bnpo cispo sapo vespo luspo scale_rewards importance_sampling_level delta "
        "top_entropy_quantile multi_objective_aggregation use_bias_correction_kl"
    ),
}
_OF_GROUPS = (
    "num_generations reward_funcs reward_model_name_or_path num_iterations epsilon epsilon_high generation_batch_size "
    "steps_per_generation mask_truncated_completions log_completions"
)
_OF_SAMPLING = "use_vllm reward_weights max_new_tokens temperature"
_LOSSES: dict[str, dict[str, Any]] = {
    "dapo": {"name": "grpo"},
    "grpo": {"name": "grpo", "reduction": "sequence_mean"},
    "dr_grpo": {"name": "dr_grpo", "scale_rewards": "group"},  # TRL's leaves the scaling to another key
    "cispo": {"name": "cispo"},
}
# Settings that preftune lacks, with the values at which they do nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "top_k": (0, -1),
    "repetition_penalty": (1,),
    "top_entropy_quantile": (1,),
    "entropy_coef": (0,),
    "use_adaptive_entropy": (False,),
    "normalize_advantages": (False,),
    "missing_eos_penalty": (0,),
    "multi_objective_aggregation": ("sum_then_normalize",),
    **dict.fromkeys(("delta", "off_policy_mask_threshold", "reward_clip_range", "max_tool_calling_iterations"), ()),
    **dict.fromkeys(("generation_kwargs", "vllm_structured_outputs_regex", "vllm_guided_decoding_regex"), ()),
}
_TRL_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")


def find_online_method(draft: Draft) -> str | None:
    """Return `grpo`, `rloo` or `online_dpo`, or None for a method that trains on a file's answers."""
    losses = draft.theirs.get("loss_type")
    present = {*(key.removeprefix("trl.") for key in draft.theirs), str(losses)}
    asked, named = str(draft.asked("objective.name")), named_methods(draft)
    found = [method for method, signs in _SIGNS.items() if not present.isdisjoint(signs.split())]
    has_groups = not present.isdisjoint(_OF_GROUPS.split())
    stated = next((str(draft.theirs[key]) for key in ("stage", "rl", "rlhf_type") if key in draft.theirs), None)
    if draft.trainer is not TRL:
        if stated in PRESETS or (not stated and (found or has_groups or asked in PRESETS)):
            raise InputError(
                f"{draft.file}: of the online methods, only TRL's configs convert, and not {draft.trainer.name}'s."
            )
        return None
    if found:
        return found[0]
    if asked in PRESETS:
        return "rloo" if asked == "rloo" else "grpo"
    samples = not present.isdisjoint(_OF_SAMPLING.split())
    online = named & (TRL_ONLINE.keys() - ({"online_dpo"} if has_groups else set()))
    # A path may also name the method that the starting model was trained with.
    if len(online) == 1 and (has_groups or samples or (online == named and not losses and asked == "None")):
        draft.notes.append(f"No key names the method, so {min(online)} is taken from the file's path or output_dir.")
        return online.pop()
    if has_groups:
        draft.notes.append("The keys are GRPO's. If the file is for RLOO, convert it with objective.name=rloo.")
        return "grpo"
    if samples and ("max_new_tokens" in present or asked in ("dpo", "ipo")) and "xpo" not in named:
        return "online_dpo"
    if samples:
        raise InputError(
            f"{draft.file} is for a method that samples, and does not say which. "
            "Add objective.name=grpo, rloo or dpo after the file's name."
        )
    return None


def translate(draft: Draft, method: str) -> None:
    """Fill in the `objective`, `sample` and `judge` sections of an online method."""
    draft.defaults |= TRL_ONLINE[method]
    del draft.defaults["max_length"]
    refuse_other_jobs(draft)
    draft.set("objective", _online_dpo(draft) if method == "online_dpo" else _policy_gradient(draft, method))
    draft.set("sample.count", 2 if method == "online_dpo" else draft.number("num_generations"))
    draft.set(
        "sample.max_tokens", draft.number("max_new_tokens" if method == "online_dpo" else "max_completion_length")
    )
    translate_sampling(draft)
    if method != "online_dpo" and (draft.get("sample.top_p") not in (None, 1) or draft.get("sample.min_p")):
        draft.notes.append("The loss is over the tokens that top_p and min_p keep, as TRL's is with vLLM alone.")
    _judges(draft)


def translate_sampling(draft: Draft) -> None:
    """Fill in the keys of `sample` that all methods which sample have in common."""
    for key in ("temperature", "top_p", "min_p"):
        draft.set(f"sample.{key}", draft.number(key))
    if draft.flag("use_vllm"):
        draft.leave("use_vllm", "On CUDA, a run starts vLLM by itself if it is installed. See sample.engine.")


def prompts_in_a_step(draft: Draft, answers: int) -> int:
    """Convert a step's number of answers to prompts. TRL's GRPO and RLOO count answers, on each GPU."""
    count, asked = draft.get("sample.count"), draft.asked("train.batch_size")
    if type(count) is not int or count < 2:
        raise InputError(f"{draft.file}: num_generations should be a whole number from 2 (got {count!r}).")
    whole = asked * count if type(asked) is int else answers
    several_updates = {
        "generation_batch_size": whole,
        "steps_per_generation": draft.number("gradient_accumulation_steps") or 1,
    }
    for key, of_one_update in several_updates.items():
        if draft.number(key) not in (None, of_one_update):
            raise InputError(
                f"{draft.file}: {key}: each update here takes all that was sampled for it, so it cannot give the "
                f"same job. Remove the key, or add train.batch_size=PROMPTS if one update on your GPUs took as much."
            )
    if whole % count:
        raise InputError(
            f"{draft.file}: {answers} answers on each GPU are no whole number of groups of {count}, so the number of "
            f"GPUs matters. Add train.batch_size=PROMPTS, which is GPUs x {answers} / {count}."
        )
    return int(whole // count)


def refuse_other_jobs(draft: Draft) -> None:
    """Refuse settings of sampling and of the loss that preftune lacks, unless they do nothing."""
    for key, neutral in _NEUTRAL.items():
        if key in draft.theirs and draft.take(key) not in neutral:
            raise InputError(f"{draft.file}: {key}: preftune has no such setting, so it cannot give the same job.")
    if "chat_template_kwargs" in draft.theirs:
        draft.refuse_data("chat_template_kwargs", "Here each row holds that, in a column of the same name.")


def _policy_gradient(draft: Draft, method: str) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": "rloo"}
    if method == "grpo":
        if (loss := draft.word("loss_type")) not in _LOSSES:
            raise InputError(f"{draft.file}: preftune has no {loss} loss. Of GRPO's, it has {', '.join(_LOSSES)}.")
        entry = dict(_LOSSES[loss])
        if scale := draft.word("scale_rewards"):
            entry["scale_rewards"] = {"true": "group", "false": "none"}.get(scale.lower(), scale)
        if (level := draft.word("importance_sampling_level")) not in (None, "token", "sequence"):
            raise draft.wrong("token or sequence")
        entry |= {"ratio": level} if level == "sequence" else {}
    given = {key: draft.number(key) for key in ("beta", "num_iterations", "epsilon", "epsilon_high")}
    given["mask_truncated_completions"] = draft.flag("mask_truncated_completions")
    entry |= {key: value for key, value in given.items() if value is not None}
    if draft.flag("use_bias_correction_kl") is False and entry.get("beta"):
        raise InputError(f"{draft.file}: use_bias_correction_kl: the KL term here always has it, so it is another job.")
    if entry.get("beta") and entry.get("ratio") == "sequence":
        draft.notes.append("The KL term is weighted by each token's ratio here, and by the sequence's in TRL.")
    return entry


def _online_dpo(draft: Draft) -> dict[str, Any]:
    if (loss := draft.word("loss_type")) not in (None, "sigmoid", "ipo"):
        raise draft.wrong("sigmoid or ipo")
    if isinstance(betas := draft.theirs.get("beta"), list):
        if len(betas) > 1:
            raise InputError(f"{draft.file}: beta: preftune has no beta for each epoch. Give one value.")
        draft.theirs["beta"] = betas[0]
    if draft.theirs.pop("max_length", None):
        draft.leave("max_length", "A prompt is never cut. sample.max_tokens limits the answer.")
    draft.notes.append("Two answers with one score make no pair here. TRL takes the first as the better.")
    entry: dict[str, Any] = {"name": "ipo", "length_average": False} if loss == "ipo" else {"name": "dpo"}
    return entry if (beta := draft.number("beta")) is None else entry | {"beta": beta}


def _judges(draft: Draft) -> None:
    draft.set("judge.weights", draft.take("reward_weights"))
    functions, model = draft.words("reward_funcs"), draft.word("reward_model_name_or_path reward_model_path")
    if any(draft.asked(f"judge.{kind}") for kind in ("function", "model", "server")):
        return
    fix = "Add judge.function=module:name, a list of such, or judge.model=PATH after the file's name."
    if bool(functions) == bool(model):
        problem = "a reward model cannot be added to functions here" if model else "it names no reward"
        raise InputError(f"{draft.file}: {problem}. {fix}")
    if unknown := [name for name in functions if "." not in name and name not in _TRL_REWARDS]:
        raise InputError(f"{draft.file}: reward_funcs: {unknown[0]} is no import path. {fix}")
    paths = [":".join(name.rsplit(".", 1)) if "." in name else f"trl.rewards:{name}" for name in functions]
    draft.set("judge.model", model)
    draft.set("judge.function", paths[0] if len(paths) == 1 else paths or None)

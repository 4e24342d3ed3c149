"""TRL's DistillationConfig, ServerDistillationConfig and GKDConfig, as `objective`, `teacher` and `sample`."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

from preftune.conversion import online
from preftune.conversion.draft import Draft
from preftune.conversion.method import named_methods
from preftune.conversion.trainers import TRL, TRL_DISTILLATION
from preftune.core.errors import InputError

_OF_ANY = (
    "teacher_model_name_or_path teacher_model_init_kwargs teacher_model_revision teacher_model_server_url "
    "lmbda seq_kd loss_top_k"
)
_OF_OTHER_TRAINERS = "teacher_model teacher_model_server kd_trainer"
# TRL's other methods with a teacher, and how their own keys begin.
_VARIANTS = {
    "GOLD": ("use_uld_loss", "use_extended_uld", "uld_", "xtoken_", "teacher_tokenizer_name_or_path"),
    "IW-OPD": ("iw_opd_", "distillation_objective"),
    "MiniLLM": ("rkl_advantage", "single_step_decomposition", "kd_temperature"),
    "SDFT or SDPO": ("teacher_model_kind", "teacher_prompt_template", "teacher_update_rate", "distillation_"),
    "asynchronous distillation": ("teacher_server_urls", "teacher_top_k", "teacher_temperature"),
}
_OF_GKD = "lmbda seq_kd max_new_tokens"
_NOT_OF_GKD = "max_completion_length teacher_model_server_url loss_top_k use_vllm top_p top_k min_p"
_OF_SFT = "max_length max_seq_length dataset_kwargs dataset_num_proc packing"  # which GKDConfig inherits


def find_distillation(draft: Draft) -> str | None:
    """Return `distillation` or `gkd`, or None for a method without a teacher."""
    if draft.trainer is not TRL:
        keys = [key for key in f"{_OF_ANY} {_OF_OTHER_TRAINERS}".split() if draft.theirs.get(key)]
        if keys or draft.theirs.get("rlhf_type") == "gkd" or draft.asked("objective.name") == "distill":
            raise InputError(f"{draft.file}: of distillation, only TRL's configs convert, not {draft.trainer.name}'s.")
        return None
    for variant, starts in _VARIANTS.items():
        if key := next((key for key in draft.theirs if key.startswith(starts) and draft.theirs[key]), None):
            raise InputError(
                f"{draft.file}: {key}: the configs of TRL's {variant} do not convert. Those of DistillationTrainer "
                "and GKDTrainer do."
            )
    is_named_gkd = named_methods(draft) == {"gkd"}
    is_asked = (
        draft.asked("objective.name") == "distill" or draft.asked("teacher.path") or draft.asked("teacher.server")
    )
    if not (_first(draft, f"{_OF_ANY} {_OF_OTHER_TRAINERS}") or is_asked):
        return None
    of_gkd, not_of_gkd = _first(draft, _OF_GKD), _first(draft, _NOT_OF_GKD)
    if of_gkd and not_of_gkd:
        raise InputError(
            f"{draft.file} has GKDConfig's {of_gkd} and DistillationConfig's {not_of_gkd}, as the configs of GOLD and "
            "IW-OPD do. Their defaults differ, so keep the keys of one."
        )
    if of_gkd or not_of_gkd:
        return "gkd" if of_gkd else "distillation"
    if is_named_gkd or _first(draft, _OF_SFT):
        draft.notes.append("It is read as a GKDConfig. If it is a DistillationConfig, add max_completion_length to it.")
        return "gkd"
    draft.notes.append("It is read as a DistillationConfig. If it is a GKDConfig, add lmbda to it.")
    return "distillation"


def _first(draft: Draft, keys: str) -> str | None:
    return next((key for key in keys.split() if key in draft.theirs), None)


def translate(draft: Draft, method: str) -> None:
    """Fill in the `objective`, `teacher` and `sample` sections."""
    draft.defaults |= TRL_DISTILLATION[method]
    online.refuse_other_jobs(draft)
    draft.set("objective", {"name": "distill", "beta": draft.number("beta")})
    _teacher(draft)
    if method == "gkd" and draft.theirs.pop("shuffle_dataset", None) is not None:
        draft.leave("shuffle_dataset", "GKD shuffles each epoch whatever this says, as preftune does.")
    samples = _is_on_policy(draft) if method == "gkd" else draft.asked("objective.on_policy") is not False
    draft.set("objective.on_policy", samples)
    if samples:
        _sampled_answers(draft, "max_new_tokens" if method == "gkd" else "max_completion_length")
    else:
        _answers_of_the_file(draft)
    if method == "distillation":  # GKD's loss is always at temperature 1
        draft.set("objective.temperature", draft.get("sample.temperature") if samples else draft.number("temperature"))
    elif not samples and "temperature" in draft.theirs:
        draft.leave("temperature", "GKD uses it only to sample, and the answers are the file's.")


def _answers_of_the_file(draft: Draft) -> None:
    draft.set("data.turns", "last")  # GKD takes every earlier turn as the prompt
    for key in ("max_new_tokens", "max_completion_length"):
        if key in draft.theirs:
            draft.leave(key, "Nothing is sampled: the answers are the file's.")


def _sampled_answers(draft: Draft, limit: str) -> None:
    draft.online = "distill"
    draft.set("sample.max_tokens", draft.number(limit))
    if limit in draft.nulls:
        draft.leave(limit, "An answer always has a limit here. Set sample.max_tokens.")
    online.translate_sampling(draft)
    del draft.defaults["max_length"]
    for key in ("max_length", "max_seq_length", "truncation_mode"):
        if draft.theirs.pop(key, None):
            draft.leave(key, "A prompt is never cut. sample.max_tokens limits the answer.")


def _is_on_policy(draft: Draft) -> bool:
    """Return whether the student writes all answers, or none. GKD samples a batch with probability `lmbda`."""
    share, by_teacher = draft.number("lmbda"), draft.flag("seq_kd")
    if not 0 <= share <= 1:
        draft.key = "lmbda"
        raise draft.wrong("from 0 to 1")
    asked = draft.asked("objective.on_policy")
    samples = share >= 0.5 if asked is None else bool(asked)
    if 0 < share < 1:
        taken, other = ("all", "false") if samples else ("none", "true")
        draft.leave(
            "lmbda",
            f"There the student writes {share:.0%} of the answers. Here it writes all or none, and this config takes "
            f"{taken}. For the other, convert with objective.on_policy={other}.",
        )
    if by_teacher and not samples:
        draft.refuse_data(
            "seq_kd", "The teacher writes no answers during training here. `preftune sample` can write them first."
        )
    elif by_teacher and share < 1:
        draft.leave("seq_kd", "The student writes every answer, and the teacher none.")
    return samples


def _teacher(draft: Draft) -> None:
    if draft.asked("teacher.path") or draft.asked("teacher.server"):
        for key in [key for key in draft.theirs if key.startswith(("teacher_model", "loss_top_k", "loss_add_tail"))]:
            draft.leave(key, "Another teacher is given in its place.")
    elif "teacher_model_server_url" in draft.theirs:
        _served_teacher(draft)
    elif isinstance(draft.theirs.get("teacher_model_name_or_path"), dict):
        raise InputError(
            f"{draft.file}: teacher_model_name_or_path: a run has one teacher here. Add teacher.path=MODEL."
        )
    elif path := draft.word("teacher_model_name_or_path teacher_model"):
        draft.set("teacher.path", path)
        draft.set("teacher.revision", draft.word("teacher_model_revision"))
        _loading_arguments(draft)
    else:
        raise InputError(f"{draft.file} names no teacher. Add teacher.path=MODEL after the file's name.")


def _served_teacher(draft: Draft) -> None:
    draft.defaults |= TRL_DISTILLATION["server"]
    draft.set("teacher.server", draft.word("teacher_model_server_url"))
    draft.set("teacher.server_model", draft.word("teacher_model_name_or_path"))
    if draft.get("objective.beta") == 0:
        draft.set("teacher.top_k", draft.number("loss_top_k"))
    else:
        draft.leave(
            "loss_top_k",
            "With beta above 0, TRL compares only the teacher's top token and the sampled one. Here the loss is over "
            "the teacher's top teacher.top_k.",
        )
    if draft.flag("loss_add_tail") is False:
        draft.leave("loss_add_tail", "The tokens outside the teacher's top ones always count here, as one.")
    if draft.word("reverse_kl_top_1_mode"):
        draft.leave(draft.key, "The loss is over the teacher's top teacher.top_k.")


def _loading_arguments(draft: Draft) -> None:
    """Read the revision and the quantisation from `teacher_model_init_kwargs`, and list its other entries."""
    key = "teacher_model_init_kwargs"
    given: Any = draft.take(key) or {}
    if isinstance(given, str):  # TRL also takes JSON
        with suppress(ValueError, RecursionError):
            given = json.loads(given)
    if not isinstance(given, dict):
        raise draft.wrong("a group of arguments")
    if isinstance(nested := given.get("quantization_config"), dict):
        given = {name: value for name, value in given.items() if name != "quantization_config"}
        given |= {f"quantization_config.{name}": value for name, value in nested.items()}
    for name, value in given.items():
        last = str(name).removeprefix("quantization_config.")
        if name == "revision":
            draft.set("teacher.revision", value)
        elif last in ("load_in_4bit", "load_in_8bit"):
            draft.set("teacher.quantize", last.removeprefix("load_in_") if value else None)
        else:
            draft.leave(f"{key}.{name}", "The teacher is loaded with the settings of the model section.")

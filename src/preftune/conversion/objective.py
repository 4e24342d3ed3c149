"""Their method, loss and its parameters, as the `objective` and `reference` sections."""

from __future__ import annotations

from typing import Any

from preftune.conversion import distillation, online
from preftune.conversion.draft import Draft
from preftune.conversion.method import find_method, refuse_what_we_lack
from preftune.conversion.trainers import LLAMA_FACTORY, SWIFT, TRL, TRL_RATES
from preftune.core.errors import InputError
from preftune.core.foreign_keys import RELATED
from preftune.objectives import build_objective
from preftune.objectives.term import BUILTINS, PRESETS

_NAMES = {"sigmoid": "dpo", "rm": "reward_model", "alphapo": "simpo", "aot_pair": "aot_unpaired"}
# Values that ask for nothing, so that an objective without the parameter loses nothing.
_NEUTRAL = {"label_smoothing": 0, "wpo": False, "f_divergence": "reverse_kl", "length_average": False, "sft_weight": 0}
_PARAMETERS = "label_smoothing ld_alpha wpo f_divergence f_alpha discopop_tau length_average center"


def translate(draft: Draft) -> None:
    """Fill in the `objective` section, and what its method needs, such as a judge or a teacher."""
    refuse_what_we_lack(draft)
    if method := distillation.find_distillation(draft):
        distillation.translate(draft, method)
        return
    if method := online.find_online_method(draft):
        draft.online = method
        online.translate(draft, method)
    else:
        _from_a_file(draft)
    try:
        needs_reference = build_objective(draft.ours["objective"]).needs.reference
    except InputError as error:
        raise InputError(f"{draft.file} does not give a valid config:\n{error}") from None
    if needs_reference:
        _reference(draft)


def _from_a_file(draft: Draft) -> None:
    entries = _entries(draft)
    names = {entry["name"] for entry in entries}
    for parameter in ("beta", *_PARAMETERS.split(), "desirable_weight", "undesirable_weight"):
        _offer(draft, entries, parameter, draft.take(RELATED[f"objective.{parameter}"]))
    if (
        draft.trainer is TRL
        and "learning_rate" not in draft.theirs
        and (rate := TRL_RATES.get(entries[0]["name"]))
        and len(entries) == 1
    ):
        draft.theirs["learning_rate"] = draft.assume("learning_rate", rate)
    if names == {"sft"}:
        _scored_turns(draft)
    if "simpo" in names:
        if "beta" not in entries[0]:
            entries[0]["beta"] = draft.assume("beta", 0.1)
        _offer(draft, entries, "gamma", draft.number("simpo_gamma"))
        _offer(draft, entries, "alphapo_alpha", draft.number("alpha"))
    if draft.trainer is LLAMA_FACTORY:
        _llama_factory_terms(draft, entries)
    elif names & {"simpo", "cpo"}:
        weight = draft.number("cpo_alpha")
        _offer(draft, entries, "sft_weight", draft.assume("cpo_alpha", 1.0) if weight is None else weight)
    else:
        _offer(draft, entries[:1], "sft_weight", draft.number("rpo_alpha"))
    for entry in entries:
        if entry["name"] in ("robust", "udpo") and "label_smoothing" not in entry:
            draft.notes.append(f"{entry['name']} has a label_smoothing above 0 by default here, and 0 there.")
        if entry["name"] == "dpo" and entry.get("label_smoothing") and draft.trainer is TRL:
            draft.notes.append("TRL 1.20 ignores label_smoothing with the sigmoid loss. Here it applies.")
        if entry["name"] == "bco_pair" and draft.trainer is SWIFT:
            entry["reward_shift"] = True
    draft.set("objective", entries if "weight" in entries[0] else entries[0])


def _entries(draft: Draft) -> list[dict[str, Any]]:
    losses = draft.words("loss_type pref_loss dpo_loss_type")
    loss_key, method = draft.key, find_method(draft, losses)
    if method == "cpo" and losses not in ([], ["sigmoid"], ["simpo"], ["alphapo"]):
        raise InputError(
            f"{draft.file}: CPO's {', '.join(losses)} loss has no equivalent: ours uses a reference. "
            "docs/objectives.md shows how to write it as your own objective."
        )
    if method == "sft" and losses in (["nll"], ["chunked_nll"]):
        losses = []
    elif method == "sft" and losses and loss_key == "loss_type":
        raise InputError(f"{draft.file}: preftune has no {', '.join(losses)} loss for SFT.")
    if losses in ([], ["sigmoid"]) or method not in ("dpo", "kto", "cpo"):
        if losses not in ([], ["sigmoid"], [method]):
            draft.leave(loss_key, f"Not used with {method}.")
        losses = [method]
    entries: list[dict[str, Any]] = [{"name": _NAMES.get(loss, loss)} for loss in losses]
    known = ", ".join(sorted(BUILTINS.keys() - PRESETS.keys()))
    for loss, entry in zip(losses, entries, strict=True):
        if entry["name"] not in BUILTINS or entry["name"] in PRESETS:
            raise InputError(f"{draft.file}: preftune has no {loss} to train on a file's answers. It has {known}.")
    weights = draft.take("loss_weights dpo_loss_weights")
    if weights is None and len(entries) == 1:
        return entries
    weights = [1.0] * len(entries) if weights is None else weights
    if not isinstance(weights, list) or len(weights) != len(entries) or not all(map(_is_weight, weights)):
        raise draft.wrong(f"a list of {len(entries)} weights, one for each loss")
    return [entry | {"weight": weight} for entry, weight in zip(entries, weights, strict=True)]


def _is_weight(value: Any) -> bool:
    return type(value) in (int, float) and value >= 0


def _scored_turns(draft: Draft) -> None:
    if draft.flag("mask_history") or draft.theirs.get("loss_scale") == "last_round":
        draft.take("loss_scale")
        draft.set("data.turns", "last")
    flags = [draft.flag(key) for key in ("assistant_only_loss", "completion_only_loss")]
    if draft.trainer is TRL and not any(flags):
        draft.notes.append(
            "Only what the assistant says is learnt here. On `messages`, TRL learns the user's turns too."
        )


def _offer(draft: Draft, entries: list[dict[str, Any]], parameter: str, value: Any) -> None:
    """Give the value just read to each entry that uses it. Other trainers ignore what their loss does not."""
    if value is None or (parameter in _NEUTRAL and value == _NEUTRAL[parameter] and not _differs(entries, parameter)):
        return
    refusals = []
    for entry in entries:
        try:
            build_objective([entry | {"weight": 1, parameter: value}])
            entry[parameter] = value
        except InputError as error:
            takes_it = parameter in BUILTINS[entry["name"]].model_fields
            problem = str(error).partition(": ")[2]
            if takes_it and "would ignore this" not in problem:
                raise InputError(f"{draft.file}: {draft.key}: {problem}") from None
            refusals.append(problem if takes_it else f"{entry['name']} does not use it.")
    if len(refusals) == len(entries):
        draft.leave(draft.key, refusals[0])


def _differs(entries: list[dict[str, Any]], parameter: str) -> bool:
    """Return whether any entry's default for a parameter is not the neutral value, as with CPO's `sft_weight`."""
    neutral = _NEUTRAL[parameter]
    return any(getattr(BUILTINS[entry["name"]](), parameter, neutral) != neutral for entry in entries)


def _llama_factory_terms(draft: Draft, entries: list[dict[str, Any]]) -> None:
    """Add LLaMA-Factory's extra terms: an NLL that is a mean over answers, and a share of BCO."""
    first, nll = entries[0], draft.number("pref_ftx") or 0
    if first["name"] == "orpo":
        nll += 1
    share = draft.number("pref_bco_weight") if first["name"] not in ("orpo", "simpo", "kto", "sft") else None
    if share and share > 0:
        first["weight"] = 1 / (1 + share)
        beta = first.get("beta", 0.1)
        entries.append({"name": "bco_pair", "beta": beta, "reward_shift": True, "weight": share / (1 + share)})
    draft.key = "pref_ftx"
    _offer(draft, [first], "sft_weight", nll / first.get("weight", 1))
    if first.get("sft_weight"):
        first["sft_reduction"] = "sequence_mean"


def _reference(draft: Draft) -> None:
    if draft.flag("sync_ref_model"):
        draft.set("reference.sync_every", draft.number("ref_model_sync_steps") or 512)
        draft.set("reference.sync_alpha", draft.number("ref_model_mixup_alpha"))
        return
    if not draft.online and draft.flag("precompute_ref_log_probs"):
        draft.set("reference.mode", "precompute")
    if paths := draft.words("ref_adapters ref_model_adapters ref_model"):
        if len(paths) > 1:
            raise InputError(f"{draft.file}: {draft.key} names several adapters. Merge all but one into the model.")
        draft.set("reference.path", paths[0])

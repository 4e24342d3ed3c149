"""Builds an objective from the `objective` config, and refuses any key that would have no effect."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from preftune.core.errors import InputError, did_you_mean
from preftune.core.foreign_keys import foreign_hint
from preftune.core.section import Section, parse_section
from preftune.objectives import custom
from preftune.objectives.distill import Distill
from preftune.objectives.objective import Entry, Objective
from preftune.objectives.policy_gradient import PolicyGradient
from preftune.objectives.term import BUILTINS, PRESETS, NonNegative, Term


class _ListEntry(Section):
    weight: NonNegative = 1.0


def build_objective(spec: Any = None) -> Objective:
    """Build an objective from a name, a dict of `name` and parameters, or a list of those, each with a `weight`.

    In place of a name may stand an import path, a function, or a subclass of `PairObjective` or
    `UnpairedObjective` or an instance of one. An objective that is already built is returned as it is.
    """
    if isinstance(spec, Objective):
        return spec
    if not isinstance(spec, list | tuple):
        return Objective([_entry({} if spec is None else spec, "objective", listed=False)], listed=False)
    entries = [_entry(item, f"objective.{number}", listed=True) for number, item in enumerate(spec)]
    if not any(entry.weight for entry in entries):
        raise InputError("objective: the list needs an entry with a weight above 0.")
    if len({entry.term.needs().reward_head for entry in entries}) > 1:
        raise InputError("objective: a reward model has no log-probabilities, so reward_model must stand alone.")
    others = [entry.term for entry in entries if not isinstance(entry.term, Distill)]
    if len(entries) - len(others) > 1:
        raise InputError("objective: distill is listed twice. Keep one, whose beta can lie between the two.")
    if any(isinstance(term, PolicyGradient) for term in others) and len(others) > 1:
        raise InputError(
            "objective: a policy gradient must stand alone, or beside distill. To add rewards up, use judge.weights. "
            "To add a loss on other rows, use mix."
        )
    return Objective(entries, listed=True)


def _entry(spec: Any, key: str, *, listed: bool) -> Entry:
    values = dict(spec) if isinstance(spec, Mapping) else {"name": spec}
    name, term_class, preset = _resolve(values.pop("name", "dpo"), f"{key}.name")
    if "weight" in values and not listed:
        raise InputError(f"{key}.weight: only the entries of a list of objectives have a weight. Remove it.")
    weight = parse_section(_ListEntry, {"weight": values.pop("weight", 1.0)}, key).weight
    values = preset | values

    unknown = [str(parameter) for parameter in values if parameter not in term_class.model_fields]
    if unknown:
        raise InputError("\n".join(f"{key}.{word}: {_not_taken(word, name, term_class)}" for word in unknown))
    term = parse_section(term_class, values, key)
    idle = [
        f"{key}.{parameter}: {name} would ignore this, because {reason}."
        for parameter, reason in term.idle().items()
        if parameter in values
    ]
    if idle:
        raise InputError("\n".join(idle))
    if not issubclass(term_class, tuple(BUILTINS.values())):
        custom.try_out(parse_section(term_class, values, key), name)  # on a second instance, since it may keep state
    return Entry(name, term, weight)


def _resolve(named: Any, key: str) -> tuple[str, type[Term], dict[str, Any]]:
    """Return an objective's name for the config, its class, and the parameters that its preset or instance sets."""
    if isinstance(named, str) and ":" not in named:
        if named not in BUILTINS:
            raise InputError(
                f"{key}: unknown objective {named!r}. {did_you_mean(named.lower(), BUILTINS)} "
                "For your own, give an import path such as my_losses:my_loss."
            )
        return named, BUILTINS[named], PRESETS.get(named, {})
    found = custom.load(named, key) if isinstance(named, str) else named
    preset = {}
    if isinstance(found, Term):
        preset = {parameter: getattr(found, parameter) for parameter in found.model_fields_set}
        found = type(found)
    term_class = custom.term_class(found, key)
    return named if isinstance(named, str) else custom.import_path(found), term_class, preset


def _not_taken(parameter: str, name: str, term_class: type[Term]) -> str:
    owners = sorted(owner for owner, term in BUILTINS.items() if parameter in term.model_fields)
    if not owners:
        return f"unknown key. {foreign_hint(parameter) or did_you_mean(parameter, [*term_class.model_fields, 'name'])}"
    return (
        f"{name} does not use this. It takes {', '.join(term_class.model_fields)}. "
        f"{parameter} belongs to {', '.join(owners)}."
    )

"""Whether a run learns from a file's answers or from its own, and the settings that follow. It needs no torch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext

from preftune.config import Config
from preftune.core.errors import InputError
from preftune.core.key_usage import Command, idle_keys
from preftune.core.types import DataProfile, Trait
from preftune.data.formats.fields import TEACHER_CONTEXT
from preftune.data.prompt_rows import holds_prompts_alone
from preftune.data.teacher_context import check_context_column, has_context_column
from preftune.objectives import Objective, build_objective, custom
from preftune.objectives.entries import distill_entry, distills, entries_of
from preftune.objectives.policy_gradient import PolicyGradient
from preftune.objectives.term import BUILTINS
from preftune.run.mix_settings import mix_sources, named_for
from preftune.setup.arguments import InMemory, require_model_and_data, with_defaults
from preftune.training.config import REHEARSAL

_BATCH_SIZE = 8  # prompts. Each has several answers
_ANSWERS, _TEMPERATURE, _CONCURRENCY = 8, 1.0, 128


def is_online(config: Config, objects: InMemory) -> bool:
    """Return whether the run samples its answers. `with_objective` must have been applied."""
    samples = bool((distill_entry(config.objective) or {}).get("on_policy"))
    return has_judge(config, objects) or config.env.named or samples


def has_teacher(config: Config, objects: InMemory) -> bool:
    """Return whether another model than the start is named as the teacher."""
    return bool(config.teacher.path or config.teacher.server) or objects.teacher is not None


def with_objective(config: Config, objects: InMemory) -> Config:
    """Return the config with the objective that a judge or a teacher brings, and with `on_policy` decided."""
    spec, is_taught = config.objective, has_teacher(config, objects) or TEACHER_CONTEXT in config.data.columns
    plays = has_judge(config, objects) or config.env.named
    if is_taught and any(distills(entry.objective) for name, entry in config.mix.items() if name != REHEARSAL):
        # The teacher may be there for that source alone, unless nothing else could teach the main one.
        objects.rows = list(objects.rows) if isinstance(objects.rows, Iterator) else objects.rows
        is_taught = TEACHER_CONTEXT in config.data.columns or (
            not plays and holds_prompts_alone(config.data, objects.rows)
        )
    if isinstance(spec, dict):
        is_rewarded = plays and (has_judge(config, objects) or _environment_rewards(config, objects))
        if "name" not in spec and (is_taught or plays):
            spec, objects.objective_is_default = {"name": "distill" if is_taught else "grpo"} | spec, True
        name = spec.get("name")
        if is_rewarded and name == "distill":
            spec = [{"name": "grpo"}, spec]
        elif is_taught and isinstance(name, str) and BUILTINS.get(name) is PolicyGradient:
            spec = [spec, {"name": "distill"}]
    if not distills(spec):
        return config.with_values(objective=spec)

    if isinstance(objects.rows, Iterator):  # they are read more than once
        objects.rows = list(objects.rows)
    entries = entries_of(spec)
    own = next(entry for entry in entries if entry.get("name") == "distill")
    if plays and own.get("on_policy") is False:
        raise InputError("objective.on_policy: with a judge or an environment, the model samples. Remove it.")
    if "on_policy" not in own:
        own["on_policy"] = bool(plays or holds_prompts_alone(config.data, objects.rows))
    if TEACHER_CONTEXT not in config.data.columns and has_context_column(config.data, objects.rows):
        config = config.with_values(data={"columns": config.data.columns | {TEACHER_CONTEXT: TEACHER_CONTEXT}})
    return config.with_values(objective=entries if isinstance(spec, list) else own)


def checked_settings(config: Config, objects: InMemory) -> Config:
    """Return the config with the defaults that sampling brings, or refuse settings that do not go together."""
    require_model_and_data(config, objects)
    if idle := idle_keys(config, Command.TRAIN):
        raise InputError(
            f"{idle[0]} has no effect on this command. Remove it, or use `preftune {idle[0].split('.')[0]}`."
        )
    config = with_objective(config, objects)
    objective = build_objective(config.objective)
    check_sources(config, objects, objective)
    if is_online(config, objects):
        return _with_sampling(config, objects, objective)
    if idle := idle_keys(config, Command.OFFLINE):
        fix = "set objective.on_policy=true" if objective.distill else "add --judge"
        raise InputError(f"{idle[0]} has no effect on training from a file. Remove it, or {fix}.")
    if objective.policy_gradient:
        raise InputError("This objective learns from the model's own answers. Pass --judge to score them.")
    return config


def _with_sampling(config: Config, objects: InMemory, objective: Objective) -> Config:
    only_distills = not (objective.policy_gradient or objective.compares_answers)
    metric = "divergence" if only_distills and not has_judge(config, objects) else "reward"
    config = with_defaults(
        config,
        sample={"count": 1 if only_distills else _ANSWERS, "temperature": _TEMPERATURE, "seed": config.train.seed},
        train={} if only_distills else {"batch_size": _BATCH_SIZE},
        checkpoint={"metric": metric},
    )
    if config.sample.server:
        config = with_defaults(config, sample={"concurrency": _CONCURRENCY})
    if config.eval.stop:
        config = config.with_values(eval=with_defaults(config.eval, stop={"metric": metric}))
    if config.reference.mode in ("precompute", "data"):
        raise InputError("reference.mode: answers that are sampled at each step need a live reference. Remove it.")
    if config.eval.limit or config.eval.samples == 0:
        raise InputError(
            "Where the model samples its answers, eval.samples is the number of held-out prompts to answer, and "
            "eval.holdout=0 holds none out. Remove eval.limit and eval.samples=0."
        )
    if config.sample.overlap and objective.compares_answers:
        raise InputError("sample.overlap: only a policy gradient, such as grpo, corrects for stale answers. Remove it.")
    if not only_distills:
        check_learns_from_samples(config, objective, "sampled")
    elif config.sample.refill:
        raise InputError("sample.refill: distill learns from answers that tie as well. Remove it.")
    return config


def check_learns_from_samples(config: Config, objective: Objective, *traits: Trait) -> None:
    """Raise `InputError` if the objective cannot learn from `sample.count` judged answers to a prompt."""
    if config.sample.count < 2:
        raise InputError("sample.count: the model learns from the differences between its answers. Set 2 or more.")
    if objective.needs.reward_head:
        raise InputError("objective.name: a reward model writes no answers to judge. Train it on pairs.")
    kind: Trait = "ranked" if config.sample.count > 2 else "pair"
    counts = dict.fromkeys((kind, *traits), 1)
    profile = DataProfile(1, counts, {kind: f"with sample.count={config.sample.count}"})
    if kind == "ranked" and objective.splits_pairs:
        raise InputError("This objective takes a good and a bad answer to each prompt. Set sample.count=2.")
    objective.check(profile, batch_size=config.train.batch_size, reference_from_data=False)


def check_sources(config: Config, objects: InMemory, objective: Objective) -> None:
    """Refuse a `mix` entry that cannot be trained on, and a teacher that would teach nothing."""
    sources = {"data": (objective, config.data)}
    for one in mix_sources(config, objects):
        if one.objective.needs.reward_head != objective.needs.reward_head:
            why = "has no log-probabilities, so all sources or none must train one"
            with named_for(one.name):
                raise InputError(
                    f"a reward model {'writes no answers to keep. Remove it' if one.is_rehearsal else why}."
                )
        if not one.is_rehearsal:  # which has no part in the teacher
            sources[f"mix.{one.name}"] = one.objective, one.data
    for key, (own, settings) in sources.items():
        has_context, is_alone = TEACHER_CONTEXT in settings.columns, isinstance(own.spec(), dict)
        if has_context and (config.env.named and key == "data"):
            raise InputError(
                f"data.columns.{TEACHER_CONTEXT} does not work in episodes. Remove it, and name a teacher."
            )
        if has_context and not own.distill:
            raise InputError(
                f"{key}.columns.{TEACHER_CONTEXT}: only distill reads it. Remove it, or use that objective."
            )
        if has_context:
            source = key.removeprefix("mix.")
            with nullcontext() if key == "data" else named_for(source):
                check_context_column(settings, objects.rows if key == "data" else objects.mix_rows.get(source))
        if own.distill and config.teacher.server and own.distill.temperature != 1:
            raise InputError("objective.temperature: a server gives its top tokens at a temperature of 1. Remove it.")
        if key == "data" and own.distill and is_alone and not (has_context or has_teacher(config, objects)):
            raise InputError(
                "The teacher would be the model itself, on the same prompts, so there is nothing to learn. "
                f"Set teacher.path, teacher.server or data.columns.{TEACHER_CONTEXT}."
            )
    if has_teacher(config, objects) and not any(own.distill for own, _ in sources.values()):
        raise InputError("teacher: only the objective distill uses one. Remove it, or add distill to the objective.")


def has_judge(config: Config, objects: InMemory) -> bool:
    """Return whether a judge is named in the config or passed from Python."""
    return bool(config.judge.named) or objects.judge is not None


def _environment_rewards(config: Config, objects: InMemory) -> bool:
    factory = config.env.factory
    paths = list(factory.values()) if isinstance(factory, dict) else [factory] if factory else []
    found = (objects.env[path] if path in objects.env else custom.load(path, "env.factory") for path in paths)
    return any(hasattr(getattr(one, "func", one), "get_reward") for one in found)

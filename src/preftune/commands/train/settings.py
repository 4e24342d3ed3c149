"""Whether a run learns from a file's answers or from its own, and the settings that follow. It needs no torch."""

from __future__ import annotations

from preftune.commands.arguments import InMemory, require_model_and_data, set_keys, with_defaults
from preftune.config import Config
from preftune.core.errors import InputError
from preftune.core.types import DataProfile, Trait
from preftune.objectives import Objective, build_objective
from preftune.sampling.config import CLIENT_KEYS

_BATCH_SIZE = 8  # prompts. Each has several answers
_ANSWERS, _TEMPERATURE, _CONCURRENCY = 8, 1.0, 128


def is_online(config: Config, objects: InMemory) -> bool:
    return bool(config.judge.named) or config.env.named or objects.judge is not None


def checked_settings(config: Config, objects: InMemory) -> Config:
    """With the defaults that a judge brings."""
    require_model_and_data(config, objects)
    if idle := set_keys(config, "rounds", "antislop"):
        raise InputError(
            f"{idle[0]} has no effect on this command. Remove it, or use `preftune {idle[0].split('.')[0]}`."
        )
    if not is_online(config, objects):
        # A server answers the held-out prompts and the checks, which a split model cannot.
        used = {f"sample.{key}" for key in ("server", "server_model", *CLIENT_KEYS)}
        idle = [key for key in set_keys(config, "sample", "judge") if key not in used]
        if idle := idle + ["log.samples"] * (config.log.samples is not None):
            raise InputError(f"{idle[0]} has no effect on training from a file. Remove it, or add --judge.")
        if build_objective(config.objective).policy_gradient:
            raise InputError("This objective learns from the model's own answers. Pass --judge to score them.")
        return config
    config = with_defaults(
        config,
        sample={"count": _ANSWERS, "temperature": _TEMPERATURE, "seed": config.train.seed},
        train={"batch_size": _BATCH_SIZE},
        checkpoint={"metric": "reward"},
    )
    if config.sample.server:
        config = with_defaults(config, sample={"concurrency": _CONCURRENCY})
    if config.eval.stop:
        config.eval = config.eval.model_copy(
            update={"stop": with_defaults(config.eval, stop={"metric": "reward"}).stop}
        )
    if isinstance(config.objective, dict) and "name" not in config.objective:
        config.objective, objects.objective_is_default = {"name": "grpo"} | config.objective, True
    if config.reference.mode in ("precompute", "data"):
        raise InputError("reference.mode: answers that are sampled at each step need a live reference. Remove it.")
    if config.eval.limit or config.eval.samples == 0:
        raise InputError(
            "With a judge, eval.samples is the number of held-out prompts to answer, and eval.holdout=0 holds none "
            "out. Remove eval.limit and eval.samples=0."
        )
    objective = build_objective(config.objective)
    if config.sample.overlap and not objective.policy_gradient:
        raise InputError("sample.overlap: only a policy gradient, such as grpo, corrects for stale answers. Remove it.")
    check_learns_from_samples(config, objective, "sampled")
    return config


def check_learns_from_samples(config: Config, objective: Objective, *traits: Trait) -> None:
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

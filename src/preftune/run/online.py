"""The inputs of a run that learns from its own answers: prompts, judges and a sampler."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from preftune.config import Config
from preftune.core.errors import InputError
from preftune.core.run_folder import RunFolder
from preftune.core.types import Filters
from preftune.data.prompts import Prompts
from preftune.models.source import ModelSource
from preftune.objectives import Objective
from preftune.objectives.entries import distills
from preftune.parallel.dims import ParallelDims
from preftune.run.corpora import stored_config
from preftune.sampling.judges.finding import find_judges
from preftune.sampling.judges.metrics import NAMES
from preftune.sampling.judges.rewards import Judges
from preftune.sampling.server import ServerSampler
from preftune.scoring.engine import EngineSpec
from preftune.setup.arguments import InMemory
from preftune.setup.sampling import (
    check_can_sample,
    find_environment,
    find_prompts,
    find_sampler,
    split_prompts,
    with_token_budget,
    without,
)
from preftune.training.sampled import SampledBatches


def read_prompt_splits(
    config: Config, objects: InMemory, source: ModelSource, tokenizer: Any
) -> tuple[Config, dict[str, Prompts]]:
    """Return the config with its holdout and the length of an answer decided, and the prompts by split."""
    settings, prompts = config.eval, find_prompts(config, source, tokenizer, "prompts", rows=objects.rows)
    if (
        objects.objective_is_default
        and not distills(config.objective)
        and {"chosen", "rejected"} <= prompts[0].columns.keys()
    ):
        raise InputError(
            "The data holds pairs, and with a judge only their prompts are read. For that, set objective.name=grpo. "
            "To learn from the pairs, remove the judge: `preftune eval` takes it afterwards."
        )
    splits = {}
    if settings.test_data or objects.test_rows is not None:
        test = find_prompts(config, source, tokenizer, "test prompts", settings.test_data or [], objects.test_rows)
        prompts, splits["test"] = without(prompts, test, "eval.test_data"), test
    if settings.data or objects.validation_rows is not None or (settings.holdout != 0 and len(prompts) > 1):
        config, prompts, splits["val"] = split_prompts(config, objects, source, tokenizer, prompts)
    began = stored_config(config) if config.out else None
    sample = with_token_budget(config, source, tokenizer, prompts, began.sample.max_tokens if began else None)
    return config.with_values(sample=sample), {"train": prompts} | splits


def sampled_batches(
    config: Config,
    objects: InMemory,
    objective: Objective,
    policy: EngineSpec,
    tokenizer: Any,
    prompts: Prompts,
    processes: int,
) -> SampledBatches:
    """Build the batch source of a run that samples its answers, with its sampler, judges and environment."""
    dims, settings = ParallelDims.of(config.parallel, processes), config.sample
    check_can_sample(config, processes)
    if objective.policy_gradient:
        if dims.tensor > 1 and (settings.top_p < 1 or settings.min_p):
            raise InputError("parallel.tensor splits the logits, which sample.top_p and min_p need whole. Remove them.")
        objective.needs = replace(objective.needs, filters=settings.filters)
    environment = find_environment(config, objects, policy.source, tokenizer)
    if judges := find_judges(config.judge, objects.judge, policy.device, environment):
        judges.try_out(prompts, settings.count)
    elif objective.policy_gradient or objective.compares_answers:
        if environment is None:
            raise InputError("Nothing scores the answers. Pass --judge, or set objective.name=distill.")
        raise InputError("Nothing scores the episodes. Pass --judge, or give env.factory's class a `get_reward`.")
    served = RunFolder(Path(config.out or "")).served
    sampler = find_sampler(config, policy.source, tokenizer, prompts.corpus, served=served, environment=environment)
    sampler.try_out(prompts)
    if isinstance(sampler, ServerSampler):
        protocol, filters = sampler.protocol, settings.filters if objective.policy_gradient else Filters()
        if objection := protocol.objection(sampler.model, filters):
            raise InputError(f"{protocol.client.name} {objection}.")
    return SampledBatches(prompts, config.train, objective, sampler, judges)


def online_metric_names(judges: Judges | None, objective: Objective) -> set[str]:
    """Return the names of the metrics that a run that samples will log."""
    names = {name for name in NAMES if judges or not name.startswith(("reward", "frac"))}
    names |= {f"rewards/{label}/mean" for label in (judges.labels if judges else ())}
    return names | ({"divergence"} if objective.distill else set())

"""Everything that a run needs, read and checked before any weights load."""

from __future__ import annotations

import copy
import glob
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from preftune import data
from preftune.commands.arguments import InMemory
from preftune.commands.checks import find_checks
from preftune.commands.sampling import find_sampler
from preftune.commands.setup import find_policy, with_pictures
from preftune.commands.stored_runs import as_recorded
from preftune.commands.train.corpora import read_corpora, stored_config
from preftune.commands.train.online import online_metric_names, read_prompt_splits, sampled_batches
from preftune.commands.train.settings import is_online
from preftune.config import Config
from preftune.core.console import log
from preftune.core.errors import InputError, did_you_mean
from preftune.core.run_folder import RunFolder
from preftune.core.types import Example, Scores, Totals, prompt_key
from preftune.core.yaml_text import read_yaml
from preftune.data import path_and_split
from preftune.data.prompts import Prompts
from preftune.evaluation.checks.suite import Checks
from preftune.evaluation.verdict import FEWEST_PROMPTS
from preftune.models.config import LoraConfig
from preftune.models.loading import check_trainable, mention_limits
from preftune.models.processor import find_processor
from preftune.models.source import ModelSource, find_reference
from preftune.objectives import Objective
from preftune.objectives.traits import Traits
from preftune.parallel.dims import ParallelDims, check_dims
from preftune.sampling.sampler import Sampler
from preftune.scoring.config import ReferenceConfig
from preftune.scoring.engine import EngineSpec
from preftune.scoring.output import ScorerOutput, make_scores, token_count
from preftune.training.batches import BatchSource, CorpusBatches, EvalBatches
from preftune.training.config import CheckpointConfig
from preftune.training.sampled import SampledBatches


@dataclass
class Inputs:
    config: Config  # resolved: it repeats the run from any folder
    objective: Objective
    tokenizer: Any
    policy: EngineSpec
    reference: EngineSpec | None  # only where it is another model
    batches: BatchSource
    validation: EvalBatches | None
    test: EvalBatches | None
    counts: dict[str, dict[str, int]]
    prompts: dict[str, Prompts]  # by split, where the answers are sampled
    checks: Checks
    server: Sampler | None  # the one that samples through `sample.server`

    @property
    def online(self) -> SampledBatches | None:
        return self.batches if isinstance(self.batches, SampledBatches) else None

    @property
    def judged(self) -> EvalBatches | None:
        """What the verdict rests on."""
        return self.test or self.validation


def read_inputs(
    config: Config,
    objects: InMemory,
    objective: Objective,
    processes: int,
    resumed: dict[str, Any] | None = None,
    checked: bool = True,
) -> Inputs:
    """`resumed` is the record of the run to go on with. Without `checked`, the run has no checks of its own."""
    config = config.model_copy(deep=False)
    policy, tokenizer = find_policy(config, objects, processes, objective.needs.reward_head)
    source = policy.source if resumed is None else as_recorded(policy.source, resumed)
    if source.rewards:
        if config.eval.samples or config.eval.sample_tokens:
            raise InputError("A reward model writes no answers. Remove eval.samples and eval.sample_tokens.")
        config.eval = config.eval.model_copy(update={"samples": 0})
    if resumed is not None and config.optim.lr is None and (began := stored_config(config)):
        config.optim = config.optim.model_copy(update={"lr": began.optim.lr})  # whatever the default is by now
    if resumed is not None and (file := RunFolder(Path(config.out or "").expanduser()).config_file).exists():
        config.data = config.data.as_stored(read_yaml(file).get("data") or {})
    config.reference = _resolved_reference(config.reference, objective, is_online(config, objects))
    reference = None
    if config.reference.path:
        other = find_reference(config.reference.path, source, tokenizer)
        if objective.needs.logits and other.vocab_size != source.vocab_size:
            raise InputError(
                f"reference.path: its logit rows have {other.vocab_size} entries and the model's {source.vocab_size}, "
                "but this objective compares them whole. Name a model with the same vocab_size."
            )
        as_policy = LoraConfig(quantize=config.lora.quantize)
        reference = replace(policy, source=other, lora=as_policy, trains=False, frozen_base=policy.adapted)
        check_dims(config.parallel, other, reference.lora, processes)
    if config.model.weights == "bf16" and config.reference.sync_every:
        raise InputError(
            "reference.sync_every: a reference in bf16 would lose its small moves. Set model.weights=fp32."
        )

    prompts, resumes = {}, resumed is not None
    if is_online(config, objects):
        prompts = read_prompt_splits(config, objects, source, tokenizer)
        corpora, counts = (
            {split: own.corpus for split, own in prompts.items()},
            {"train": prompts["train"].corpus.counts},
        )
    else:
        corpora, counts = read_corpora(config, objects, objective, source, tokenizer, resumes)
    counts = {split: counts.get(split, {}) | {"examples": len(corpus)} for split, corpus in corpora.items()}
    source = with_pictures(source, config.data, tokenizer, *corpora.values())
    policy = replace(policy, source=source)
    check_trainable(policy)
    check_dims(config.parallel, source, config.lora, processes)  # now that it is known whether there are pictures
    if source.processor and reference is not None:
        if find_processor(reference.source, tokenizer, {}) is None:
            raise InputError("reference.path: the data has pictures, and that model reads none. Name one that does.")
        reference = replace(reference, source=replace(reference.source, processor=source.processor))
    mention_limits(source)

    if template := data.custom_template(config.data):
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.chat_template = template  # the result must chat as it was trained to
    _resolve_defaults(config, objective, source, "val" in corpora)
    batches: BatchSource = CorpusBatches(corpora["train"], config.train)
    if prompts:
        batches = sampled_batches(config, objects, objective, policy, tokenizer, prompts["train"], processes)
    if isinstance(config.optim.warmup, int) and config.optim.warmup > batches.steps:
        log.warning(f"optim.warmup is longer than the run's {batches.steps} steps, so optim.lr is never reached.")
    validation = EvalBatches(corpora["val"], config.train, config.eval.limit) if "val" in corpora else None
    test = EvalBatches(corpora["test"], config.train) if "test" in corpora else None
    _check_watched_metrics(config, objective, batches, validation)
    for key in ("samples", "sample_tokens"):
        if getattr(config.eval, key) and not (validation or test):
            raise InputError(f"eval.{key} needs held-out prompts. Set eval.data or eval.holdout, or remove it.")
    generates = ParallelDims.of(config.parallel, processes).can_unshard or bool(config.sample.server)
    trained = corpora["train"].prompt_keys
    checks = find_checks(config, objects, source, tokenizer, trained, generates) if checked else Checks()
    server = _find_server(config, source, tokenizer, batches) if config.sample.server else None
    inputs = Inputs(
        config, objective, tokenizer, policy, reference, batches, validation, test, counts, prompts, checks, server
    )
    if not prompts and (warning := too_few_held_out(inputs)):
        log.warning(warning)
    return inputs


def _find_server(config: Config, source: ModelSource, tokenizer: Any, batches: BatchSource) -> Sampler:
    if source.rewards or source.processor:
        why = "a reward model writes no answers" if source.rewards else "pictures are not sent to a server"
        raise InputError(f"sample.server: {why}. Remove it.")
    if isinstance(batches, SampledBatches):
        return batches.sampler
    return find_sampler(config, source, tokenizer, None, served=RunFolder(Path(config.out or "")).served)


def too_few_held_out(inputs: Inputs) -> str | None:
    """A warning where there is held-out data, but too little for a verdict."""
    if inputs.judged is None:
        return None
    prompts: set[int] = set()
    for batch in inputs.judged:
        prompts.update(prompt_key(example.prompt) for example in batch)
        if len(prompts) >= FEWEST_PROMPTS:
            return None
    held = len(set(inputs.judged.corpus.prompt_keys.tolist()))
    total = held + len(set(inputs.batches.corpus.prompt_keys.tolist()))
    if held >= FEWEST_PROMPTS:
        fix = "Raise eval.limit, or remove it."
    elif inputs.test or not inputs.config.eval.holdout:
        fix = f"Add prompts to {'eval.test_data' if inputs.test else 'eval.data'}."
    elif total >= 2 * FEWEST_PROMPTS:
        fix = f"Set eval.holdout={math.ceil(1000 * FEWEST_PROMPTS / total) / 1000:g}."
    else:
        fix = f"The data has only {total} prompts: add more."
    return f"There will be no verdict: it takes {FEWEST_PROMPTS} held-out prompts, and there are {len(prompts)}. {fix}"


def _resolved_reference(settings: ReferenceConfig, objective: Objective, online: bool) -> ReferenceConfig:
    if isinstance(settings.cache, str) and Path(settings.cache).expanduser().is_file():
        raise InputError(f"reference.cache: {settings.cache} is a file. Name a folder, or false.")
    if objective.needs.reference:
        automatic = "live" if settings.sync_every or online else "precompute"
        return settings.model_copy(update={"mode": automatic}) if settings.mode == "auto" else settings
    if idle := [key for key in settings.model_dump(exclude_defaults=True) if key != "cache"]:
        raise InputError(
            f"reference.{idle[0]}: this objective uses no reference. Remove it, or choose one such as dpo."
        )
    return settings


def _resolve_defaults(config: Config, objective: Objective, source: ModelSource, validates: bool) -> None:
    def settle(section: str, **values: Any) -> None:
        setattr(config, section, getattr(config, section).model_copy(update=values))

    width = getattr(source.config.get_text_config(), "hidden_size", 0)
    if config.optim.lr is None and not width:
        raise InputError("optim.lr: the default follows the model's hidden_size, which its config lacks. Set optim.lr.")
    adapted = source.trains_adapter(config.lora)
    settle("optim", lr=config.optim.lr or Traits.of(objective.spec()).default_lr(width, lora=adapted))
    settle("train", shuffle=config.train.shuffle or objective.default_shuffle)
    config.out = config.out and str(Path(config.out).expanduser().absolute())
    model = config.model
    settle("model", path=_anchored(model.path), tokenizer=_anchored(model.tokenizer))
    settle("model", imports=_anchored(model.imports, is_name=lambda name: not name.endswith(".py")))
    settle(
        "data",
        path=_anchored(config.data.path),
        image_root=_anchored(config.data.image_root),
        template=_anchored(
            config.data.template, is_name=lambda name: name in ("auto", "chat", "none") or data.is_jinja(name)
        ),
    )
    settle("eval", data=_anchored(config.eval.data), test_data=_anchored(config.eval.test_data))
    checks = config.eval.checks.items()
    settle("eval", checks={name: one.model_copy(update={"data": _anchored(one.data)}) for name, one in checks})
    settle("judge", model=_anchored(config.judge.model), rubric=_anchored(config.judge.rubric, is_name=_is_no_file))
    settle("reference", path=_anchored(config.reference.path), cache=_anchored(config.reference.cache))
    if stop := config.eval.stop:
        settle("eval", stop=stop.model_copy(update={"split": stop.split or ("val" if validates else "train")}))
    config.objective = objective.spec()


def _is_no_file(text: str) -> bool:
    return not os.path.isfile(os.path.expanduser(text))


def _anchored(value: Any, is_name: Callable[[str], bool] = lambda name: False) -> Any:
    """Local paths made absolute. Hub names stay, as does whatever `is_name`, even beside a folder so called."""
    if isinstance(value, list):
        return [_anchored(item, is_name) for item in value]
    if not isinstance(value, str) or is_name(value):
        return value
    path, _ = path_and_split(value)
    is_local = Path(path).exists() or glob.glob(path, recursive=True)
    return str(Path(value).expanduser().absolute()) if is_local else value


def _check_watched_metrics(
    config: Config, objective: Objective, batches: BatchSource, validation: EvalBatches | None
) -> None:
    stop, checkpoint = config.eval.stop, config.checkpoint
    needing_validation = {
        "eval.every": config.eval.every,
        "eval.limit": config.eval.limit,
        "eval.stop.split": stop and stop.split == "val",
        "checkpoint.keep_best": checkpoint.keep_best,
    }
    for key, value in needing_validation.items():
        if value and validation is None:
            raise InputError(f"{key} needs validation data. Set eval.data or eval.holdout, or remove it.")
    watched = {"eval.stop.metric": stop.metric} if stop else {}
    if checkpoint.metric != CheckpointConfig().metric or isinstance(batches, SampledBatches):
        watched["checkpoint.metric"] = checkpoint.metric
    if watched:
        for key, name in watched.items():
            by_step = key == "eval.stop.metric" and stop is not None and stop.split == "train"
            if isinstance(batches, SampledBatches):
                known = online_metric_names(batches.judges) | (
                    {"loss", "kl", "frac_reward_zero_std"} if by_step else set()
                )
            else:
                known = _metric_names(objective, batches)
            if name not in known | ({"grad_norm"} if by_step else set()):
                raise InputError(f"{key}: this objective reports no {name!r}. {did_you_mean(name, known)}")


def _metric_names(objective: Objective, batches: BatchSource) -> set[str]:
    """What the objective reports on made-up scores, for examples from all over the data."""
    corpus = batches.corpus
    batch = [corpus[row] for row in range(0, len(corpus), max(len(corpus) // 256, 1))]

    def made_up(examples: list[Example]) -> Scores:
        logps = -torch.ones(sum(map(token_count, examples)))
        width = max(int(answer.tokens.max()) for example in examples for answer in example.answers) + 2
        logits = torch.zeros(len(examples), width) if objective.needs.logits else None
        output = ScorerOutput(logps, logps < 0, logps, logits)
        return make_scores(examples, range(len(examples)), output, output)

    state, totals = copy.deepcopy(objective.state_dict()), Totals()
    probes = objective.probes(batch, corpus.max_tokens)
    objective.begin(batch, made_up(probes) if probes else None)(made_up(batch), totals)
    objective.load_state_dict(state)
    return set(objective.report(totals.floats()))

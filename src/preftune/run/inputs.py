"""Everything that a run needs, read and checked before any weights load."""

from __future__ import annotations

import copy
import glob
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from preftune import data
from preftune.config import Config
from preftune.core.console import log
from preftune.core.errors import InputError, did_you_mean
from preftune.core.run_folder import RunFolder
from preftune.core.types import Example, Scores, Totals, prompt_key
from preftune.core.yaml_text import read_yaml
from preftune.data import Corpus, path_and_split
from preftune.data.prompts import Prompts
from preftune.evaluation.checks.suite import Checks
from preftune.evaluation.verdict import FEWEST_PROMPTS
from preftune.folders.stored_runs import as_recorded
from preftune.models.loading import check_trainable, mention_limits
from preftune.models.processor import find_processor
from preftune.models.source import ModelSource
from preftune.objectives import Objective
from preftune.objectives.traits import Traits
from preftune.parallel.dims import ParallelDims, check_dims
from preftune.run.corpora import read_corpora, stored_config
from preftune.run.mix import MixInputs, read_mix
from preftune.run.mix_settings import named_for, with_mix_contexts
from preftune.run.online import online_metric_names, read_prompt_splits, sampled_batches
from preftune.run.settings import check_sources, has_judge, is_online
from preftune.sampling.sampler import Sampler
from preftune.sampling.server import RemoteSampler
from preftune.scoring.config import ReferenceConfig
from preftune.scoring.engine import EngineSpec
from preftune.scoring.output import ScorerOutput, make_scores, token_count
from preftune.setup.arguments import InMemory
from preftune.setup.checks import find_checks
from preftune.setup.policy import find_policy, with_images
from preftune.setup.sampling import find_sampler
from preftune.setup.teacher import TeacherSpec, find_teacher
from preftune.trainer.spec import TrainerSpec, frozen_spec, other_reference
from preftune.training.batches import BatchSource, CorpusBatches, EvalBatches
from preftune.training.config import REHEARSAL, CheckpointConfig, MixConfig
from preftune.training.sampled import SampledBatches

_LOGGED_STEPS = 10


@dataclass
class Inputs:
    """All that a run has read and checked before it loads any weights."""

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
    server: Sampler | None  # the one that samples through `sample.server`, or the run's own vLLM
    mix: dict[str, MixInputs]
    mix_batches: dict[str, CorpusBatches]
    teacher: TeacherSpec | None
    rehearsed: EngineSpec | None  # the model of `train.rehearse_model`
    contexts: dict[str, str] = field(default_factory=dict)  # a hash of each source's prompts as the teacher reads them

    @property
    def trained_prompts(self) -> np.ndarray:
        """Return the keys of the prompts that are trained on, over all sources."""
        return _prompt_keys(self.batches.corpus, self.mix)

    @property
    def online(self) -> SampledBatches | None:
        """Return the batch source if the run samples its own answers, and else None."""
        return self.batches if isinstance(self.batches, SampledBatches) else None

    @property
    def sampler(self) -> Sampler | None:
        """Return the run's own sampler, if it samples at each step or has a server."""
        return self.online.sampler if self.online else self.server

    def trainer_spec(self, fingerprint: str) -> TrainerSpec:
        """Return what the run's Trainer is built from. `fingerprint` is that of the starting weights."""
        return TrainerSpec(
            self.config, self.policy, self.tokenizer, fingerprint, self.reference, self.teacher, self.sampler
        )

    @property
    def judged(self) -> EvalBatches | None:
        """Return the held-out data that the verdict is based on: the test data, or else the validation data."""
        return self.test or self.validation


def read_inputs(
    config: Config,
    objects: InMemory,
    objective: Objective,
    processes: int,
    resumed: dict[str, Any] | None = None,
    checked: bool = True,
) -> Inputs:
    """Read and check a run's model, data, judges and teacher, without loading any weights.

    `resumed` is the record of the run to resume. With `checked=False`, the run gets no checks of its own.
    """
    policy, tokenizer = find_policy(config, objects, processes, objective.needs.reward_head)
    source = policy.source if resumed is None else as_recorded(policy.source, resumed)
    config = with_mix_contexts(_as_begun(config, resumed).with_values(lora=policy.lora), objects)
    check_sources(config, objects, objective)
    if source.rewards:
        if config.eval.samples or config.eval.sample_tokens:
            raise InputError("A reward model writes no answers. Remove eval.samples and eval.sample_tokens.")
        config = config.with_values(eval={"samples": 0})
    config = config.with_values(reference=_resolved_reference(config.reference, objective, is_online(config, objects)))
    reference = other_reference(config, objective, replace(policy, source=source), tokenizer, processes)

    prompts, resumes = dict[str, Prompts](), resumed is not None
    if is_online(config, objects):
        config, prompts = read_prompt_splits(config, objects, source, tokenizer)
        corpora, counts = (
            {split: own.corpus for split, own in prompts.items()},
            {"train": prompts["train"].corpus.counts},
        )
    else:
        config, corpora, counts = read_corpora(config, objects, objective, source, tokenizer, resumes)
    counts = {split: counts.get(split, {}) | {"examples": len(corpus)} for split, corpus in corpora.items()}
    mix = read_mix(config, objects, source, tokenizer, [own for split, own in corpora.items() if split != "train"])
    counts |= {f"mix/{name}": own.corpus.counts | {"examples": len(own.corpus)} for name, own in mix.items()}
    source = with_images(source, config.data, tokenizer, *corpora.values(), *(own.corpus for own in mix.values()))
    policy = replace(policy, source=source)
    check_trainable(policy)
    check_dims(config.parallel, source, config.lora, processes)  # now that it is known whether there are images
    if source.processor and reference is not None:
        if find_processor(reference.source, tokenizer, {}) is None:
            raise InputError("reference.path: the data has images, and that model reads none. Name one that does.")
        reference = replace(reference, source=replace(reference.source, processor=source.processor))
    mention_limits(source)
    teacher, contexts = None, dict[str, str]()
    if objective.distill or any(own.uses_teacher for own in mix.values()):
        teacher = find_teacher(config, objects, policy, tokenizer, processes)
        taught = corpora if objective.distill else {}
        contexts = _add_contexts(teacher, config, objects, taught, prompts, mix, source, tokenizer)
    if REHEARSAL in mix and mix[REHEARSAL].objective.distill and config.parallel.context > 1:
        raise InputError("parallel.context: distill does not split a pack's tokens. Remove mix.rehearse.objective.")

    if template := data.custom_template(config.data):
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.chat_template = template  # the result must chat as it was trained to
    config = _resolved(config, objective, mix, source, "val" in corpora)
    batches: BatchSource = CorpusBatches(corpora["train"], config.train)
    if prompts:
        batches = sampled_batches(config, objects, objective, policy, tokenizer, prompts["train"], processes)
        if config.log.samples is None:
            config = config.with_values(log={"samples": max(batches.steps // _LOGGED_STEPS, 1)})
    if isinstance(config.optim.warmup, int) and config.optim.warmup > batches.steps:
        log.warning(f"optim.warmup is longer than the run's {batches.steps} steps, so optim.lr is never reached.")
    validation = EvalBatches(corpora["val"], config.train, config.eval.limit) if "val" in corpora else None
    test = EvalBatches(corpora["test"], config.train) if "test" in corpora else None
    _check_watched_metrics(config, objective, batches, validation)
    for key in ("samples", "sample_tokens"):
        if getattr(config.eval, key) and not (validation or test):
            raise InputError(f"eval.{key} needs held-out prompts. Set eval.data or eval.holdout, or remove it.")
    generates = ParallelDims.of(config.parallel, processes).can_unshard or config.sample.is_served
    if REHEARSAL in mix and not generates:
        raise InputError("train.rehearse: a model split this way cannot answer the prompts. Set sample.server.")
    trained = _prompt_keys(corpora["train"], mix)
    checks = find_checks(config, objects, source, tokenizer, trained, generates) if checked else Checks()
    is_served = config.sample.is_served or isinstance(getattr(batches, "sampler", None), RemoteSampler)
    server = _find_server(config, source, tokenizer, batches) if is_served else None
    inputs = Inputs(
        config=config,
        objective=objective,
        tokenizer=tokenizer,
        policy=policy,
        reference=reference,
        batches=batches,
        validation=validation,
        test=test,
        counts=counts,
        prompts=prompts,
        checks=checks,
        server=server,
        mix=mix,
        mix_batches={name: own.batches(config.train, batches.steps) for name, own in mix.items()},
        teacher=teacher,
        rehearsed=_rehearsed_model(config, policy, tokenizer, processes),
        contexts=contexts,
    )
    if not prompts and (warning := too_few_held_out(inputs)):
        log.warning(warning)
    return inputs


def _rehearsed_model(config: Config, policy: EngineSpec, tokenizer: Any, processes: int) -> EngineSpec | None:
    if not (path := config.train.rehearse_model):
        return None
    if not ParallelDims.of(config.parallel, processes).can_unshard:
        raise InputError("train.rehearse_model: a model split this way cannot answer the prompts. Remove it.")
    other = frozen_spec(config, "train.rehearse_model", path, policy, tokenizer, processes)
    return replace(other, source=replace(other.source, processor=policy.source.processor))


def _as_begun(config: Config, resumed: dict[str, Any] | None) -> Config:
    """Return the config with the defaults that a resumed run began with, whatever they are by now."""
    if resumed is None or (began := stored_config(config)) is None:
        return config
    stored = read_yaml(RunFolder(Path(config.out or "").expanduser()).config_file).get("data") or {}
    return config.with_values(optim={"lr": config.optim.lr or began.optim.lr}, data=config.data.as_stored(stored))


def _add_contexts(
    teacher: TeacherSpec,
    config: Config,
    objects: InMemory,
    corpora: dict[str, Corpus],
    prompts: dict[str, Prompts],
    mix: dict[str, MixInputs],
    source: ModelSource,
    tokenizer: Any,
) -> dict[str, str]:
    """Give the teacher its prompts for each split and source, and return the hashes of those that are trained on."""
    found, token_budget = {}, config.sample.max_tokens if is_online(config, objects) else 0
    files = {"val": (config.eval.data, objects.validation_rows), "test": (config.eval.test_data, objects.test_rows)}
    for split, corpus in corpora.items():
        path, rows = files.get(split, (None, None))
        read_from = (
            (config.data.held_out(path or []), rows) if path or rows is not None else (config.data, objects.rows)
        )
        columns = prompts[split].columns if prompts else None
        digest = teacher.add_context(corpus, *read_from, source, tokenizer, token_budget, columns)
        if split == "train":
            found["data"] = digest
        elif digest is None and (path or rows is not None) and not has_judge(config, objects):
            teacher.refuse_measuring_drift(config.data, "eval.data" if split == "val" else "eval.test_data")
    for name, own in mix.items():
        if own.uses_teacher:
            with named_for(name):
                found[name] = teacher.add_context(own.corpus, own.data, own.rows, source, tokenizer)
    return {name: digest for name, digest in found.items() if digest}


def _prompt_keys(main: Corpus, mix: dict[str, MixInputs]) -> np.ndarray:
    return np.concatenate([main.prompt_keys, *(own.corpus.prompt_keys for own in mix.values())])


def _find_server(config: Config, source: ModelSource, tokenizer: Any, batches: BatchSource) -> Sampler:
    if source.rewards or source.processor:
        why = "a reward model writes no answers" if source.rewards else "images are not sent to a server"
        raise InputError(f"sample.{'server' if config.sample.server else 'engine'}: {why}. Remove it.")
    if isinstance(batches, SampledBatches):
        return batches.sampler
    return find_sampler(config, source, tokenizer, None, served=RunFolder(Path(config.out or "")).served)


def too_few_held_out(inputs: Inputs) -> str | None:
    """Return a warning if there is held-out data but too little for a verdict, and else None."""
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


def _resolved(
    config: Config, objective: Objective, mix: dict[str, MixInputs], source: ModelSource, validates: bool
) -> Config:
    """Return the config with its defaults filled in and its paths absolute, so that it repeats the run anywhere."""
    width = getattr(source.config.get_text_config(), "hidden_size", 0)
    if config.optim.lr is None and not width:
        raise InputError("optim.lr: the default follows the model's hidden_size, which its config lacks. Set optim.lr.")
    lr = config.optim.lr or Traits.of(objective.spec()).default_lr(width, lora=source.trains_adapter(config.lora))
    shuffles = [own.default_shuffle for own in (objective, *(entry.objective for entry in mix.values()))]
    model, held_out, stop = config.model, config.eval, config.eval.stop
    return config.with_values(
        out=config.out and str(Path(config.out).expanduser().absolute()),
        objective=objective.spec(),
        optim={"lr": lr},
        train={
            "shuffle": config.train.shuffle or ("examples" if "examples" in shuffles else "prompts"),
            "rehearse": _anchored(config.train.rehearse),
            "rehearse_model": _anchored(config.train.rehearse_model),
        },
        model={
            "path": _anchored(model.path),
            "tokenizer": _anchored(model.tokenizer),
            "imports": _anchored(model.imports, is_name=lambda name: not name.endswith(".py")),
        },
        data={
            "path": _anchored(config.data.path),
            "image_root": _anchored(config.data.image_root),
            "template": _anchored(config.data.template, is_name=_is_no_template_file),
        },
        eval={
            "data": _anchored(held_out.data),
            "test_data": _anchored(held_out.test_data),
            "checks": {name: one.with_values(data=_anchored(one.data)) for name, one in held_out.checks.items()},
            "stop": stop and stop.with_values(split=stop.split or ("val" if validates else "train")),
        },
        judge={"model": _anchored(config.judge.model), "rubric": _anchored(config.judge.rubric, is_name=_is_no_file)},
        reference={"path": _anchored(config.reference.path), "cache": _anchored(config.reference.cache)},
        teacher={"path": _anchored(config.teacher.path)},
        mix={name: _resolved_source(name, config.mix.get(name, MixConfig()), own) for name, own in mix.items()},
    )


def _resolved_source(name: str, entry: MixConfig, read: MixInputs) -> MixConfig:
    entry = entry.with_values(weight=read.weight, batch_size=read.batch_size, objective=read.objective.spec())
    if name == REHEARSAL:
        return entry
    given = entry.data
    if isinstance(given, dict):
        given = given | {key: _anchored(given[key]) for key in ("path", "image_root") if key in given}
    return entry.with_values(data=_anchored(given))


def _is_no_template_file(name: str) -> bool:
    return name in ("auto", "chat", "none") or data.is_jinja(name)


def _is_no_file(text: str) -> bool:
    return not os.path.isfile(os.path.expanduser(text))


def _anchored(value: Any, is_name: Callable[[str], bool] = lambda name: False) -> Any:
    """Make local paths absolute. Hub names stay as they are, as does any value for which `is_name` is true."""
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
                known = online_metric_names(batches.judges, objective) | (
                    {"loss", "kl", "frac_reward_zero_std"} if by_step else set()
                )
            else:
                known = _metric_names(objective, batches)
            if name not in known | ({"grad_norm"} if by_step else set()):
                raise InputError(f"{key}: this objective reports no {name!r}. {did_you_mean(name, known)}")


def _metric_names(objective: Objective, batches: BatchSource) -> set[str]:
    """Return the names of the objective's metrics, by running it on made-up scores for a sample of the data."""
    corpus = batches.corpus
    batch = [corpus[row] for row in range(0, len(corpus), max(len(corpus) // 256, 1))]

    def made_up(examples: list[Example]) -> Scores:
        logps = -torch.ones(sum(map(token_count, examples)))
        width = max(int(answer.tokens.max()) for example in examples for answer in example.answers) + 2
        logits = torch.zeros(len(examples), width) if objective.needs.logits else None
        output = ScorerOutput(logps, logps < 0, logps, logits, divergences=-logps)
        return make_scores(examples, range(len(examples)), output, output)

    state, totals = copy.deepcopy(objective.state_dict()), Totals()
    probes = objective.probes(batch, corpus.max_tokens)
    objective.begin(batch, made_up(probes) if probes else None)(made_up(batch), totals)
    objective.load_state_dict(state)
    return set(objective.report(totals.floats()))

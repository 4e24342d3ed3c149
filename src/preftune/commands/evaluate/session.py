"""Two saved models compared in one process. Only one is in memory at a time."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from preftune.commands.evaluate.inputs import find_held_out, find_models
from preftune.commands.evaluate.repeats import unrepeated_checks, with_run_weights
from preftune.commands.evaluate.served import ServedPair, is_served
from preftune.config import Config
from preftune.core.console import log
from preftune.core.errors import InputError
from preftune.core.paths import cache_root
from preftune.core.types import Divergence
from preftune.data.prompts import holds_prompts_alone
from preftune.evaluation.compare import compare
from preftune.evaluation.distilled import TeacherDivergence
from preftune.evaluation.evaluator import HeldOutEvaluator
from preftune.evaluation.health import training_findings
from preftune.evaluation.held_out import HOLDOUT_NAME, HeldOut
from preftune.evaluation.report import write_report
from preftune.evaluation.stored_run import Evaluation, StoredRun, weights_fingerprint
from preftune.evaluation.subject import StartCache, Subject
from preftune.evaluation.trained_prompts import trained_prompts
from preftune.evaluation.verdict import HARMFUL, Verdict
from preftune.folders.model_card import write_card
from preftune.models.config import LoraConfig
from preftune.models.device import choose_device
from preftune.models.source import ModelSource
from preftune.objectives import build_objective
from preftune.objectives.traits import Traits
from preftune.parallel.config import ParallelConfig
from preftune.sampling.episodes.environment import Environment
from preftune.sampling.episodes.pool import closing_environments
from preftune.sampling.journal import Journal, key_of
from preftune.sampling.judges.finding import find_judges
from preftune.sampling.judges.rewards import Judges
from preftune.sampling.sampler import Sampler
from preftune.scoring.cache import cache_folder
from preftune.scoring.teacher import Teacher
from preftune.setup.arguments import InMemory
from preftune.setup.checks import find_checks
from preftune.setup.comparing import OneAtATime, answer_cache, comparison_settings
from preftune.setup.policy import engine_spec, with_pictures
from preftune.setup.sampling import find_environment, plain_sampler
from preftune.setup.teacher import as_teacher, find_teacher


@closing_environments()
def run_evaluation(
    asked: Config, config: Config, run: StoredRun | None, traits: Traits, objects: InMemory, reference: Any
) -> Verdict:
    """`asked` holds the user's own settings, and `config` those laid over the run's."""
    history, pair = run.history if run else None, None
    if is_served(asked.model.path) or is_served(reference):
        pair = ServedPair(asked, config, history, reference)
        policy, start, tokenizer = pair.source, pair.source, pair.tokenizer
    else:
        policy, start, tokenizer = find_models(asked, config, history, objects, reference)
    own_code = config.env.model_copy(update=asked.env.model_dump(include={"tools", "factory"}))
    config = config.model_copy(update={"env": own_code})
    environment = find_environment(config, objects, policy, tokenizer)
    judges = _find_judges(asked, config, run, objects, environment)
    if policy.rewards:
        if judges is not None or asked.eval.samples:
            raise InputError("A reward model writes no answers to judge. Remove --judge and eval.samples.")
        config = config.model_copy(update={"eval": config.eval.model_copy(update={"samples": 0})})
        traits = replace(Traits.of({"name": "reward_model"}), keys=traits.keys)
    kind = _divergence_of(asked, config, run, traits) if pair is None else None
    is_judged = judges is not None or kind is not None
    held_out, seen = find_held_out(asked, config, history, [policy, start], tokenizer, objects.rows, is_judged)
    if judges is not None:
        if not held_out.prompts:
            raise InputError("--judge compares sampled answers. Set eval.samples above 0.")
        judges.try_out(held_out.written_prompts, *([config.sample.count] if _is_online(run) else []))

    policy = with_pictures(policy, config.data, tokenizer, held_out.corpus)
    start = replace(start, processor=policy.processor)
    weights = _weights_in(run, policy) if run and pair is None and reference is None else ()
    is_final = run is not None and weights == run.final_weights
    checks = find_checks(config, objects, policy, tokenizer, trained_prompts(run.folder) if run else None)
    checks.settled |= unrepeated_checks(asked, run, weights) if run else {}
    settings = comparison_settings(config, held_out, traits, _is_online(run))
    settings = settings if run else replace(settings, lr=None)
    findings = list(training_findings(history)) if history and is_final else []
    data = HeldOutEvaluator(held_out, judges, seen, findings)

    if pair is not None:
        with pair.subjects(config, held_out, settings.sampling.max_tokens, environment) as sides:
            sides[0].sampler_for(settings.sampling).try_out(held_out.written_prompts)
            return compare(*sides, data, checks, settings).verdict

    # A judge may fail after all the sampling, so the answers are kept until it is done.
    job = start.fingerprint, policy.fingerprint, config.model.precision, config.lora.quantize, held_out.sampled_keys
    kept = cache_root() / "judging-v2" / f"{key_of(job)}.jsonl" if judges else None
    sampler = plain_sampler(config, policy, tokenizer, environment=environment)
    with (
        ExitStack() as cleanup,
        Journal(kept) as data.journal,
        _subjects(asked, config, start, policy, sampler, data.journal) as sides,
    ):
        if kind is not None:
            teacher = _load_teacher(asked, config, run, objects, start, tokenizer, held_out, cleanup, judges)
            data.divergence = TeacherDivergence(teacher, kind)
        if data.journal.entries:
            log.info("The answers of an evaluation that did not finish are used again.")
        evaluation = compare(*sides, data, checks, settings)
        data.journal.discard()
    if run is not None and weights:
        _keep(run, evaluation, weights)
    return evaluation.verdict


def _divergence_of(asked: Config, config: Config, run: StoredRun | None, traits: Traits) -> Divergence | None:
    """Return the divergence that its verdict measured, if any. Other objectives may be code, so none is built."""
    entries = config.objective if isinstance(config.objective, list) else [config.objective]
    own = next((entry for entry in entries if isinstance(entry, dict) and entry.get("name") == "distill"), None)
    if own is not None and (traits.distills or _is_online(run)):
        return build_objective({key: value for key, value in own.items() if key != "weight"}).needs.divergence
    if asked.teacher.model_fields_set:
        raise InputError("teacher has no effect on this evaluation. Remove it, or set objective.name=distill.")
    return None


def _load_teacher(
    asked: Config,
    config: Config,
    run: StoredRun | None,
    objects: InMemory,
    start: ModelSource,
    tokenizer: Any,
    held_out: HeldOut,
    cleanup: ExitStack,
    judges: Judges | None,
) -> Teacher:
    """Load the run's teacher, or the one that the user names. It stays in memory beside each of the two models."""
    spec, config = engine_spec(config, start), config.with_values(parallel=ParallelConfig())
    teacher = find_teacher(config, objects, spec, tokenizer, 1)
    then = run.history.record["fingerprints"].get("teacher") if run else None
    if not (asked.teacher.model_fields_set or objects.teacher is not None) and then not in (None, teacher.fingerprint):
        raise InputError("The run's teacher has changed, or was passed from Python. Name one as teacher.path.")
    has_context = teacher.add_context(held_out.corpus, *held_out.read_from, start, tokenizer) is not None
    if not (has_context or judges is not None or held_out.name == HOLDOUT_NAME):
        teacher.refuse_measuring_drift(config.data, held_out.name)
    if teacher.is_start:
        teacher = replace(teacher, model=as_teacher(replace(spec, lora=LoraConfig(quantize=config.lora.quantize))))
    return teacher.build(cleanup)


def _is_online(run: StoredRun | None) -> bool:
    return run is not None and bool(run.history.record.get("online"))


def _find_judges(
    asked: Config, config: Config, run: StoredRun | None, objects: InMemory, environment: Environment | None
) -> Judges | None:
    """Return the user's judges, with the run's settings for them. A run's reward model is no code, and is taken too."""
    section, device = asked.judge, choose_device(config.model.device)
    if run is None or not _is_online(run):
        return find_judges(section, objects.judge, device, environment)
    takes_its_model = config.judge.model and objects.judge is None and not asked.judge.named
    if takes_its_model and (asked.data.path or objects.rows is not None) and environment is None:
        takes_its_model = holds_prompts_alone(config.data, objects.rows)
    if asked.judge.server or takes_its_model:
        section = config.judge
    judges = find_judges(section, objects.judge, device, environment)
    return judges and with_run_weights(judges, asked, run.history)


def _weights_in(run: StoredRun, policy: ModelSource) -> tuple[str, ...]:
    """Return the fingerprints of the model's weights, or none for a model that has no files."""
    if policy.loaded is not None:
        return ()
    fingerprint = weights_fingerprint((policy.adapter_files or policy.weight_files)[0].parent)
    return run.final_weights if fingerprint in run.final_weights else (fingerprint,)


@contextmanager
def _subjects(
    asked: Config, config: Config, start: ModelSource, policy: ModelSource, sampler: Sampler, journal: Journal
) -> Iterator[tuple[Subject, Subject]]:
    # Both are held as the tuned one is, so that equal weights would score alike.
    frozen = policy.has_adapter or all(engine_spec(config, one).stored_as_computed for one in (policy, start))
    first, second = (
        replace(engine_spec(config, one), lora=LoraConfig(quantize=config.lora.quantize), frozen_base=frozen)
        for one in (start, policy)
    )
    cache = StartCache(start.fingerprint, first, answer_cache(config), cache_for(asked, config))
    with OneAtATime() as memory:
        yield (
            Subject(lambda: sampler, memory.weights((start.fingerprint, 0), first), journal, cache, memory.close),
            Subject(
                lambda: sampler, memory.weights((policy.fingerprint, "tuned"), second), journal, None, memory.close
            ),
        )


def cache_for(asked: Config, config: Config) -> Path | None:
    """A run from another machine does not get to make folders on this one."""
    cache = config.reference.cache
    # os.path, since pathlib raises for the home of a user who is unknown here.
    if isinstance(cache, str) and cache != asked.reference.cache and not os.path.isdir(os.path.expanduser(cache)):
        log.info(f"The run's reference.cache, {cache}, is not here, so the usual cache is used.")
        cache = True
    return cache_folder(cache)


def _keep(run: StoredRun, evaluation: Evaluation, weights: tuple[str, ...]) -> None:
    """Store it beside the run's own verdict. It replaces only one that had no held-out data and found no harm."""
    own = run.evaluation.verdict
    as_own = weights == run.final_weights and "prompts" not in own.figures and own.outcome not in HARMFUL
    try:
        kept = run.add(evaluation, weights, as_own)
    except OSError as error:
        log.warning(f"This evaluation is not stored, so `preftune export` will not know of it: {error}")
        return
    try:
        write_report([run.showing(kept)], run.folder.path / kept.report)
        if as_own:
            write_card(run.folder, run.folder.model, run.final_step, [one.verdict for one in run.evaluations()])
    except OSError as error:
        log.warning(f"The run's report was not updated: {error}")
    else:
        log.info(f"Report: {run.folder.path / kept.report}")

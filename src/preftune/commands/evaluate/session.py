"""Two saved models compared in one process. Only one is in memory at a time."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from preftune.commands.arguments import InMemory
from preftune.commands.checks import find_checks
from preftune.commands.evaluate.inputs import find_held_out, find_models
from preftune.commands.evaluate.served import ServedPair, is_served
from preftune.commands.evaluate.stored_checks import unrepeated_checks
from preftune.commands.model_card import write_card
from preftune.commands.sampling import evaluation_sampler, find_environment, plain_sampler
from preftune.commands.setup import engine_spec, loaded_engine, with_pictures
from preftune.config import Config
from preftune.core.console import log
from preftune.core.errors import InputError
from preftune.core.paths import cache_root
from preftune.core.run_folder import RunFolder
from preftune.core.types import Needs
from preftune.evaluation.checks import Result
from preftune.evaluation.checks.suite import Checks, start_key
from preftune.evaluation.evaluator import Evaluator
from preftune.evaluation.harm import with_checks
from preftune.evaluation.held_out import HeldOut
from preftune.evaluation.history import EVALUATION, OTHER_EVALUATIONS, REPORT, History, store, stored
from preftune.evaluation.report import write_report
from preftune.evaluation.samples import Samples
from preftune.evaluation.subject import Subject
from preftune.evaluation.trained_prompts import trained_prompts
from preftune.models.config import LoraConfig
from preftune.models.device import choose_device
from preftune.objectives.traits import Traits
from preftune.sampling.episodes.pool import closing_environments
from preftune.sampling.journal import Journal, key_of
from preftune.sampling.judges.finding import find_judges
from preftune.sampling.sampler import Sampler, Weights
from preftune.scoring.cache import cache_folder
from preftune.scoring.engine import Engine
from preftune.scoring.reference import PrecomputedReference


@closing_environments()
def run_evaluation(
    asked: Config,
    config: Config,
    history: History | None,
    traits: Traits,
    objects: InMemory,
    reference: Any,
) -> dict[str, Any]:
    """`asked` holds the user's own settings, and `config` those laid over the run's."""
    pair = None
    if is_served(asked.model.path) or is_served(reference):
        pair = ServedPair(asked, config, history, reference)
        policy, start, tokenizer = pair.source, pair.source, pair.tokenizer
    else:
        policy, start, tokenizer = find_models(asked, config, history, objects, reference)
    # The user's own alone: a judge or an environment that a run's config names is code.
    if config.env.named and not asked.env.named:
        raise InputError("This run plays episodes. To run their code again, repeat its env.tools and env.factory here.")
    own_code = config.env.model_copy(update=asked.env.model_dump(include={"tools", "factory"}))
    config = config.model_copy(update={"env": own_code})
    environment = find_environment(config, objects, policy, tokenizer)
    judge = find_judges(asked.judge, objects.judge, choose_device(config.model.device), environment)
    if policy.rewards:
        if judge is not None or asked.eval.samples:
            raise InputError("A reward model writes no answers to judge. Remove --judge and eval.samples.")
        config = config.model_copy(update={"eval": config.eval.model_copy(update={"samples": 0})})
        traits = replace(Traits.of({"name": "reward_model"}), keys=traits.keys)
    held_out, seen = find_held_out(asked, config, history, [policy, start], tokenizer, objects.rows, judge is not None)
    if judge is not None:
        if not held_out.prompts:
            raise InputError("--judge compares sampled answers. Set eval.samples above 0.")
        judge.try_out(held_out.written_prompts)

    policy = with_pictures(policy, config.data, tokenizer, held_out.corpus)
    start = replace(start, processor=policy.processor)
    own = None if asked.model.path or objects.model is not None else history
    checks = find_checks(
        config, objects, policy, tokenizer, None if history is None else trained_prompts(history.folder)
    )
    checks.settled |= unrepeated_checks(asked, history, same_models=own is not None and reference is None)
    lr = None if history is None else config.optim.lr
    if pair is not None:
        sampler_at = partial(evaluation_sampler, config, policy, held_out, environment=environment)
        evaluator, samples, results = _on_servers(pair, held_out, sampler_at, checks)
        evaluation = evaluator.assess(samples, traits, history=None, trained_prompts=seen, judge=judge)
        return with_checks(evaluation["result"], results, lr)

    evaluator, fingerprint, cache = (
        Evaluator(held_out, evaluation_sampler(config, policy, held_out, environment=environment)),
        start.fingerprint,
        cache_for(asked, config),
    )
    # Both are held as the tuned one is, so that equal weights would score alike.
    frozen = policy.has_adapter or all(engine_spec(config, one).stored_as_computed for one in (policy, start))
    held: dict[str, Any] = {"lora": LoraConfig(quantize=config.lora.quantize), "frozen_base": frozen}
    sampler = plain_sampler(config, policy, tokenizer)
    kept = None
    if judge is not None:  # which may fail after all the sampling
        job = key_of(
            fingerprint,
            policy.fingerprint,
            held_out.sampling_key,
            config.eval.temperature,
            config.model.precision,
            config.lora.quantize,
            environment and environment.identity,
        )
        kept = cache_root() / "judging-v1" / f"{job}.jsonl"
    with Journal(kept) as journal:
        samples = Samples.restored(journal.entries["samples"]) if "samples" in journal.entries else None
        if samples:
            log.info("The answers of an evaluation that did not finish are used again.")
        with loaded_engine(replace(engine_spec(config, start), **held)) as engine:
            if held_out.examples:
                score_start(evaluator, engine, fingerprint, cache)
            if not samples:
                evaluator.sample_start(engine)
            checks.measure_start(Subject(sampler, Weights.of(engine, None)), start_key(engine.spec, fingerprint))
        del engine
        with loaded_engine(replace(engine_spec(config, policy), **held)) as engine:
            if held_out.examples:
                evaluator.score(engine)
            if not samples and (samples := evaluator.sample(engine)):
                journal.add("samples", asdict(samples))
            results = checks.compare(Subject(sampler, Weights.of(engine, None)))
        del engine  # a reward model loads next
        evaluation = evaluator.assess(samples, traits, history=own, trained_prompts=seen, judge=judge, journal=journal)
        if kept is not None:
            kept.unlink()
    evaluation["result"] = with_checks(evaluation["result"], results, lr)
    if own is not None and reference is None:
        amended = judge is not None or asked.objective or asked.eval.model_fields_set - {"checks"}
        _keep(own.folder, evaluation, bool(amended))
    return dict(evaluation["result"])


def _on_servers(
    pair: ServedPair, held_out: HeldOut, sampler_at: Callable[..., Sampler], checks: Checks
) -> tuple[Evaluator, Samples | None, dict[str, Result]]:
    with pair.opened(pair.start, held_out) as keys:
        model = Subject(sampler_at(**keys), Weights(None))
        model.sampler.try_out(held_out.written_prompts)
        evaluator = Evaluator(held_out, model.sampler)
        evaluator.before, first = evaluator.ask_server(model)
        checks.measure_start(model)
    with pair.opened(pair.tuned, held_out) as keys:
        model = Subject(sampler_at(**keys), Weights(None))
        evaluator.after, answers = evaluator.ask_server(model)
        return evaluator, Samples(first, answers) if answers else None, checks.compare(model)


def score_start(evaluator: Evaluator, engine: Engine, fingerprint: str, cache: Path | None) -> None:
    with closing(PrecomputedReference(engine, Needs(), fingerprint, cache)) as cached:
        evaluator.score_start(engine, cached)


def cache_for(asked: Config, config: Config) -> Path | None:
    """A run from another machine does not get to make folders on this one."""
    cache = config.reference.cache
    # os.path, since pathlib raises for the home of a user who is unknown here.
    if isinstance(cache, str) and cache != asked.reference.cache and not os.path.isdir(os.path.expanduser(cache)):
        log.info(f"The run's reference.cache, {cache}, is not here, so the usual cache is used.")
        cache = True
    return cache_folder(cache)


def _keep(folder: RunFolder, evaluation: dict[str, Any], amended: bool) -> None:
    """A run keeps the verdict that it has. One on other data, or under other settings but checks, goes beside it."""
    try:
        own = stored(folder, EVALUATION)
        name, report = EVALUATION, folder.path / REPORT
        if "prompts" in own.get("result", {}) and (
            amended or own["data_fingerprint"] != evaluation["data_fingerprint"]
        ):
            name = f"{OTHER_EVALUATIONS}/{evaluation['data_fingerprint'][:12]}.json"
            report = (folder.path / name).with_suffix(".html")
            report.parent.mkdir(exist_ok=True)
        store(folder, name, evaluation)
        write_report([folder], report, evaluation=name)
        if name == EVALUATION:
            write_card(folder, folder.model, folder.record()["step"])
    except OSError as error:
        log.warning(f"The run's report was not updated: {error}")
    else:
        log.info(f"Report: {report}")

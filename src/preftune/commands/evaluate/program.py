"""Two saved models compared in one process. Only one is in memory at a time."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from preftune.config import Config
from preftune.core.console import log
from preftune.core.errors import InputError
from preftune.core.paths import cache_root
from preftune.evaluation.compare import compare
from preftune.evaluation.distilled import TeacherDivergence
from preftune.evaluation.evaluator import HeldOutEvaluator
from preftune.evaluation.health import training_findings
from preftune.evaluation.stored_run import StoredRun
from preftune.evaluation.trained_prompts import trained_prompts
from preftune.evaluation.verdict import Verdict
from preftune.objectives.traits import Traits
from preftune.sampling.episodes.pool import closing_environments
from preftune.sampling.journal import Journal, key_of
from preftune.saved_eval.inputs import find_held_out, find_models
from preftune.saved_eval.judging import build_judges, divergence_of, is_online_run, load_teacher
from preftune.saved_eval.local import local_subjects
from preftune.saved_eval.repeats import unrepeated_checks
from preftune.saved_eval.served import ServedPair, is_served
from preftune.saved_eval.storing import store_evaluation, weights_in
from preftune.setup.arguments import InMemory
from preftune.setup.checks import find_checks
from preftune.setup.comparing import comparison_settings
from preftune.setup.policy import with_images
from preftune.setup.sampling import find_environment, plain_sampler


@closing_environments()
def run_evaluation(
    asked: Config, config: Config, run: StoredRun | None, traits: Traits, objects: InMemory, reference: Any
) -> Verdict:
    """Load the models and the data, and return the verdict.

    `asked` holds the user's own settings, and `config` those laid over the run's.
    """
    history, pair = run.history if run else None, None
    if is_served(asked.model.path) or is_served(reference):
        pair = ServedPair(asked, config, history, reference)
        policy, start, tokenizer = pair.source, pair.source, pair.tokenizer
    else:
        policy, start, tokenizer = find_models(asked, config, history, objects, reference)
    own_code = config.env.model_copy(update=asked.env.model_dump(include={"tools", "factory"}))
    config = config.model_copy(update={"env": own_code})
    environment = find_environment(config, objects, policy, tokenizer)
    judges = build_judges(asked, config, run, objects, environment)
    if policy.rewards:
        if judges is not None or asked.eval.samples:
            raise InputError("A reward model writes no answers to judge. Remove --judge and eval.samples.")
        config = config.model_copy(update={"eval": config.eval.model_copy(update={"samples": 0})})
        traits = replace(Traits.of({"name": "reward_model"}), keys=traits.keys)
    kind = divergence_of(asked, config, run, traits) if pair is None else None
    is_judged = judges is not None or kind is not None
    held_out, seen = find_held_out(asked, config, history, [policy, start], tokenizer, objects.rows, is_judged)
    if judges is not None:
        if not held_out.prompts:
            raise InputError("--judge compares sampled answers. Set eval.samples above 0.")
        judges.try_out(held_out.written_prompts, *([config.sample.count] if is_online_run(run) else []))

    policy = with_images(policy, config.data, tokenizer, held_out.corpus)
    start = replace(start, processor=policy.processor)
    weights = weights_in(run, policy) if run and pair is None and reference is None else ()
    is_final = run is not None and weights == run.final_weights
    checks = find_checks(config, objects, policy, tokenizer, trained_prompts(run.folder) if run else None)
    checks.settled |= unrepeated_checks(asked, run, weights) if run else {}
    settings = comparison_settings(config, held_out, traits, is_online_run(run))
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
        local_subjects(asked, config, start, policy, sampler, data.journal) as sides,
    ):
        if kind is not None:
            teacher = load_teacher(asked, config, run, objects, start, tokenizer, held_out, cleanup, judges)
            data.divergence = TeacherDivergence(teacher, kind)
        if data.journal.entries:
            log.info("The answers of an evaluation that did not finish are used again.")
        evaluation = compare(*sides, data, checks, settings)
        data.journal.discard()
    if run is not None and weights:
        store_evaluation(run, evaluation, weights)
    return evaluation.verdict

"""What scores the sampled answers in an evaluation: the judges, and the teacher of a distillation."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from preftune.config import Config
from preftune.core.errors import InputError
from preftune.core.types import Divergence
from preftune.data.prompt_rows import holds_prompts_alone
from preftune.evaluation.held_out import HOLDOUT_NAME, HeldOut
from preftune.evaluation.stored_run import StoredRun
from preftune.models.config import LoraConfig
from preftune.models.device import choose_device
from preftune.models.source import ModelSource
from preftune.objectives import build_objective
from preftune.objectives.entries import distill_entry
from preftune.objectives.traits import Traits
from preftune.parallel.config import ParallelConfig
from preftune.sampling.episodes.environment import Environment
from preftune.sampling.judges.finding import find_judges
from preftune.sampling.judges.rewards import Judges
from preftune.saved_eval.repeats import with_run_weights
from preftune.scoring.teacher import Teacher
from preftune.setup.arguments import InMemory
from preftune.setup.policy import engine_spec
from preftune.setup.teacher import as_teacher, find_teacher


def divergence_of(asked: Config, config: Config, run: StoredRun | None, traits: Traits) -> Divergence | None:
    """Return the divergence that its verdict measured, if any. Other objectives may be code, so none is built."""
    own = distill_entry(config.objective)
    if own is not None and (traits.distills or is_online_run(run)):
        return build_objective({key: value for key, value in own.items() if key != "weight"}).needs.divergence
    if asked.teacher.model_fields_set:
        raise InputError("teacher has no effect on this evaluation. Remove it, or set objective.name=distill.")
    return None


def load_teacher(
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
    digest = teacher.add_context(held_out.corpus, *held_out.read_from, start, tokenizer, columns=held_out.columns)
    if not (digest is not None or judges is not None or held_out.name == HOLDOUT_NAME):
        teacher.refuse_measuring_drift(config.data, held_out.name)
    if teacher.is_start:
        teacher = replace(teacher, model=as_teacher(replace(spec, lora=LoraConfig(quantize=config.lora.quantize))))
    return teacher.build(cleanup)


def is_online_run(run: StoredRun | None) -> bool:
    """Return whether there is a run, and it learnt from its own sampled answers."""
    return run is not None and bool(run.history.record.get("online"))


def build_judges(
    asked: Config, config: Config, run: StoredRun | None, objects: InMemory, environment: Environment | None
) -> Judges | None:
    """Return the user's judges, with the run's settings for them. A run's reward model is no code, and is taken too."""
    section, device = asked.judge, choose_device(config.model.device)
    if run is None or not is_online_run(run):
        return find_judges(section, objects.judge, device, environment)
    takes_its_model = config.judge.model and objects.judge is None and not asked.judge.named
    if takes_its_model and (asked.data.path or objects.rows is not None) and environment is None:
        takes_its_model = holds_prompts_alone(config.data, objects.rows)
    if asked.judge.server or takes_its_model:
        section = config.judge
    judges = find_judges(section, objects.judge, device, environment)
    return judges and with_run_weights(judges, asked, run.history)

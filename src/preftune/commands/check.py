"""`preftune check`: how the data reads. Without a model, it does not import torch."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from preftune import data
from preftune.config import Config
from preftune.core.errors import InputError
from preftune.data import Corpus
from preftune.data.formats.fields import TEACHER_CONTEXT
from preftune.objectives import build_objective
from preftune.objectives.entries import distills
from preftune.parallel.config import ParallelConfig
from preftune.run.mix_settings import in_mix, mix_sources, named_for
from preftune.run.settings import check_sources, has_teacher, is_online, with_objective
from preftune.setup.arguments import InMemory
from preftune.setup.attempts import with_attempts_for

if TYPE_CHECKING:
    from preftune.models.source import ModelSource
    from preftune.setup.teacher import TeacherSpec


def check(config: Config, objects: InMemory, dump: Path | None) -> dict[str, Any]:
    """Return the audit of the data, with that of each further source under `mix`."""
    config, tokenizer, context, vocab_size = with_objective(config, objects), objects.tokenizer, None, None
    if config.mix or distills(config.objective):
        check_sources(config, objects, build_objective(config.objective))
    stop_tokens: list[int] = []
    processor = teacher = None
    if config.model.path or objects.model is not None:
        from preftune.models.processor import find_processor
        from preftune.models.source import find_model, load_tokenizer

        source = find_model(config.model, objects.model, processor=objects.processor)
        tokenizer = load_tokenizer(source) if tokenizer is None else tokenizer
        context, vocab_size, stop_tokens = source.context, source.vocab_size, source.answer_stop_tokens
        processor = find_processor(source, tokenizer, config.data.processor)
        if has_teacher(config, objects) or TEACHER_CONTEXT in config.data.columns:
            from preftune.setup.policy import engine_spec
            from preftune.setup.teacher import find_teacher

            teacher = find_teacher(
                config.with_values(parallel=ParallelConfig()), objects, engine_spec(config, source), tokenizer, 1
            )
    elif config.model.tokenizer:
        raise InputError("model.tokenizer has no effect without a model. Pass --model too; no weights are loaded.")
    settings = with_attempts_for(config.objective, config.data)
    audit = partial(
        data.check,
        tokenizer=tokenizer,
        context=context,
        vocab_size=vocab_size,
        stop_tokens=stop_tokens,
        processor=processor,
    )
    teacher_errors = None
    if teacher is not None and distills(config.objective) and not (processor or config.env.named):
        teacher_errors = partial(_teacher_errors, teacher, config, objects, source, tokenizer)
    result = audit(
        settings,
        rows=objects.rows,
        validation=settings.held_out(config.eval.data) if config.eval.data else None,
        test=settings.held_out(config.eval.test_data) if config.eval.test_data else None,
        held_rows={"validation": objects.validation_rows, "test": objects.test_rows},
        judged=is_online(config, objects),
        tasks=bool(config.env.factory),
        rewards=isinstance(config.objective, dict) and config.objective.get("name") == "reward_model",
        dump=None if dump is None else dump.expanduser(),
        further_errors=teacher_errors,
    )
    for one in mix_sources(config, objects):
        if one.is_rehearsal and config.train.rehearse is True:  # the package's own prompts
            continue
        with named_for(one.name):
            own = audit(one.data, rows=one.rows, judged=one.is_rehearsal)
        if own["prompts_alone"] and not one.is_rehearsal:
            own["errors"].append("it has prompts and no answers. To rehearse on them, name it as train.rehearse.")
        result.setdefault("mix", {})[one.name] = own
        result["errors"] += [in_mix(one.name, error) for error in own["errors"]]
    return result | {"ok": not result["errors"]}


def _teacher_errors(
    teacher: TeacherSpec,
    config: Config,
    objects: InMemory,
    source: ModelSource,
    tokenizer: Any,
    corpus: Corpus,
    prompt_rows: dict[str, Any] | None,
) -> list[str]:
    """Return why the teacher cannot read the data, such as a context that is too long or is no text."""
    samples = is_online(config, objects)
    if prompt_rows is not None and not samples:
        return ["objective.on_policy: the data has no answers, so the model must sample them. Remove it."]
    try:
        teacher.add_context(corpus, config.data, objects.rows, source, tokenizer, int(samples), prompt_rows)
    except InputError as error:
        return [str(error)]
    return []
